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
_MOST_LABELS = 25
_MOST_PANELS = 24
_LINE_STYLES = ("-", "--", ":", "-.")
_STYLES: dict[str, dict[str, Any]] = {
    "command": {"color": "tab:purple", "linestyle": "--", "linewidth": 1},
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
    figure, column = _draw({name: panels[name] for name in names[:_MOST_PANELS]})
    if len(folders) == 1:
        _draw_marks(column, _marks(folders[0]))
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
    from chainer_ext._steering.command import SNAPSHOT, SUCCESS, shorten
    from chainer_ext._steering.journal import Journal
    from chainer_ext._steering.status import read_commands, snapshots

    marks: Marks = {kind: defaultdict(list) for kind in _STYLES}
    for command in read_commands(folder)[0]:
        response = command.response or {}
        if response.get("status") == SUCCESS and isinstance(response.get("iteration"), int):
            if command.name == SNAPSHOT:
                marks["snapshot"][response["iteration"]] = []
            else:
                label = str(command).rpartition(" at ")[0] if command.schedule else str(command)
                marks["command"][response["iteration"]].append(shorten(label, 32))
    for snapshot in snapshots(folder.directory):
        marks["snapshot"][snapshot["iteration"]] = []
    for start in Journal(folder.journal).starts:
        if start["iteration"]:
            marks["resume"][start["iteration"]] = []
    return marks


def _draw(panels: dict[str, Curves]) -> tuple[Figure, list[Axes]]:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from error

    figure = Figure(figsize=(8, 0.8 + 2.3 * len(panels)), constrained_layout=True)
    column = list(figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0])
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
    return figure, column


def _draw_marks(column: list[Axes], marks: Marks) -> None:
    legend = {}
    for axes in column:
        for kind, iterations in marks.items():
            for iteration in iterations:
                legend[kind] = axes.axvline(iteration, zorder=1, **_STYLES[kind])
    for iteration, labels in sorted(marks["command"].items())[-_MOST_LABELS:]:
        column[0].annotate(
            "\n".join(map(_literal, labels if len(labels) < 3 else [*labels[:2], "..."])),
            (iteration, 0.97),
            xycoords=("data", "axes fraction"),
            xytext=(-2, 0),
            textcoords="offset points",
            rotation=90,
            ha="right",
            va="top",
            fontsize="small",
            color=_STYLES["command"]["color"],
        )
    if legend:
        # An axes has one legend, so the marks' goes on a twin with nothing else on it.
        twin = column[0].twinx()
        twin.set_axis_off()
        place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
        twin.legend(legend.values(), legend, ncol=len(legend), **place)


def _literal(text: str) -> str:
    """Keeps a user's text from being read as mathematics, or from breaking an SVG file."""
    text = printable(text)
    return (text if len(text) <= 70 else f"{text[:30]}...{text[-37:]}").replace("$", r"\$")
