"""The names that old code uses, and that NumPy and Python have since removed.

The import hook gives them to Chainer's libraries, and ``run --attach`` gives them to a script.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import Any, Callable

_ABSTRACT_CLASSES = (
    "Callable Collection Container Generator Hashable ItemsView Iterable Iterator KeysView Mapping "
    "MappingView MutableMapping MutableSequence MutableSet Reversible Sequence Set Sized ValuesView"
)


def _asscalar(array: Any) -> Any:
    return array.item()


def _asfarray(values: Any, dtype: Any = float) -> Any:
    import numpy

    return numpy.asarray(values, dtype if numpy.issubdtype(dtype, numpy.inexact) else float)


def _in1d(*args: Any, **kwargs: Any) -> Any:
    import numpy

    return numpy.isin(*args, **kwargs).ravel()


# Module -> {removed name: the function that replaces it, or where to find what replaces it}.
REPLACEMENTS: dict[str, dict[str, str | Callable[..., Any]]] = {
    "collections": {name: f"collections.abc.{name}" for name in _ABSTRACT_CLASSES.split()},
    "fractions": {"gcd": "math.gcd"},
    "time": {"clock": "time.process_time"},
    "numpy": {
        "bool": "builtins.bool",
        "complex": "builtins.complex",
        "float": "builtins.float",
        "int": "builtins.int",
        "long": "builtins.int",
        "object": "builtins.object",
        "str": "builtins.str",
        "unicode": "builtins.str",
        "bool8": "numpy.bool_",
        "complex_": "numpy.complex128",
        "float_": "numpy.float64",
        "int0": "numpy.intp",
        "string_": "numpy.bytes_",
        "unicode_": "numpy.str_",
        "Inf": "numpy.inf",
        "Infinity": "numpy.inf",
        "infty": "numpy.inf",
        "NAN": "numpy.nan",
        "NaN": "numpy.nan",
        "alltrue": "numpy.all",
        "asfarray": _asfarray,
        "asscalar": _asscalar,
        "cumproduct": "numpy.cumprod",
        "in1d": _in1d,
        "product": "numpy.prod",
        "round_": "numpy.round",
        "row_stack": "numpy.vstack",
        "sometrue": "numpy.any",
        "trapz": "numpy.trapezoid",
    },
}


@functools.lru_cache(maxsize=None)
def look_up(module: str, name: str) -> Any:
    """Returns ``module.name`` if it still exists, and otherwise what replaces it."""
    # Not getattr: NumPy warns when it is asked for some of these names.
    present = vars(importlib.import_module(module))
    if name in present:
        return present[name]
    replacement = REPLACEMENTS[module][name]
    if callable(replacement):
        return replacement
    home, _, new_name = replacement.rpartition(".")
    return getattr(importlib.import_module(home), new_name)


def put_back(module: ModuleType) -> None:
    """Gives a module of the table its removed names again, for the rest of this process."""
    for name in REPLACEMENTS[module.__name__]:
        setattr(module, name, look_up(module.__name__, name))
