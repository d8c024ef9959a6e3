"""Calls written for XenonPy's Persist and Checker work as they are."""

from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import chainer
import pytest

from chainer_ext import Checker, Persist

Checkpoint = namedtuple("Checkpoint", "id iterations model_state")


@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_callbacks_take_xenonpys_arguments(tmp_path, by_keyword):
    trainer, persist = SimpleNamespace(model=chainer.links.Linear(2, 2)), Persist(tmp_path)

    def call(method, *first, name="trainer"):
        if by_keyword:
            method(*first, **{name: trainer}, _is_training=True)
        else:
            method(*first, trainer, True, "another extension", "and another")

    call(persist.before_proc)
    call(persist.step_forward, OrderedDict(i_epoch=1, loss=0.5))
    state = OrderedDict(W=trainer.model.W.array)
    call(persist.on_checkpoint, Checkpoint("cp_1", 1, state), name="_trainer")
    checker = Checker.load(model_path=tmp_path, allow_pickle=True)
    assert checker.trained_model is None
    call(persist.after_proc)

    assert checker.trained_model.W.array.tolist() == trainer.model.W.array.tolist()
    assert checker.training_info == [{"i_epoch": 1, "loss": 0.5}]
    checkpoint = persist.get_checkpoint(id_="cp_1")
    states = checker.init_state, checker.final_state, checkpoint["model_state"]
    assert [type(state) for state in states] == [OrderedDict] * 3
    assert persist.get_checkpoint(id="cp_1")["iterations"] == 1
