"""A finished run that is launched again with other settings does not pass for a new one."""

import argparse
import sys

import chainer
import chainer.functions as F
import pytest

import chainer_ext
import rig

DEFAULTS = {"drop": 0.5, "noise": 0.0, "rate": 0.9, "wd": 0.0, "seed": 0, "act": "relu"}
DEFAULTS.update(lr=0.1, gpu=-1, steps=10, resume="", note="")


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build(*words):
        monkeypatch.setattr(sys, "argv", ["train.py", *words])
        parser = argparse.ArgumentParser()
        for name, default in DEFAULTS.items():
            parser.add_argument(f"--{name}", type=type(default), default=default)
        args = parser.parse_args()
        data = chainer.datasets.TransformDataset(
            rig.examples(), lambda it: (it[0] + args.noise, it[1])
        )
        trainer = rig.trainer(tmp_path, data=data, length=args.steps)
        model, optimizer = rig.model_of(trainer), rig.optimizer(trainer)
        model.lossfun = lambda y, t: F.softmax_cross_entropy(F.dropout(y, args.drop), t)
        model.act, model.gpu, optimizer.lr = getattr(F, args.act), args.gpu, args.lr
        if args.wd:
            optimizer.add_hook(chainer.optimizer_hooks.WeightDecay(args.wd))
        trainer.extend(chainer.training.extensions.ExponentialShift("lr", args.rate))
        return trainer

    return build


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--drop=.1", "the option drop"),
        ("--noise=.1", "the option noise"),
        ("--rate=.5", "the schedules"),
        ("--wd=.1", "the hooks"),
        ("--seed=1", "--seed"),
        ("--act=tanh", "the functions of the links"),
    ],
)
def test_another_setting_is_refused(build, option, words):
    rig.launch(build())
    with pytest.raises(chainer_ext.SnapshotError, match=f"nothing would be trained.*{words}"):
        rig.launch(build(option))
    assert rig.launch(build(option, "--steps=12")).updater.iteration == 12


def test_options_that_leave_the_result_alone_pass(build, caplog):
    rig.launch(build())
    rig.launch(build("--gpu=0", "--resume=yes", "--steps=5"))
    assert rig.warnings(caplog) == []
    rig.launch(build("--note=x"))
    (warning,) = rig.warnings(caplog)
    assert "nothing is trained with the new --note" in warning


def test_a_run_that_a_command_has_made_longer_is_not_taken_for_finished(build, tmp_path):
    rig.send(tmp_path, "until iteration 15")
    for words, until in ([], 12), (["--drop=.1"], None):
        trainer = build(*words)
        trainer.extend(chainer_ext.CommandsExtension())
        rig.launch(trainer, until)
    assert trainer.updater.iteration == 15


def test_a_snapshotter_refuses_too(build, tmp_path):
    def launch(*words, **options):
        trainer, snapshotter = build(*words), chainer_ext.Snapshotter(tmp_path)
        trainer.extend(snapshotter)
        snapshotter.restore(trainer, **options)
        trainer.run()

    launch()
    launch("--gpu=0")
    with pytest.raises(chainer_ext.SnapshotError, match=r"main.lr.*restore\(accept_changes"):
        launch("--lr=.5")
    launch("--lr=.5", accept_changes=True)


def test_a_run_that_another_trigger_has_ended_is_refused_by_its_run(build):
    def launch(*words):
        trainer = build(*words)
        trainer.stop_trigger = lambda it: it.updater.iteration >= 3
        rig.launch(trainer)

    launch()
    launch("--gpu=0")
    for _ in range(2):
        with pytest.raises(chainer_ext.SnapshotError, match=r"nothing would be trained.*drop"):
            launch("--drop=.1")


class Noisy(rig.Net):
    def forward(self, x):
        return super().forward(x + self.args.level)


def test_an_option_that_a_link_reads_from_its_attribute_counts(tmp_path, monkeypatch):
    def launch(level):
        monkeypatch.setattr(sys, "argv", ["train.py", f"--level={level}"])
        trainer = rig.trainer(tmp_path, length=2)
        net = rig.model_of(trainer).predictor
        net.__class__, net.args = Noisy, argparse.Namespace(level=level)
        rig.launch(trainer)

    launch(0)
    with pytest.raises(chainer_ext.SnapshotError, match="the option level"):
        launch(1)
