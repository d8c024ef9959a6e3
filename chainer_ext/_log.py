"""The package's logger, whose warnings and save and resume lines show without any set-up."""

from __future__ import annotations

import contextlib
import logging
import re
import sys

logger = logging.getLogger("chainer_ext")

# Control characters, line separators, overrides of the writing direction, and what XML forbids.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Escape what a terminal would obey, such as a line feed or an escape code."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _escape_arguments(record: logging.LogRecord) -> bool:
    """Keep a tag, a command or a file name from forging a line, whatever the handler."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            printable(str(arg)) if _UNPRINTABLE.search(str(arg)) else arg for arg in record.args
        )
    return True


class _UnlessConfigured(logging.Handler):
    """Prints to stderr, and falls silent once the program has handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) > 1 or (logger.propagate and logging.getLogger().handlers):
            return
        # A terminal that has gone away must not keep a run from saving.
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"chainer_ext: {self.format(record)}\n")
            sys.stderr.flush()


logger.addFilter(_escape_arguments)
logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
