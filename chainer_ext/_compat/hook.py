"""The import hook that lets Chainer 7 and its libraries load on today's Python and NumPy.

It changes a few expressions in a few of Chainer's modules as they are compiled. No file is
edited, no bytecode is cached, line numbers stay, and NumPy itself is left as it is. Where Chainer
imports by itself, each of its modules loads as if there were no hook.

``chainer_ext.pth`` puts a stub on ``sys.meta_path`` that imports this module only once Chainer or
one of its libraries is being imported, so other programs never pay for it.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Sequence

from chainer_ext._compat import library_patches

SWITCH = "CHAINER_EXT_NO_IMPORT_HOOK"

_REQUIREMENTS = {
    "import pkg_resources": "from chainer_ext._compat import requirements as pkg_resources"
}

# Module name -> {what its source says: what is compiled instead}.
SOURCE_PATCHES = {
    # It only warns, of versions long gone, and needs numpy.distutils and pkg_resources to do so.
    "chainer._environment_check": {
        "import numpy.distutils.system_info": "",
        "import pkg_resources": "",
        "    _check_osx_numpy_backend()": "",
        "    _check_optional_dependencies()": "",
    },
    "chainer.testing.helper": _REQUIREMENTS,
    "chainer.testing.doctest_helper": _REQUIREMENTS,
    "chainer.functions.array.as_strided": {
        "np.sctypes['int']": "(np.int8, np.int16, np.int32, np.int64)",
        "np.sctypes['float']": "(np.float16, np.float32, np.float64, np.longdouble)",
    },
    "chainer.functions.array.resize_images": {"dtype=numpy.float)": "dtype=float)"},
    # In NumPy 2, copy=False no longer means "only if needed" but "never".
    "chainermn.communicators._memory_utility": {"xp.array(v, copy=False, ": "xp.asarray(v, "},
    # Since NumPy 2.4, an array of one element is no longer a number.
    "chainermn.iterators.multi_node_iterator": {"int(_size)": "int(_size[0])"},
}


def is_switched_off() -> bool:
    """Says whether the user has turned the hook off."""
    return os.environ.get(SWITCH, "") not in ("", "0")


@functools.lru_cache(maxsize=None)
def is_needed() -> bool:
    """Says whether Chainer would fail to import without the hook."""
    if not hasattr(importlib.import_module("numpy"), "sctypes"):
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            importlib.import_module("pkg_resources")
            importlib.import_module("numpy.distutils.system_info")
        except Exception:  # Each pairing of NumPy and setuptools fails in its own way.
            return True
    return False


class _PatchingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = self.get_source(fullname) or ""
        for old, new in SOURCE_PATCHES[fullname].items():
            source = source.replace(old, new)
        return compile(source, self.path, "exec", dont_inherit=True)


class _LibraryLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        source = self.get_source(self.name) or ""
        patched = library_patches.patch(self.name, source)
        if patched == source:
            super().exec_module(module)  # This one can use cached bytecode.
            return
        with warnings.catch_warnings():
            # With no cache, each launch would warn again of the escapes in their docstrings.
            warnings.filterwarnings("ignore", ".*invalid escape sequence")
            code = compile(patched, self.path, "exec", dont_inherit=True)
        vars(module).update(library_patches.helpers())
        exec(code, vars(module))


class ChainerExtFinder:
    """Has the modules in :data:`SOURCE_PATCHES`, and the libraries, loaded with their patches.

    The stub in ``chainer_ext.pth`` has the same class name, by which :func:`install` finds it.
    """

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        """Returns the spec of a module that may need a patch, and ``None`` for any other."""
        is_library = name.partition(".")[0] in library_patches.PACKAGES
        if is_switched_off() or not (is_library or (name in SOURCE_PATCHES and is_needed())):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        loader = _LibraryLoader if is_library else _PatchingLoader
        spec.loader = loader(name, spec.loader.path)
        return spec


def install() -> None:
    """Puts the hook in place, unless it or its stub is there already."""
    if all(type(finder).__name__ != ChainerExtFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, ChainerExtFinder())
