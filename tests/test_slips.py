"""A slip that a newcomer makes gets a message that names the fix, or simply works."""

import logging
import os
import pickle
import signal
from pathlib import Path

import chainer
import pytest
from commands.rig import Run, Weight

import chainer_ext
from chainer_ext.cli import main


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "chainer_ext")


@pytest.mark.parametrize("resumes", [False, True])
def test_a_notebook_cell_run_again_with_the_same_trainer(resumes):
    trainer, result = Run("result").trainer, {}

    def cell():
        with chainer_ext.Manager("cell", trainer, result) as manager:
            if resumes:
                manager.resume()
            trainer.run()

    cell()
    with pytest.raises(RuntimeError, match=r"Build a new one.*notebook"):
        cell()
    assert len(result["observation"]) == 1


@pytest.mark.parametrize("path", ["result/commands", Path("result")])
def test_a_path_as_the_first_argument_of_commands_extension(path):
    with pytest.raises(TypeError, match=r"trainer\.out.*file_name="):
        chainer_ext.CommandsExtension(path)


@pytest.mark.parametrize("options", [{}, {"name": "manager"}])
def test_a_manager_given_to_extend(options):
    trainer = Run("result").trainer
    with pytest.raises(TypeError, match="with manager:"):
        trainer.extend(chainer_ext.Manager("job", trainer), **options)


def test_a_finished_run_launched_again(caplog):
    Run("result").managed()
    assert "nothing was trained" not in caplog.text
    Run("result").managed()
    assert "nothing was trained. To train further, make it longer" in caplog.text


def test_a_run_with_no_commands_extension(capsys):
    trainer = chainer.training.Trainer(Run("other").trainer.updater, (1, "iteration"))
    with chainer_ext.Manager("job", trainer):
        trainer.run()
    for verb in ("stop", "status"):
        assert main([verb, "result"]) == 0
        assert "extend(chainer_ext.CommandsExtension())" in "".join(capsys.readouterr())


def test_a_resume_advises_no_argument_of_load_npz():
    chainer.serializers.save_npz("stock", Run("result").go().trainer)
    run = Run("other", {"gen": chainer.optimizers.SGD(), "main": chainer.optimizers.SGD()})
    with pytest.raises(chainer_ext.SnapshotError) as caught:
        chainer_ext.Manager("job", run.trainer).resume("stock")
    assert "=" not in str(caught.value)


@pytest.mark.parametrize(
    "words", ["--at epoch 2 lr=0.5", "lr=0.5 --at 2 epochs", "--at epoch:2 lr=0.5"]
)
def test_at_takes_the_words_of_the_commands_file(words):
    run = Run("result")
    assert main(["set", "result", *words.split()]) == 0
    assert run.go().answers() == [("adjust_hyperparams", "SUCCESS", 20)]


@pytest.mark.parametrize(
    ("line", "end"), [("until 2 epochs", 20), ("stop at 7 iterations", 7), ("until 12iters", 12)]
)
def test_a_point_with_the_number_first(line, end):
    run = Run("result")
    run.write(line)
    assert run.go().iteration == end


@pytest.mark.parametrize("words", ["epoch=3", "at=3", "Iteration=30", "after=epoch3"])
def test_a_schedule_typed_as_a_key_changes_nothing(words):
    run = Run("result")
    run.write(f"set lr=0.01 {words}")
    assert run.go().lr == 0.1
    assert "at epoch N" in run.bodies()[0]["message"]


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run")])
def test_a_url_is_not_taken_for_a_local_folder(url):
    trainer = Run("result").trainer
    trainer.out = url
    for use in [
        lambda: chainer_ext.Manager("job", trainer).__enter__(),
        lambda: chainer_ext.Snapshotter(url),
        lambda: chainer_ext.Persist(url),
        lambda: chainer_ext.Checker(url),
        lambda: chainer_ext.save_npz(url, Weight()),
    ]:
        with pytest.raises(ValueError, match="is a URL"):
            use()
    assert os.listdir() == ["result"]


@pytest.mark.parametrize(("saves", "promise"), [(True, "save and stop"), (False, "stop")])
def test_the_first_ctrl_c_is_answered_within_the_iteration(capfd, saves, promise):
    run = Run("result").at(3, signal.raise_signal, signal.SIGINT)
    run.at(3, lambda: run.marks.append(capfd.readouterr().err))
    with pytest.raises(InterruptedError), chainer_ext.Manager("job", run.trainer, None, saves):
        run.go()
    assert f"will {promise} after this iteration. A second Ctrl-C ends it" in run.marks[0]


def test_a_manager_can_be_probed_and_a_persist_pickled():
    assert not hasattr(chainer_ext.Manager("job", Run("result").trainer), "priority")
    assert type(pickle.loads(pickle.dumps(chainer_ext.Persist("model")))) is chainer_ext.Persist
