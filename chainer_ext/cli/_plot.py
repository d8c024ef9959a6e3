"""``chainer-ext plot``: a run's curves, with what was done to it marked."""

from __future__ import annotations

import argparse
import math
import os
from collections import defaultdict
from typing import Any

from chainer_ext.cli._status import add_log_argument
from chainer_ext.cli._steer import add_folder_arguments, folder_of

_AXES = ("iteration", "epoch", "elapsed_time")
_MOST_LABELS = 25
_STYLES: dict[str, dict[str, Any]] = {
    "command": {"color": "tab:purple", "linestyle": "--", "linewidth": 1},
    "snapshot": {"color": "tab:green", "linestyle": ":", "linewidth": 1.4},
    "resume": {"color": "tab:red", "linestyle": "-", "linewidth": 3, "alpha": 0.3},
}


def register(subparsers: Any) -> None:
    """Adds the subcommand."""
    parser = subparsers.add_parser(
        "plot",
        help="draw a run's curves, with commands, snapshots and resumes marked",
        description="Draw the curves of LogReport's file over the iterations, a panel for each "
        "quantity, with commands, snapshots and resumes marked. It needs matplotlib (the extra "
        "`plot`), and no display.",
        epilog="Example: chainer-ext plot result -o curves.svg",
    )
    add_folder_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="the image; its suffix sets the format: png, svg or pdf (default: DIR/plot.png)",
    )
    add_log_argument(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from chainer_ext._steering.status import read_log

    folder = folder_of(args)
    path = os.path.join(folder.directory, args.log)
    panels = _curves(read_log(path))
    if not panels:
        raise ValueError(f"{path} has no curves. Chainer's LogReport extension writes it.")
    output = args.output or os.path.join(folder.directory, "plot.png")
    figure = _draw(panels, _marks(folder))
    figure.savefig(output, dpi=110, format=os.path.splitext(output)[1][1:].lower() or "png")
    print(output)
    return 0


def _curves(log: list[dict[str, Any]]) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """By quantity and then by key: ``main/loss`` and ``validation/main/loss`` share a panel."""
    panels: Any = defaultdict(lambda: defaultdict(list))
    for row in log:
        for key, value in row.items() if isinstance(row.get("iteration"), int) else ():
            if key not in _AXES and isinstance(value, (int, float)):
                point = row["iteration"], value if math.isfinite(value) else math.nan
                panels[key.rpartition("/")[2]][key].append(point)
    return panels


def _marks(folder: Any) -> dict[str, dict[int, list[str]]]:
    """By kind and then by iteration, the labels of what happened."""
    from chainer_ext._steering.command import SNAPSHOT, SUCCESS, shorten
    from chainer_ext._steering.journal import Journal
    from chainer_ext._steering.status import read_commands, snapshots

    marks: Any = {kind: defaultdict(list) for kind in _STYLES}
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


def _draw(panels: dict[str, Any], marks: dict[str, dict[int, list[str]]]) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plotting needs matplotlib: pip install matplotlib") from error

    figure = Figure(figsize=(8, 0.8 + 2.3 * len(panels)), constrained_layout=True)
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    legend = {}
    for axes, (quantity, curves) in zip(column, sorted(panels.items(), key=_loss_first)):
        for key, points in sorted(curves.items()):
            axes.plot(*zip(*points), label=_literal(key), marker="." if len(points) < 30 else "")
        axes.set_ylabel(_literal(quantity))
        axes.grid(alpha=0.2)
        axes.legend(loc="best", fontsize="small")
        for kind, iterations in marks.items():
            for iteration in iterations:
                legend[kind] = axes.axvline(iteration, zorder=1, **_STYLES[kind])
    for iteration, labels in sorted(marks["command"].items())[-_MOST_LABELS:]:
        column[0].annotate(
            _literal("\n".join(labels[:2] + ["..."] * (len(labels) > 2))),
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
    column[-1].set_xlabel("iteration")
    if legend:
        # An axes has one legend, so the marks' goes on a twin with nothing else on it.
        twin = column[0].twinx()
        twin.set_axis_off()
        place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "frameon": False}
        twin.legend(legend.values(), legend, ncol=len(legend), **place)
    return figure


def _loss_first(panel: tuple[str, Any]) -> tuple[bool, str]:
    return panel[0] != "loss", panel[0]


def _literal(text: str) -> str:
    """Keeps matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")
