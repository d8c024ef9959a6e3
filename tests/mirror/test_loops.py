"""Each loop that takes a mirror treats it alike."""

import shutil

import pytest
from contract.loops import LOOPS, Training

import rig
from chainer_ext import SnapshotError


@pytest.mark.parametrize("loop", ["manager", "plain", "hooked"])
def test_a_failed_last_upload_raises_and_the_next_launch_makes_up_for_it(
    tmp_path, monkeypatch, loop
):
    monkeypatch.setattr("chainer_ext._mirror.uploader._LAST_TRIES_AFTER_SECONDS", [0])
    disk, out, steps = tmp_path / "disk", tmp_path / "out", rig.Seen()

    def launch(number):
        training = Training(2, number)

        def after_step(step):
            steps.append(step)
            shutil.rmtree(disk, ignore_errors=True)

        LOOPS[loop].run(training, out, after_step, mirror=disk / "run")
        return rig.weights(training.model)

    disk.mkdir()
    with pytest.raises(SnapshotError, match="The last upload failed"):
        launch(0)
    disk.mkdir()
    expected = launch(1)
    shutil.rmtree(out)
    assert launch(2) == expected and steps == [1, 2]
