"""No training goes on from a snapshot that lacks what it depends on, unless the script says so."""

import itertools
import types

import chainer
import numpy
import pytest
from contract.loops import LOOPS, Training

import chainer_ext
import harness
import rig
from chainer_ext import SnapshotError
from rig import nudged


def in_order():
    while True:
        yield from range(5)


def counting():
    n = 0
    while True:
        n += 1
        yield n


def with_its_own_generator():
    generator = numpy.random.RandomState(0)
    while True:
        yield generator.rand()


def shuffling():
    order = numpy.arange(9)
    while True:
        numpy.random.shuffle(order)
        yield order[0]


def drawn_anew(half=1):
    scale = 2 * half
    while True:
        number = numpy.random.randint(9)
        yield number * scale


def reading(out, make=in_order, length=16):
    numbers = make()
    return nudged(rig.trainer(out, length=length), lambda *_: next(numbers))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.npz")}


@pytest.mark.parametrize(
    "make",
    [
        *(in_order, counting, shuffling, with_its_own_generator, itertools.count),
        *(lambda: itertools.cycle(b"\0\1"), lambda: iter(range(99))),
    ],
)
def test_a_lost_position_is_refused_unless_it_is_accepted(tmp_path, caplog, make):
    rig.launch(reading(tmp_path, make), 3)
    (warning,) = rig.warnings(caplog)
    assert "numbers" in warning
    assert "refused" in warning
    before = files(tmp_path)
    with pytest.raises(SnapshotError, match=r"cannot give back .*numbers.*accept_changes=True"):
        rig.launch(trainer := reading(tmp_path, make))
    assert (trainer.updater.iteration, files(tmp_path)) == (0, before)
    trainer = rig.launch(reading(tmp_path, make), prepare=lambda it: it.resume(accept_changes=True))
    assert trainer.updater.iteration == 16
    assert "Training on from it is not exact" in caplog.text


def test_a_generator_that_draws_each_value_anew_is_no_gap(assert_exact):
    assert_exact(lambda out: reading(out, drawn_anew))


def test_iterators_that_the_run_does_not_use_are_no_gap(assert_exact):
    def build(out):
        unused = in_order(), itertools.count(), iter([1])
        return nudged(rig.trainer(out), lambda *_: len(unused))

    assert_exact(build)


@pytest.mark.parametrize("loop", LOOPS)
def test_each_loop_refuses_a_resume_and_a_rollback(tmp_path, loop):
    def launch(steps):
        training, numbers = Training(steps), counting()
        training.held["numbers"] = types.SimpleNamespace(it=numbers)
        training.actions.append(lambda step: next(numbers))
        LOOPS[loop].run(training, tmp_path, lambda step: None)

    rig.send(tmp_path, "rollback to iteration 0 at iteration 4")
    launch(6)
    (response,) = rig.responses(tmp_path)
    assert response["status"] == "FAILURE"
    assert "accept_changes=True" in str(response)
    before = files(tmp_path)
    with pytest.raises(SnapshotError, match=r"cannot give back .*\(generator\)"):
        launch(9)
    assert files(tmp_path) == before


def test_a_run_that_has_ended_may_be_launched_again_and_keeps_its_gap(tmp_path):
    rig.send(tmp_path, "until iteration 6")
    expected = rig.weights(rig.launch(reading(tmp_path)))
    assert rig.weights(rig.launch(reading(tmp_path))) == expected
    rig.send(tmp_path, "until iteration 9")
    with pytest.raises(SnapshotError, match="cannot give back"):
        rig.launch(reading(tmp_path))


def test_an_accepted_gap_allows_a_rollback(tmp_path):
    rig.send(tmp_path, "rollback to iteration 0 at iteration 4")
    rig.launch(reading(tmp_path), prepare=lambda it: it.resume(accept_changes=True))
    assert rig.responses(tmp_path)[0]["status"] == "SUCCESS"


def loss_with(gain):
    """The two functions share ``gain``, so neither can be saved."""

    def loss(y, t):
        return chainer.functions.softmax_cross_entropy(y * gain, t)

    loss.read = lambda: gain
    return loss


class Switching(chainer.training.Extension):
    """From iteration 4 on, it gives the model a new loss function in each."""

    def __call__(self, trainer):
        if trainer.updater.iteration >= 4:
            rig.model_of(trainer).lossfun = loss_with(trainer.updater.iteration / 4)


class Initialized(Switching):
    initialize = Switching.__call__


def test_a_new_function_is_refused_unless_it_is_made_again_before_its_use(tmp_path):
    def build(out, initializes=True):
        trainer = rig.trainer(out)
        trainer.extend((Initialized if initializes else Switching)())
        return trainer

    rig.assert_exact(tmp_path, build)
    rig.launch(build(tmp_path, False), 6)
    with pytest.raises(SnapshotError, match=r"lossfun \(function\)"):
        rig.launch(build(tmp_path, False))


def test_functions_that_the_run_makes_are_saved_with_their_variables(assert_exact):
    def build(out):
        state = {}

        def read(trainer, n):
            calls = n

            def count(step=n):
                nonlocal calls
                calls += step
                return calls

            if n % 4 == 0:
                state["count"] = count
            return state.get("count", int)()

        return nudged(rig.trainer(out), read)

    assert_exact(build)


