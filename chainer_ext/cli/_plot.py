"""``chainer-ext plot``: a run's curves with what was done to it marked, or several overlaid."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Any, Dict, Iterable, List, Tuple

from chainer_ext._log import printable
from chainer_ext.cli import _folders
from chainer_ext.cli._output import say

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from chainer_ext._steering.folder import Folder

# The points of one panel's curves, by the run's folder and the key in its log.
Curves = Dict[Tuple[str, str], List[Tuple[float, float]]]
# By kind and then by iteration, the labels of what happened.
Marks = Dict[str, Dict[int, List[str]]]

_AXES = ("iteration", "epoch", "elapsed_time")
_MOST_LABELS = 30
_LABEL_GAP = 0.028  # As a share of the panel's width.
_INCHES_PER_LETTER = 0.075
_MOST_PANELS = 24
_LINE_STYLES = ("-", "--", ":", "-.")
_STYLES: dict[str, dict[str, Any]] = {
    "command": {"color": "tab:purple", "linestyle": "--", "linewidth": 1},
    "dropped": {"color": "tab:gray", "linestyle": "-.", "linewidth": 1},
    "snapshot": {"color": "tab:green", "linestyle": ":", "linewidth": 1.4},
    "resume": {"color": "tab:red", "linestyle": "-", "linewidth": 3, "alpha": 0.3},
}


def register(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "plot",
        help="draw a run's curves, or overlay those of several runs",
        description="Draw the curves of LogReport's file over the iterations, a panel for each "
        "quantity, with commands, snapshots and resumes marked. Several folders, or a folder of "
        "runs, are overlaid without the marks. It needs matplotlib (the extra `plot`), and no "
        "display.",
        epilog="Example: chainer-ext plot result -o curves.svg",
    )
    _folders.add_folder_arguments(parser, several=True)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="the image; its suffix sets the format: png, svg or pdf (default: DIR/plot.png, or "
        "./plot.png for several DIRs)",
    )
    _folders.add_log_argument(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from chainer_ext._steering.status import read_log

    folders = _folders.folders_of(args)
    # `main/loss` and `validation/main/loss` share the panel `loss`.
    panels: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    missing = []
    for folder in folders:
        path = os.path.join(folder.directory, args.log)
        points = list(_points(read_log(path)))
        for key, point in points:
            panels[key.rpartition("/")[2]][folder.directory, key].append(point)
        if not points:
            missing.append(f"{path} has no curves. Chainer's LogReport extension writes it.")
    if not panels:
        raise ValueError("\n".join(missing))
    for line in missing:
        say(line, sys.stderr)
    names = sorted(panels, key=lambda name: (name != "loss", name))
    if len(names) > _MOST_PANELS:
        say(f"Only the first {_MOST_PANELS} of {len(names)} quantities are drawn.", sys.stderr)
    marks = _marks(folders[0]) if len(folders) == 1 else {}
    figure = _draw({name: panels[name] for name in names[:_MOST_PANELS]}, marks)
    parent = args.directories[0] if len(args.directories) == 1 else ""
    output = args.output or os.path.join(parent, "plot.png")
    figure.savefig(output, dpi=110, format=os.path.splitext(output)[1][1:].lower() or "png")
    say(output)
    return 0


def _points(log: list[dict[str, Any]]) -> Iterable[tuple[str, tuple[float, float]]]:
    """Each number in the log, with its key. One that cannot be drawn leaves a gap."""
    for row in log:
        iteration = row.get("iteration")
        if not isinstance(iteration, int) or abs(iteration) > sys.maxsize:
            continue
        for key, value in row.items():
            if key not in _AXES and isinstance(value, (int, float)):
                yield key, (iteration, value if abs(value) < 1e300 else math.nan)


def _marks(folder: Folder) -> Marks:
    from chainer_ext._steering.command import ADJUST, SET_LENGTH, SNAPSHOT, SUCCESS, shorten
    from chainer_ext._steering.journal import Journal
    from chainer_ext._steering.status import read_commands, snapshots

    marks: Marks = {kind: defaultdict(list) for kind in _STYLES}
    journal, commands = Journal(folder.journal), read_commands(folder)[0]
    no_longer_in_force = journal.records.keys() - {decision.uid for decision in journal.decisions}
    # Every `stop` ceases to be in force at the next launch. Only a rollback drops one.
    bodies = [(command.response or {}).get("body") for command in commands]
    dropped = [body.get("dropped") for body in bodies if isinstance(body, dict)]
    lines = [line for listed in dropped if isinstance(listed, list) for line in listed]
    for command in commands:
        response = command.response or {}
        iteration = response.get("iteration")
        if response.get("status") != SUCCESS or not isinstance(iteration, int):
            continue
        label = str(command).rpartition(" at ")[0] if command.schedule else str(command)
        is_lost = command.name in (ADJUST, SET_LENGTH) and command.uid in no_longer_in_force
        if command.name == SNAPSHOT:
            marks["snapshot"][iteration] = []
        elif is_lost or (label == "stop" and f"stop at iteration {iteration}" in lines):
            marks["dropped"][iteration].append(f"{shorten(label, 22)} (dropped)")
        else:
            marks["command"][iteration].append(shorten(label, 32))
    for snapshot in snapshots(folder.directory):
        marks["snapshot"][snapshot["iteration"]] = []
    for start in journal.starts:
        if start["iteration"]:
            marks["resume"][start["iteration"]] = []
    return {kind: found for kind, found in marks.items() if found}


def _draw(panels: dict[str, Curves], marks: Marks) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from error

    # The marks' labels get a strip above the panels, where they hide no curve.
    longest = max((len(text) for _, _, text in _labels(marks)), default=-3)
    heights = [0.3 + longest * _INCHES_PER_LETTER, *(2.3 for _ in panels)]
    figure = Figure(figsize=(8, 0.8 + sum(heights)), constrained_layout=True)
    strip, *column = figure.subplots(
        len(heights), sharex=True, gridspec_kw={"height_ratios": heights}
    )
    strip.set_axis_off()
    runs = sorted({run for curves in panels.values() for run, _ in curves})
    for axes, (quantity, curves) in zip(column, panels.items()):
        keys = sorted({key for _, key in curves})
        lines, labels = [], []
        for (run, key), points in sorted(curves.items()):
            style = {"marker": "." if len(points) < 30 else ""}
            if len(runs) > 1:  # A run has one colour in all panels.
                style["color"] = f"C{runs.index(run) % 10}"
                style["linestyle"] = _LINE_STYLES[keys.index(key) % len(_LINE_STYLES)]
            lines += axes.plot(*zip(*points), **style)
            labels.append(f"{run}: {key}" if len(runs) > 1 else key)
        axes.set_ylabel(_literal(quantity))
        axes.grid(alpha=0.2)
        # The text is set afterwards, as a legend drops a label that starts with an underscore.
        legend = axes.legend(lines, "-" * len(lines), loc="best", fontsize="small")
        for text, label in zip(legend.get_texts(), labels):
            text.set_text(_literal(label))
    column[-1].set_xlabel("iteration")
    _draw_marks(strip, column, marks)
    return figure


def _draw_marks(strip: Axes, column: list[Axes], marks: Marks) -> None:
    legend = {}
    for axes in column:
        for kind, iterations in marks.items():
            for iteration in iterations:
                legend[kind] = axes.axvline(iteration, zorder=1, **_STYLES[kind])
    if legend:
        place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
        strip.legend(legend.values(), legend, ncol=len(legend), frameon=False, **place)
    labels, (left, right) = _labels(marks), column[0].get_xlim()
    wanted = [(iteration - left) / (right - left) for iteration, _, _ in labels]
    for (iteration, kind, text), share in zip(labels, _spread(wanted)):
        color = _STYLES[kind]["color"]
        strip.annotate(
            _literal(text),
            (iteration, 1),
            xycoords=column[0].get_xaxis_transform(),
            xytext=(share, 14),
            textcoords=("axes fraction", "offset points"),
            arrowprops={
                "arrowstyle": "-",
                "color": color,
                "lw": 0.6,
                "relpos": (0.5, 0),
                "shrinkB": 0,
            },
            annotation_clip=False,
            in_layout=False,
            rotation=90,
            ha="center",
            va="bottom",
            fontsize="small",
            color=color,
        )


def _labels(marks: Marks) -> list[tuple[int, str, str]]:
    """The iteration, kind and text of the latest labels, from left to right."""
    labels = [(at, kind, text) for kind in marks for at in marks[kind] for text in marks[kind][at]]
    return sorted(labels, key=lambda label: label[0])[-_MOST_LABELS:]


def _spread(wanted: list[float]) -> list[float]:
    """Moves ascending places between 0 and 1 apart, until each has room for a label."""
    places: list[float] = []
    for place in wanted:
        places.append(max(place, places[-1] + _LABEL_GAP) if places else place)
    # Those that were pushed over the right edge push the others back.
    return [min(at, 1 - (len(places) - n) * _LABEL_GAP) for n, at in enumerate(places)]


def _literal(text: str) -> str:
    """Keeps a user's text from being read as mathematics, or from breaking an SVG file."""
    text = printable(text)
    return (text if len(text) <= 70 else f"{text[:30]}...{text[-37:]}").replace("$", r"\$")
