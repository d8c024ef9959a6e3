"""``chainer-ext status``: whether a run lives, how far it is, and what it has been told."""

from __future__ import annotations

import argparse
import time
from typing import Any, Iterator

from chainer_ext.cli import _folders
from chainer_ext.cli._output import complain, say, table
from chainer_ext.cli._steer import ADD_EXTENSION

_NOT_FINITE = "its weights are not finite; `chainer-ext rollback` goes back"
_METRICS_SHOWN = 4


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "status",
        help="show a run's state, progress and commands, or a table of several runs",
        description="Show whether a run is running or how it ended, its progress and time left, "
        "latest metrics, hyperparameters, newest snapshot and commands, and any problem with its "
        "commands file. Several folders, or a folder of runs, give a table with a row for each "
        "run. It only reads, so it is safe on a live run.",
        epilog="Example: chainer-ext status result --json",
    )
    _folders.add_folder_arguments(parser, several=True)
    parser.add_argument(
        "--json", action="store_true", help="print a JSON object; for several runs, a list of them"
    )
    _folders.add_log_argument(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    import json

    from chainer_ext._steering.status import overview

    folders = _folders.folders_of(args)
    is_single = _folders.names_one_run(args, folders)
    runs = []
    for folder in folders:
        try:
            runs.append(
                {"directory": folder.directory, **overview(folder, args.log, brief=not args.json)}
            )
        except (OSError, ValueError) as error:
            if is_single:
                raise
            complain(error)  # One unreadable run must not hide the others.
    if args.json:
        print(json.dumps(runs[0] if is_single else runs, indent=2))
    else:
        for line in _details(runs[0]) if is_single else _summary(runs):
            say(line)
    return 0 if len(runs) == len(folders) else 1


def _summary(runs: list[dict[str, Any]]) -> Iterator[str]:
    """The lines of a table with one row a run, and then each run's error or problem."""
    names = list(dict.fromkeys(name for run in runs for name in run["metrics"]))
    names = sorted(names, key=lambda name: not name.endswith(("loss", "accuracy")))[:_METRICS_SHOWN]
    settings = [_settings(run) for run in runs]
    # A run whose hyperparameters are not known makes none of them differ.
    keys = dict.fromkeys(key for values in settings for key in values)
    differing = [key for key in keys if len({str(it.get(key)) for it in settings if it}) > 1]
    bests = [{run["best"]["metric"]: run["best"]["value"]} if run["best"] else {} for run in runs]
    best_names = list(dict.fromkeys(name for best in bests for name in best))
    rows = [
        [
            run["directory"],
            _state_word(run),
            run["iteration"],
            run["epoch"],
            None if run["seconds_left"] is None else _duration(run["seconds_left"]),
            *(_number(values.get(key)) for key in differing),
            *(_number(run["metrics"].get(name)) for name in names),
            *(_number(best.get(name)) for name in best_names),
        ]
        for run, values, best in zip(runs, settings, bests)
    ]
    numbers = ["ITERATION", "EPOCH", "LEFT", *differing, *names]
    numbers += [f"BEST {name}" for name in best_names]
    yield from table(["RUN", "STATE", *numbers], rows, numbers)
    for run in runs:
        diverged = run["snapshot"] and run["snapshot"]["finite"] is False and _NOT_FINITE
        for trouble in filter(None, (_failure(run), run["problem"], diverged)):
            yield f"! {run['directory']}: {trouble}"


def _settings(status: dict[str, Any]) -> dict[str, Any]:
    """Each optimizer's class and hyperparameters, under the names that ``set`` takes."""
    settings: dict[str, Any] = {}
    for name, optimizer in status["hyperparams"].items():
        prefix = f"{name}." if len(status["hyperparams"]) > 1 else ""
        values = {"optimizer": optimizer["optimizer"], **optimizer["hyperparam"]}
        settings.update((prefix + key, value) for key, value in values.items())
    return settings


def _state_word(status: dict[str, Any]) -> str:
    """For a run that is over, how it ended. That is only "ended" if it left no word of it."""
    return str(status["outcome"] or ("ended" if status["state"] == "stopped" else status["state"]))


def _failure(status: dict[str, Any]) -> str | None:
    return status["error"] if status["outcome"] == "failed" else None


def _details(status: dict[str, Any]) -> Iterator[str]:
    previous = None
    for label, text in _rows(status):
        yield f"{label if label != previous else '':<12} {text}"
        previous = label


def _rows(status: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from chainer_ext._steering.command import remarks

    yield "state", _state(status)
    if status["stalled"]:
        age = _duration(status["progress_age"])
        yield "warning", f"no iteration for {age}, far above the usual. The run may hang."
    if status["problem"]:
        yield "problem", status["problem"]
    if status["iteration"] is not None:
        yield "progress", _progress(status)
    if status["metrics"]:
        yield "metrics", _pairs(status["metrics"])
    if best := status["best"]:
        yield "best", f"{best['metric']}={_number(best['value'])} at iteration {best['iteration']}"
    for name, optimizer in status["hyperparams"].items():
        yield "optimizer", f"{name} ({optimizer['optimizer']})  {_pairs(optimizer['hyperparam'])}"
    snapshot = status["snapshot"]
    if snapshot:
        age = f", {_duration(time.time() - snapshot['time'])} ago" if snapshot["time"] else ""
        yield (
            "snapshot",
            "{path}, at iteration {iteration} ({reason}".format(**snapshot) + age + ")",
        )
        if snapshot["finite"] is False:
            yield "warning", _NOT_FINITE
        if snapshot["auto"]:
            yield "saving", _saving(**snapshot["auto"])
            yield "at risk", _at_risk(**snapshot["auto"])
    waiting, answered = status["waiting"], status["answered"]
    for entry in waiting:
        yield "waiting", entry["line"]
    if more := status["waiting_count"] - len(waiting):
        yield "waiting", f"and {more} more; --json lists all"
    if earlier := status["answered_count"] - len(answered):
        yield "answered", f"{earlier} earlier ones; --json lists all"
    for entry in answered:
        response = entry["response"]
        remark = remarks(response.get("body"))
        text = f"{response.get('status')} at iteration {response.get('iteration')}: {entry['line']}"
        yield "answered", f"{text} ({remark})" if remark else text


def _state(status: dict[str, Any]) -> str:
    state, age = _state_word(status), status["heartbeat_age"]
    if age is None:
        return f"{state} (no run has taken commands in this folder: add {ADD_EXTENSION})"
    if status["state"] == "stopped":
        failure = _failure(status)
        return f"{state} {_duration(age)} ago" + (f" ({failure})" if failure else "")
    where = f"process {status['pid']} on {status['host']}, " if status["pid"] else ""
    return f"{state} ({where}last heartbeat {_duration(age)} ago)"


def _progress(status: dict[str, Any]) -> str:
    parts = [f"iteration {status['iteration']}"]
    epoch, length = status["epoch_detail"] or status["epoch"], status["length"]
    if epoch is not None:
        parts.append(f"epoch {round(epoch, 2):g}")
    if length:
        done = status["iteration"] if length["key"] == "iteration" else epoch or 0
        share = min(done / length["value"], 1) if length["value"] else 1
        parts.append(f"{share:.0%} of {length['value']:.15g} {length['key']}s")
    if status["elapsed_time"] is not None:
        parts.append(f"{_duration(status['elapsed_time'])} trained")
    if status["state"] == "running" and status["progress_age"] is not None:
        parts.append(f"last iteration {_duration(status['progress_age'])} ago")
    if status["seconds_left"] is not None:
        parts.append(f"about {_duration(status['seconds_left'])} left")
    return ", ".join(parts)


def _saving(interval: float, cost: float, size: int, **later_fields: object) -> str:
    return (
        f"every {_duration(interval)} (auto), which takes {cost / interval:.2%} of the time "
        f"and writes {size / interval / 1e6:.2f} MB/s"
    )


def _at_risk(interval: float, refresh_interval: float | None = None, **others: object) -> str:
    crash = _duration(min(refresh_interval or interval, interval))
    return f"a crash would lose up to {crash}, and a lost machine up to {_duration(interval)}"


def _pairs(values: dict[str, Any]) -> str:
    return "  ".join(f"{key}={_number(value)}" for key, value in values.items())


def _number(value: object) -> object:
    return f"{value:.6g}" if isinstance(value, float) else value


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