def test_a_value_that_is_lost_leaves_the_others_in_its_dict(tmp_path):
    def build(out):
        state = {}

        def read(trainer, n):
            state.update(figure=rig.Helper(), count=state.get("count", 0) + 1)
            return state["count"]

        return nudged(rig.trainer(out), read)

    rig.assert_exact(tmp_path, build)


def test_a_tracked_generator_that_the_run_makes_does_not_keep_it_from_saving(tmp_path):
    for steps in (2, 4):
        with chainer_ext.Run(tmp_path) as run:
            run.track(state=(state := {}))
            assert run.resume() == (steps == 4)
            state["numbers"] = drawn_anew()
            while run.iteration < steps:
                run.step(number=next(state["numbers"]))


def test_a_serialize_method_closes_the_gap(tmp_path):
    class Numbers(chainer.training.Extension):
        def __init__(self):
            self.last, self.numbers = 0, itertools.count(1)

        def __call__(self, trainer):
            self.last = next(self.numbers)
            rig.optimizer(trainer).lr = 0.1 / self.last

        def serialize(self, serializer):
            self.last = int(serializer("last", self.last))
            if isinstance(serializer, chainer.Deserializer):
                self.numbers = itertools.count(self.last + 1)

    def build(out):
        trainer = rig.trainer(out)
        trainer.extend(Numbers())
        return trainer

    rig.assert_exact(tmp_path, build)


def test_an_iterator_that_initialize_makes_anew_closes_no_gap(tmp_path):
    class Numbers(chainer.training.Extension):
        def initialize(self, trainer):
            self.numbers = itertools.count()

        def __call__(self, trainer):
            next(self.numbers)

    def build():
        trainer = rig.trainer(tmp_path)
        trainer.extend(Numbers())
        return trainer

    rig.launch(build(), 3)
    with pytest.raises(SnapshotError, match=r"numbers \(count\)"):
        rig.launch(build())


def test_what_is_made_on_first_use_or_only_looks_on_is_not_refused(tmp_path):
    def build(out):
        state = types.SimpleNamespace(function=None, figure=None, table=rig.Helper())

        def read(trainer, n):
            state.function = state.function or (lambda n: n * 2)
            state.figure, state.table = rig.Helper(), rig.Helper()
            return state.function(n)

        return nudged(rig.trainer(out), read)

    rig.assert_exact(tmp_path, build)


@pytest.mark.parametrize("trains_through", [True, False])
def test_a_graph_that_is_never_cut_is_refused_if_gradients_go_through_it(
    tmp_path, monkeypatch, trains_through
):
    class Summing(chainer.links.Classifier):
        total = 0

        def forward(self, x, t):
            loss = super().forward(x, t)
            self.total = self.total / 2 + loss
            return self.total if trains_through else loss

    def build():
        trainer = rig.trainer(tmp_path)
        rig.model_of(trainer).__class__ = Summing
        return trainer

    monkeypatch.setattr("chainer_ext._chainer.state.graphs._LONGEST_WAIT", 5)
    assert rig.launch(build(), 3).updater.iteration < 16
    if trains_through:
        with pytest.raises(SnapshotError, match="the graph behind"):
            rig.launch(build())
    else:
        assert rig.launch(build()).updater.iteration == 16


@pytest.mark.mpi
def test_a_gap_on_one_rank_is_refused_on_all(tmp_path):
    source = """
import itertools, chainer_ext
from mpi4py import MPI

def train(steps):
    state = {"numbers": itertools.count()}
    with chainer_ext.Run("result") as run:
        run.track(state=state)
        run.resume()
        while run.iteration < steps:
            MPI.COMM_WORLD.rank == 1 and next(state["numbers"])
            run.step()

train(2)
try:
    train(4)
except chainer_ext.SnapshotError as error:
    print("Refused: %s" % ("state/numbers" in str(error)))  # In one piece, as two ranks print.
"""
    process = harness.start_script(tmp_path, source, 2)
    process.wait(0)
    assert process.output.count("Refused: True") == 2


def test_every_gap_is_recorded_though_few_are_warned_of(tmp_path, caplog):
    def build():
        streams = [counting() for _ in range(8)]
        return nudged(rig.trainer(tmp_path), lambda *_: sum(map(next, streams)))

    rig.launch(build(), 7)
    assert len(rig.warnings(caplog)) == 5
    with pytest.raises(SnapshotError, match="and 3 more"):
        rig.launch(build())


class Estimator(rig.Helper):
    """Like a decision tree, it keeps what it has learnt in an object that is written in C."""

    __module__ = "pytest"
    get_params = dict

    def fit(self, n):
        self.tree_ = itertools.repeat(n)
        return self


@pytest.mark.parametrize("make", [Estimator, lambda: Estimator().fit(0)])
@pytest.mark.parametrize("owner", ["updater", "extension"])
def test_a_refitted_estimator_is_a_gap_unless_it_only_reports(tmp_path, caplog, make, owner):
    def build():
        trainer = rig.trainer(tmp_path)
        holder = trainer.updater if owner == "updater" else types.SimpleNamespace()
        holder.teacher = make()
        return rig.at(trainer, 5, lambda: holder.teacher.fit(5))

    rig.launch(build(), 7)
    assert "teacher (Estimator)" in rig.warnings(caplog)[0]
    if owner == "updater":
        with pytest.raises(SnapshotError, match="teacher"):
            rig.launch(build())
    else:
        assert rig.launch(build()).updater.iteration == 16
