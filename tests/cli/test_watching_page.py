"""``status`` and ``plot`` print what the manual shows, apart from the numbers."""

import re
from pathlib import Path

import chainer
from chainer.training import extensions
from commands.rig import Run

import harness

METRICS = {"main/accuracy": 1, "val/loss": 0.5}


def words(line):
    return set(re.sub(r"-?\d[\d.e+-]*", "0", line).split()) - {"s", "-"}


def test_the_manual_shows_what_status_and_plot_print(cli, tmp_path, monkeypatch):
    page = (Path(harness.__file__).parents[1] / "docs/watching.rst").read_text(encoding="utf-8")
    examples = re.findall(r"^   \$ chainer-ext (.*)\n((?:   [^$].*\n)*)", page, re.MULTILINE)
    assert len(examples) == 4
    monkeypatch.chdir(tmp_path)
    for out, lr in [("result", 0.05), ("sweep/lr0.1", 0.2), ("sweep/lr1.0", 1)]:
        run = Run(out)
        run.write(f"set lr={lr}\nsnapshot\nstop at epoch 150")
        run.trainer.extend(lambda _: chainer.report(METRICS), priority=500, name="a")
        run.trainer.extend(extensions.LogReport())
        run.go()
    # These runs have ended, and the manual's are live.
    live = words("running (process 0 on node0, last heartbeat ago) trained, ago, about left")
    for command, shown in examples:
        status, printed = cli(*command.split())
        assert (status, words(shown) - words(printed) - live) == (0, set())
