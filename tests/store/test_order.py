"""Which snapshot is the newest, for every writer and reader."""

import json
import os

import harness
import job
from chainer_ext import Snapshotter
from chainer_ext._store import catalog
from chainer_ext.cli import main


def test_a_save_outranks_what_another_process_wrote_since_our_last(tmp_path):
    snapshotter = Snapshotter(tmp_path / "out", "all")
    snapshotter.save_itr_params(1, {})
    source = """
import time, chainer_ext
now = time.time_ns
time.time_ns = lambda: now() + 3600 * 10**9  # Its machine's clock is an hour ahead.
chainer_ext.Snapshotter("out", "all").save_itr_params(2, {})
"""
    harness.start_script(tmp_path, source).wait(0)
    snapshotter.save_itr_params(3, {})
    assert [file.itr for file in catalog.scan(tmp_path / "out")] == [3, 2, 1]


def test_ls_status_and_restore_agree_after_going_back_with_a_snapshotter(tmp_path, capsys):
    def train(epochs, itr):
        trainer, snapshotter = job.build(tmp_path, epochs=epochs), Snapshotter(tmp_path, "all")
        trainer.extend(snapshotter)
        snapshotter.restore(trainer, itr)
        start = trainer.updater.iteration
        trainer.run()
        return start

    def printed(verb):
        assert main([verb, str(tmp_path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    train(3, "last")
    train(2, 1)
    (picked,) = [row for row in printed("ls") if row["resume"]]
    assert printed("status")["snapshot"]["path"] == picked["path"]
    assert (os.path.basename(picked["path"]), train(3, "last")) == ("itr_2.npz", 20)
