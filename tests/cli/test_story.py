"""``status``, ``snapshot`` and ``plot`` say what became of a run."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import chainer
import pytest
from chainer.training import extensions
from commands.rig import Run

import harness
import rig
from chainer_ext._steering.folder import Folder
from chainer_ext.cli import _plot


def logged(out, lr=0.1):
    run = Run(out, {"main": chainer.optimizers.MomentumSGD(lr)})
    run.trainer.extend(
        lambda trainer: chainer.report({"val/loss": abs(trainer.updater.iteration - 20) + lr}),
        name="validate",
        priority=500,
    )
    run.trainer.extend(extensions.LogReport(trigger=(1, "iteration")))
    return run


def test_status_says_how_each_run_ended(tmp_path, cli):
    Run(tmp_path / "finished").managed()
    rig.send(tmp_path / "stopped", "stop at iteration 3")
    Run(tmp_path / "stopped").managed()
    Run(tmp_path / "interrupted").at(3, rig.interrupt).managed()
    with pytest.raises(ZeroDivisionError):
        Run(tmp_path / "failed").at(3, rig.crash).managed()
    for name in ("finished", "stopped", "interrupted", "failed"):
        status = json.loads(cli("status", tmp_path / name, "--json")[1])
        assert (status["state"], status["outcome"]) == ("stopped", name)
        assert cli("status", tmp_path / name)[1].split()[:2] == ["state", name]
        assert re.search(rf"/{name} +{name} ", cli("status", tmp_path)[1])


@pytest.mark.parametrize(("until", "outcome"), [(None, "finished"), (3, "interrupted")])
def test_without_a_heartbeat_the_last_snapshot_says_it(tmp_path, cli, until, outcome):
    rig.launch(rig.trainer(tmp_path), until)
    assert json.loads(cli("status", tmp_path, "--json")[1])["outcome"] == outcome


def test_a_sweep_shows_what_differs_and_the_best_metric(tmp_path, cli):
    for lr in (0.25, 0.5):
        logged(tmp_path / str(lr), lr).managed()
    heading, *rows = (re.split(" {2,}", line) for line in cli("status", tmp_path)[1].splitlines())
    runs = [dict(zip(heading, row)) for row in rows]
    assert [(run["lr"], run["BEST val/loss"]) for run in runs] == [("0.25", "0.25"), ("0.5", "0.5")]
    assert "momentum" not in heading
    assert "val/loss=0.5 at iteration 20" in cli("status", tmp_path / "0.5")[1]


def test_the_response_to_snapshot_names_the_file(tmp_path):
    rig.send(tmp_path, "snapshot at iteration 3")
    Run(tmp_path).managed()
    assert Path(rig.responses(tmp_path)[0]["body"]["path"]) == rig.snapshots(tmp_path)[3]


def test_plot_shows_a_dropped_decision_as_dropped(tmp_path, cli):
    rig.send(tmp_path, "set lr=0.2 at iteration 5", "set lr=0.3 at iteration 25")
    logged(tmp_path).once(28, rig.send, tmp_path, "rollback to iteration 20").managed()
    marks = _plot._marks(Folder(str(tmp_path)))
    assert marks["dropped"] == {25: ["set lr=0.3 (dropped)"]}
    assert marks["command"][5] == ["set lr=0.2"] and 25 not in marks["command"]


def test_labels_neither_collide_nor_leave_the_picture():
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.text import Text

    crowded = {at: ["set lr=0.001", "until epoch 100 " * 2] for at in (0, 1, *range(990, 1000))}
    figure = _plot._draw({"loss": {("run", "loss"): [(0, 1), (1000, 0)]}}, {"command": crowded})
    FigureCanvasAgg(figure).draw()
    strip = figure.axes[0]
    boxes = [Text.get_window_extent(text) for text in strip.texts]
    boxes.append(strip.get_legend().get_window_extent())
    assert len(boxes) == 25
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


@pytest.mark.parametrize(
    ("shell", "before", "after", "expected"),
    [
        (
            "bash",
            "",
            "f=$(complete -p chainer-ext | sed 's/.*-F //; s/ .*//'); COMP_WORDS=(chainer-ext "
            'check --it); COMP_CWORD=2; $f; echo "${COMPREPLY[@]}"',
            "--iterations",
        ),
        (
            "zsh",
            "autoload compinit; compinit -u -D",
            "for f in $precmd_functions; do $f; done; echo $_comps[chainer-ext]",
            "_shtab",
        ),
    ],
)
def test_the_manuals_line_sets_up_completion(shell, before, after, expected):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    page = (Path(harness.__file__).parents[1] / "docs/cli.rst").read_text(encoding="utf-8")
    line = re.search(rf"eval .*{shell}.*", page)[0]
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    source = "\n".join([before, line, after])
    output = subprocess.check_output([shell, "-c", source], env={**os.environ, "PATH": path})
    assert output.decode().startswith(expected)
