"""What the import hook changes in ChainerCV, ChainerRL, chainer-chemistry and ChainerRL's gym."""

from __future__ import annotations

import re
from typing import Any

from chainer_ext._compat import removed_names

# The stub in chainer_ext.pth has the same list.
PACKAGES = ("chainercv", "chainerrl", "chainer_chemistry", "gym")

# Module name -> {what its source says: what is compiled instead}.
SOURCE_PATCHES = {
    "chainercv": {
        "import pkg_resources": "import importlib.metadata as _metadata",
        "pkg_resources.get_distribution(": "_metadata.distribution(",
    },
    "chainercv.utils.bbox.non_maximum_suppression": {
        "chainercv.utils.bbox._nms_gpu_post import ": f"{__name__} import select_boxes as "
    },
}

_REMOVED_NAME = re.compile(
    r"(?<![\w.`])(?:{})\b".format(
        "|".join(
            rf"{'(?:np|numpy)' if module == 'numpy' else module}\.(?:{'|'.join(names)})"
            for module, names in removed_names.REPLACEMENTS.items()
        )
    )
)
_FLOAT_CALL = re.compile(r"(?<![\w.])float\(")


def patch(module: str, source: str) -> str:
    """Returns the source to compile. It needs :func:`helpers` among its globals."""
    for old, new in SOURCE_PATCHES.get(module, {}).items():
        source = source.replace(old, new)
    if module.startswith("chainerrl.agents."):
        source = _FLOAT_CALL.sub("_chainer_ext_float(", source)
    return _REMOVED_NAME.sub(_rename, source)


def helpers() -> dict[str, object]:
    """Returns the objects that a patched source uses, by name."""
    modules = {f"_chainer_ext_{name}": _OldModule(name) for name in removed_names.REPLACEMENTS}
    return {"_chainer_ext_float": _to_float, **modules}


class _OldModule:
    """Has the removed names of a module, so that the module itself need not change."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return removed_names.look_up(self._module, name)


def _rename(match: re.Match[str]) -> str:
    module, name = match[0].split(".")
    # An attribute needs no quotes, which would break a string that has the match in it.
    return f"_chainer_ext_{'numpy' if module == 'np' else module}.{name}"


def _to_float(value: Any) -> float:
    # Since NumPy 2.4, an array of one element is no longer a number.
    return float(value.item() if hasattr(value, "item") else value)


def select_boxes(overlaps: Any, boxes: int, bits: int, words: int) -> tuple[Any, int]:
    """Stands in for ChainerCV's only compiled function, the last step of suppression on a GPU.

    Args:
        overlaps: For each box, ``words`` integers. Their bits mark the later boxes that it hides.
        bits: How many boxes one integer stands for.

    Returns:
        An array that starts with the indices of the boxes to keep, and how many those are.
    """
    import numpy

    rows = overlaps.reshape(boxes, words)
    hidden = numpy.zeros(words, numpy.uint64)
    kept = []
    for box in range(boxes):
        word, bit = divmod(box, bits)
        if not int(hidden[word]) >> bit & 1:
            kept.append(box)
            hidden |= rows[box]
    return numpy.array(kept, numpy.int32), len(kept)
