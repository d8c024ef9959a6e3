"""Python runs this as it starts. It calls the functions that ``CHAINER_EXT_STARTUP`` lists."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _run_the_file_that_this_one_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _call_entry_points() -> None:
    # The job may also start another Python, such as the system's, which must go on working.
    if importlib.util.find_spec("chainer_ext") is None:
        print(
            f"chainer_ext: {sys.executable} has no chainer-ext, so what it runs is not protected. "
            "If that is the training, install chainer-ext for this Python.",
            file=sys.stderr,
        )
        return
    for entry_point in filter(None, os.environ.get("CHAINER_EXT_STARTUP", "").split(",")):
        module, _, function = entry_point.partition(":")
        getattr(importlib.import_module(module), function)()


if __name__ == "sitecustomize":
    try:
        _run_the_file_that_this_one_hides()
    finally:
        _call_entry_points()
