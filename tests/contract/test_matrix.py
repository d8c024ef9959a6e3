"""Each kind of state, in each loop, comes through a signal, a kill and a rollback bit for bit.

``kinds.py`` has the kinds, and ``loops.py`` the loops.
"""

import functools
import signal

import chainer
import numpy
import pytest
from contract.kinds import KINDS
from contract.loops import LOOPS, Training, make_trainer

import harness
import rig

STEPS = 11  # The first of the third epoch, whose order is drawn after every break.

# MSVAG divides by zero where dropout has left no gradient, and then repairs the result.
pytestmark = pytest.mark.filterwarnings(
    "ignore:invalid value:RuntimeWarning:chainer.optimizers.msvag"
)


def build(kind, launch=0):
    training = Training(STEPS, launch)
    KINDS[kind](training)
    return training


def launch(loop, kind, out, number=0, actions=None):
    """Return the weights that a launch ends with, and the steps that it has trained."""
    training, steps = build(kind, number), rig.Seen()

    def after_step(step):
        steps.append(step)
        if step in (actions or {}):
            actions[step]()

    LOOPS[loop].run(training, out, after_step)
    return rig.weights(training.model), steps


def signalled(loop, kind, out):
    first = functools.partial(launch, loop, kind, out, actions={7: rig.interrupt})
    if LOOPS[loop].can_stop:
        with pytest.raises(SystemExit, match="75"):
            first()
    else:
        rig.dies_of(signal.SIGTERM, first)
    weights, steps = launch(loop, kind, out, 1)
    assert steps == list(range(8 if LOOPS[loop].can_stop else 7, STEPS + 1))
    return weights


def killed(loop, kind, out):
    def kill():
        harness.wait_until(lambda: 6 in rig.snapshots(out), "the snapshot of step 6")
        signal.raise_signal(signal.SIGKILL)

    rig.dies_of(signal.SIGKILL, lambda: launch(loop, kind, out, actions={8: kill}))
    weights, steps = launch(loop, kind, out, 1)
    assert steps == list(range(7, STEPS + 1))
    return weights


def rolled_back(loop, kind, out):
    """It goes back from the start of the next epoch, to before a change of the rate."""
    rig.send(out, "set lr=0.05 at iteration 8", "rollback to iteration 7 at iteration 10")
    weights, steps = launch(loop, kind, out)
    assert steps == [*range(1, 11), *range(7, STEPS + 1)]
    return weights


def cells():
    """Every run tries each kind in half of the loops, with one event in each. The rest are long."""
    events = signalled, killed, rolled_back
    for row, kind in enumerate(KINDS):
        training = build(kind)
        for column, (name, loop) in enumerate(LOOPS.items()):
            lacks_track = training.tracked and not loop.can_track
            lacks_trainer = training.extensions and not loop.has_trainer
            for event in () if lacks_track or lacks_trainer else events:
                turn = (row + column) % (2 * len(events))
                is_quick = turn % 2 == 0 and event is events[turn // 2]
                is_quick |= bool(training.extensions) and column == 0 and event is signalled
                marks = () if is_quick else pytest.mark.long
                yield pytest.param(
                    name, kind, event, id=f"{name}-{kind}-{event.__name__}", marks=marks
                )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    @functools.lru_cache(maxsize=None)
    def weights(loop, kind):
        return launch(loop, kind, tmp_path_factory.mktemp("unbroken"))[0]

    return weights


@pytest.mark.parametrize(("loop", "kind", "event"), list(cells()))
def test_the_run_ends_with_the_unbroken_weights(tmp_path, unbroken, loop, kind, event):
    assert event(loop, kind, tmp_path) == unbroken(loop, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_that_loses_the_state_ends_with_other_weights(tmp_path, kind):
    """Stock Chainer's resume, with NumPy's generator, restores the first kind and no other."""
    path, generator = tmp_path / "stock.npz", []

    def save(step):
        if step == 6:
            chainer.serializers.save_npz(path, trainer)
            generator.append(numpy.random.get_state())

    first = build(kind)
    trainer = make_trainer(first, tmp_path, save)
    trainer.run()
    second = build(kind, launch=1)
    trainer = make_trainer(second, tmp_path, save)
    chainer.serializers.load_npz(path, trainer)
    numpy.random.set_state(generator[0])
    trainer.run()
    assert all(numpy.isfinite(param.array).all() for param in first.model.params())
    is_exact = rig.weights(second.model) == rig.weights(first.model)
    assert is_exact == (kind == next(iter(KINDS)))
