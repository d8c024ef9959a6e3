"""The package's logger, whose warnings and save and resume lines show without any set-up."""

from __future__ import annotations

import contextlib
import logging
import sys

logger = logging.getLogger("chainer_ext")


class _UnlessConfigured(logging.Handler):
    """Prints to stderr, and falls silent once the program has handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) > 1 or (logger.propagate and logging.getLogger().handlers):
            return
        # A terminal that has gone away must not keep a run from saving.
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write(f"chainer_ext: {self.format(record)}\n")
            sys.stderr.flush()


logger.addHandler(_UnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
