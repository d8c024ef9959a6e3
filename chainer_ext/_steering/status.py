"""A run as seen from outside, from the files in its folder. Nothing here writes."""

from __future__ import annotations

import contextlib
import json
import math
import operator
import os
import re
import time
from typing import Any

from chainer_ext._fs import lock
from chainer_ext._steering import heartbeat, summary
from chainer_ext._steering.command import Command, UnreadableError, digest, to_json
from chainer_ext._steering.file.reconcile import Change, merge
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.journal import Journal
from chainer_ext._steering.parse import document
from chainer_ext._store import catalog

_NOT_METRICS = ("epoch", "iteration", "elapsed_time")
_VALIDATION = re.compile(r"(val|test|eval|dev).*(accuracy|acc|loss)")


def overview(folder: Folder, log_name: str = "log", *, brief: bool = False) -> dict[str, Any]:
    """The JSON data of ``chainer-ext status``.

    Args:
        brief: List only the commands that the text shows, as ``summary.listing`` does.

    Raises:
        ValueError: The folder holds no sign of a run.
    """
    beat = heartbeat.read(folder) or {}
    listing = summary.current_listing(folder, beat.get("commands")) if brief else None
    commands, problem = ([], None) if listing else read_commands(folder)
    log = read_log(os.path.join(folder.directory, log_name))
    snapshot = newest_snapshot(folder.directory)
    # A run with no CommandsExtension has no heartbeat, but it holds the folder.
    held = not beat and lock.holder(folder.directory) is not None
    if not (beat or commands or problem or log or snapshot or held):
        raise ValueError(f"{folder.directory} holds no run. Give the trainer's `out` folder.")
    known = [beat] if "iteration" in beat else [*log[-1:], *([snapshot] if snapshot else [])]
    latest = max(known, key=lambda row: row.get("iteration") or 0, default={})
    state = beat.get("state", heartbeat.RUNNING if held else heartbeat.STOPPED)
    logged = {k: v for k, v in (log[-1] if log else {}).items() if k not in _NOT_METRICS}
    progress_age = (
        max(time.time() - beat["progress_time"], 0.0) if "progress_time" in beat else None
    )
    return {
        "version": 1,
        "state": state,
        "outcome": _outcome(beat, snapshot, latest) if state == heartbeat.STOPPED else None,
        "iteration": latest.get("iteration"),
        "epoch": latest.get("epoch"),
        "epoch_detail": latest.get("epoch_detail"),
        "elapsed_time": latest.get("elapsed_time"),
        "length": beat.get("length"),
        "seconds_left": beat.get("seconds_left") if state == heartbeat.RUNNING else None,
        "host": beat.get("host"),
        "pid": beat.get("pid"),
        "heartbeat_age": max(time.time() - beat["time"], 0.0) if beat else None,
        "progress_age": progress_age,
        "stalled": state == heartbeat.RUNNING and _is_unusually_long(progress_age, beat),
        "error": beat.get("error"),
        "metrics": to_json(logged) or beat.get("metrics", {}),
        "best": _best(log),
        "hyperparams": beat.get("hyperparams", {}),
        "snapshot": snapshot,
        **(listing or summary.listing(commands, brief=brief)),
        "problem": problem or beat.get("problem"),
    }


def _outcome(
    beat: dict[str, Any], snapshot: dict[str, Any] | None, latest: dict[str, Any]
) -> str | None:
    """How a run that is not alive ended, if its heartbeat or its last snapshot says so."""
    if error := beat.get("error"):
        return "interrupted" if error.startswith(("interrupted", "KeyboardInterrupt")) else "failed"
    if beat.get("outcome"):
        return str(beat["outcome"])
    if snapshot is None or snapshot["iteration"] != latest.get("iteration"):
        return None
    reason = str(snapshot["reason"])
    if reason.startswith("SIG") or reason == "time limit":
        return "interrupted"
    return reason if reason in ("finished", "stopped") else None


def _best(log: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The log's highest validation accuracy, or else its lowest validation loss."""
    names = [name for name in {key for row in log for key in row} if _VALIDATION.fullmatch(name)]
    # A test set counts only where there is no validation set.
    for name in sorted(names, key=lambda it: (it.startswith("test"), it.endswith("loss"), it)):
        rows = [row for row in log if type(row.get(name)) is float and math.isfinite(row[name])]
        if rows:
            row = (min if name.endswith("loss") else max)(rows, key=operator.itemgetter(name))
            return {"metric": name, "value": row[name], "iteration": to_json(row.get("iteration"))}
    return None


def _is_unusually_long(seconds: float | None, beat: dict[str, Any]) -> bool:
    if seconds is None or beat["mean_step"] is None:
        return False
    # A healthy run's age is up to one beat too high. The longest step allows for evaluations.
    usual = max(10 * beat["mean_step"], 2 * beat["longest_step"])
    return seconds > usual + 3 * heartbeat.BEAT_SECONDS


def read_commands(folder: Folder) -> tuple[list[Command], str | None]:
    """The commands as the run will know them after its next reading, and the file's problem."""
    problem = None
    # In this order, a command that the run moves on meanwhile is seen twice and not missed.
    posted = list(folder.posted())
    try:
        data = document.read_file(folder.commands)
        commands = document.parse(data)
    except UnreadableError as error:
        problem = f"{folder.commands} cannot be read: {error}"
    journal = Journal(folder.journal)
    if problem is None:
        merge(journal, commands, Change.FOUND, digest=digest(data))
    for _, command in posted:
        if command.uid not in journal.records:
            journal.receive(command)
    return [record.command for record in journal.listed()], problem


def read_log(path: str) -> list[dict[str, Any]]:
    """The rows of ``LogReport``'s file; none if it is missing or is something else."""
    with contextlib.suppress(OSError, ValueError, RecursionError), open(path, "rb") as file:
        rows = json.load(file)
        if isinstance(rows, list):
            return [row for row in rows if isinstance(row, dict)]
    return []


def snapshots(directory: str) -> list[dict[str, Any]]:
    """The readable snapshots in a folder, newest first."""
    return _summaries(catalog.scan(directory))


def newest_snapshot(directory: str) -> dict[str, Any] | None:
    """The first readable snapshot that ``ls`` lists, among `catalog.likely_newest`.

    Only its record is checked for damage.
    """
    found = _summaries(catalog.in_resume_order(directory, catalog.likely_newest))
    return next(iter(found or _summaries(catalog.in_resume_order(directory))), None)


def _summaries(files: list[catalog.SnapshotFile]) -> list[dict[str, Any]]:
    return [
        {
            "path": path,
            "iteration": record.iteration,
            "epoch": record.epoch,
            "reason": record.reason,
            "time": record.time or None,
            "finite": record.notes.get("finite"),
            "auto": record.notes.get("auto"),
        }
        for path, record, _ in files
        if record is not None
    ]
