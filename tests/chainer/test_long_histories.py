"""The shortcuts for long logs, many snapshots and many commands give what the long way does."""

import io
import json
import os

import chainer
import numpy
import pytest
from chainer.training import extensions

import chainer_ext
from chainer_ext._chainer import log_text
from chainer_ext._npz import background
from chainer_ext._steering import status, summary
from chainer_ext._steering.folder import Folder
from chainer_ext._store import catalog


class Updater(chainer.training.StandardUpdater):
    def update_core(self):
        chainer.report({"loss": float("nan") if self.iteration == 2 else 1 / (1 + self.iteration)})


def trainer_for(out, iterations):
    optimizer = chainer.optimizers.SGD().setup(chainer.links.Linear(1, 1))
    updater = Updater(chainer.iterators.SerialIterator(range(9), 1), optimizer)
    return chainer.training.Trainer(updater, (iterations, "iteration"), str(out))


def logged(out, iterations):
    trainer = trainer_for(out, iterations)
    report = extensions.LogReport(trigger=(1, "iteration"), filename="log")
    trainer.extend(report)
    trainer.extend(extensions.PrintReport(["loss"], report, io.StringIO()))
    return trainer, report


EDITS = {
    4: lambda log: log[7].update(note="edited \N{SNOWMAN}"),
    6: lambda log: log[0]["nested"].append(1),
    8: lambda log: log.pop(3),
    10: lambda log: log.extend(log * 2),
    12: lambda log: log.__delitem__(slice(250, None)),
}


def test_a_long_log_is_stored_as_chainer_would_even_if_old_rows_are_edited(tmp_path, monkeypatch):
    trainer, report = logged(tmp_path, 14)
    report.log.extend({"loss": n / 7, "nested": [n]} for n in range(300))
    texts, encoded, dumps = [], [], json.dumps
    monkeypatch.setattr(log_text._Text, "_write", spy(log_text._Text._write, encoded))

    def edit_and_compare(trainer):
        background.wait()
        if texts:
            with numpy.load(tmp_path / "trainer_snapshot.npz") as file:
                assert str(file["extensions/LogReport/_log"]) == texts[-1]
                assert str(file["extensions/PrintReport/_log_report/_log"]) == texts[-1]
        EDITS.get(trainer.updater.iteration, len)(report.log)
        texts.append(dumps(report.log))

    trainer.extend(edit_and_compare, priority=0)
    with chainer_ext.Manager("log", trainer, trigger=(1, "iteration")):
        trainer.run()
    assert [start for start, _ in encoded].count(0) == 2 * 5, "Only an edit encodes all again."
    resumed, again = logged(tmp_path, 20)
    assert chainer_ext.Manager("log", resumed).resume()
    assert dumps(again.log) == texts[-1]
    stock, again = logged(tmp_path, 20)
    chainer.serializers.load_npz(str(tmp_path / "trainer_snapshot.npz"), stock)
    assert dumps(again.log) == texts[-1]


def spy(function, calls):
    def wrapper(first, *args):
        calls.append(args or first)
        return function(first, *args)

    return wrapper


@pytest.mark.parametrize("went_back", [False, True])
def test_status_opens_few_of_many_snapshots(tmp_path, monkeypatch, went_back):
    for length in (110, 20) if went_back else (110,):
        trainer = trainer_for(tmp_path / str(length), length)
        with chainer_ext.Manager("many", trainer):
            trainer.run()
    for number in range(109):
        os.link(tmp_path / "110/trainer_snapshot.npz", tmp_path / f"snapshot_iter_{number + 30}")
    if went_back:
        os.link(tmp_path / "20/trainer_snapshot.npz", tmp_path / "snapshot_iter_20")
    opened = []
    monkeypatch.setattr(catalog, "examine", spy(catalog.examine, opened))
    assert status.newest_snapshot(str(tmp_path))["iteration"] == (20 if went_back else 110)
    assert len(opened) <= 16


def test_status_takes_many_commands_from_the_heartbeat_until_one_is_added(tmp_path, monkeypatch):
    (tmp_path / "commands").write_text("ping\n" * 501 + "stop at iteration 900\n" * 12)
    trainer = trainer_for(tmp_path, 2)
    trainer.extend(chainer_ext.CommandsExtension(receivers={"ping": lambda trainer, body: None}))
    trainer.run()
    folder, readings = Folder(str(tmp_path)), []
    expected = summary.listing(status.read_commands(folder)[0], brief=True)
    assert (expected["answered_count"], expected["waiting_count"]) == (501, 12)
    monkeypatch.setattr(status, "read_commands", spy(status.read_commands, readings))
    shown = status.overview(folder, brief=True)
    assert ({key: shown[key] for key in expected}, readings) == (expected, [])
    with open(folder.commands, "a") as file:
        file.write("snapshot\n")
    assert status.overview(folder, brief=True)["waiting_count"] == 13
