"""Makes Chainer's reports agree with a state that was restored."""

from __future__ import annotations

import json
import os

from chainer.training import Trainer, extensions

from chainer_ext._chainer import layout
from chainer_ext._fs import atomic
from chainer_ext._log import logger


def rewrite_logs(trainer: Trainer) -> None:
    """Write each ``LogReport``'s file again, if it is damaged or has other rows than the state."""
    for entry in layout.extension_entries(trainer).values():
        report = entry.extension
        if isinstance(report, extensions.PrintReport):
            report = report._log_report
        if not isinstance(report, extensions.LogReport) or report._log_name is None:
            continue
        if not report.log and "{" in report._log_name:
            continue  # The name is made from a row.
        name = report._log_name.format(**report.log[-1]) if report.log else report._log_name
        path, content = os.path.join(trainer.out, name), json.dumps(report.log, indent=4).encode()
        try:
            if _read(path) != content:
                atomic.write_bytes(path, content)
        except OSError as error:
            logger.warning("%s could not be written again (%s).", path, error.strerror)


def rewind_printers(trainer: Trainer) -> None:
    """After a rollback, have the rows printed as they come again, and the speed measured anew."""
    entries = layout.extension_entries(trainer)
    for extension in (entry.extension for entry in entries.values()):
        if isinstance(extension, extensions.PrintReport):
            report = extension._log_report
            report = trainer.get_extension(report) if isinstance(report, str) else report
            extension._log_len = min(extension._log_len, len(report.log))
        elif isinstance(extension, extensions.ProgressBar):
            extension._pbar._recent_timing.clear()


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b"[]"
