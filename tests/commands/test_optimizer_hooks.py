"""``set WeightDecay.rate=...`` reaches an optimizer's hooks, and the value survives a resume."""

import contextlib
import logging

import chainer
import pytest
from chainer.optimizer_hooks import GradientClipping, WeightDecay
from commands.rig import Killed, Run

import chainer_ext


def with_decay(out, names=("main",), rate=0.01):
    run = Run(out, {name: chainer.optimizers.MomentumSGD(0.1) for name in names})
    run.hooks = {name: WeightDecay(rate) for name in names}
    for name, hook in run.hooks.items():
        run.optimizers[name].add_hook(hook)
    return run


def test_a_hook_is_set_by_its_name_beside_the_optimizer(tmp_path):
    run = with_decay(tmp_path)
    run.optimizers["main"].add_hook(clip := GradientClipping(5.0))
    run.write("set WeightDecay.rate=1e-4\nset lr=0.2 gradientclipping.threshold=2\nset lr=0.3")
    first, _, last = run.go().bodies()
    assert (run.hooks["main"].rate, clip.threshold, run.lr) == (1e-4, 2, 0.3)
    assert (first["target"], first["hyperparam"]) == ("main.WeightDecay", {"rate": 1e-4})
    assert "target" not in last


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("WeightDecay.rate=1", "pick one of gen.WeightDecay, dis.WeightDecay"),
        ("gen.WeightDecay.rate=-1", "must not be negative"),
        ("gen.WeightDecay.rat=1", "it has rate"),
        ("gen.WeightDecai.rate=1", "did you mean gen.WeightDecay"),
    ],
)
def test_a_slip_changes_no_hook(tmp_path, words, message):
    run = with_decay(tmp_path, ["gen", "dis"])
    run.write(f"set {words}\nset dis.WeightDecay.rate=0.5")
    assert message in run.go().bodies()[0]["message"]
    assert [hook.rate for hook in run.hooks.values()] == [0.01, 0.5]


@pytest.mark.parametrize("killed_at", [18, 25], ids=["replayed", "from the snapshot"])
@pytest.mark.parametrize("added", ["first", "after the Manager", "after the resume"])
def test_the_value_survives_a_resume(tmp_path, killed_at, added):
    def launch(name, kill=None):
        run = Run(tmp_path / name).kill_at(kill)
        if not run.file.exists():
            run.write("set WeightDecay.rate=0.3 at iteration 15")

        def add_hook(when):
            if when == added:
                run.optimizers["main"].add_hook(WeightDecay(0.01))

        add_hook("first")
        manager = chainer_ext.Manager("job", run.trainer, trigger=(10, "iteration"))
        add_hook("after the Manager")
        with contextlib.suppress(Killed), manager:
            manager.resume()
            add_hook("after the resume")
            run.go()
        return run.weights

    launch("resumed", killed_at)
    assert launch("resumed") == launch("unbroken") != with_decay(tmp_path / "unset").go().weights


def test_a_rate_edited_in_the_script_wins_and_is_named(tmp_path, caplog):
    caplog.set_level(logging.INFO, "chainer_ext")
    with_decay(tmp_path).kill_at(15).managed()
    assert with_decay(tmp_path, rate=0.02).managed().hooks["main"].rate == 0.02
    assert "WeightDecay.rate is now 0.02, as the script says; it was 0.01" in caplog.text
