"""Installs Chainer 7, and makes it import on versions of Python and NumPy newer than itself."""

from __future__ import annotations

import importlib
import sys

from chainer_ext._compat import hook

__all__ = ["require_chainer"]


def require_chainer() -> None:
    """Imports Chainer, whether or not the ``.pth`` file of our wheel has set up the hook.

    Raises:
        ImportError: Chainer is missing or cannot be imported. The message says what to do.
    """
    hook.install()
    if "chainer" not in sys.modules:
        # What an earlier, failed import left behind refers to a package that is gone.
        for name in [name for name in sys.modules if name.startswith("chainer.")]:
            del sys.modules[name]
    try:
        chainer = importlib.import_module("chainer")
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "chainer":
            raise _not_installed() from None
        advice = "Run `chainer-ext setup` to repair it."
        if hook.is_switched_off():
            advice = f"{hook.SWITCH} is set: unset it, or run `chainer-ext setup` to learn more."
        message = f"Chainer cannot be imported ({type(error).__name__}: {error}). {advice}"
        raise ImportError(message, name="chainer") from error
    # Any folder named "chainer" imports, as an empty namespace package.
    if getattr(chainer, "__file__", None) is None:
        del sys.modules["chainer"]
        raise _not_installed()


def _not_installed() -> ImportError:
    return ModuleNotFoundError(
        f"Chainer is not installed for {sys.executable}. Run `chainer-ext setup` to install it "
        "(`pip install chainer` fails on today's Python).",
        name="chainer",
    )
