"""``manager.track`` restores the script's own objects in place."""

import collections
import dataclasses
import fractions
import functools
import logging
import random
import re
import types

import chainer
import numpy
import pytest

import chainer_ext
import harness
import rig

Transition = collections.namedtuple("Transition", "state reward")


def carry_over(folder, saved, change, loaded, **options):
    """Track ``saved``, change it in the run and save, then resume into ``loaded``."""

    def save(manager):
        manager.track(**saved)
        manager.resume(**options)
        change(**saved)

    def load(manager):
        manager.track(**loaded)
        manager.resume(**options)

    rig.launch(rig.trainer(folder, length=1), prepare=save)
    rig.launch(rig.trainer(folder, length=1), prepare=load)


class Meter:
    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Counter:
    count = 0

    def serialize(self, serializer):
        self.count = serializer("count", self.count)


def test_each_kind_of_object_comes_back_in_place(tmp_path):
    def objects():
        return {
            "link": rig.model(),
            "optimizer": chainer.optimizers.Adam().setup(chainer.links.Linear(2, 2)),
            "meter": Meter(),
            "counter": Counter(),
            "array": numpy.zeros(3),
            "rng": numpy.random.default_rng(),
            "pair": (set(), collections.defaultdict(list)),
            "weight": chainer.Parameter(numpy.zeros(2, "f")),
        }

    def change(optimizer, meter, counter, array, pair, weight, **_):
        optimizer.alpha, meter.total, counter.count = 0.5, numpy.float32(2), 3
        optimizer.update(lambda: optimizer.target(numpy.ones((1, 2), "f"))[0, 0])
        array += 1
        weight.array += 1
        pair[0].add(("a", 1)), pair[1]["b"].append(b"c")

    saved, loaded = objects(), types.SimpleNamespace(**objects())
    carry_over(tmp_path, saved, change, vars(loaded))
    assert rig.weights(loaded.link) == rig.weights(saved["link"])
    assert rig.weights(loaded.optimizer.target) == rig.weights(saved["optimizer"].target)
    assert (loaded.optimizer.t, loaded.optimizer.alpha, loaded.counter.count) == (1, 0.5, 3)
    assert (type(loaded.meter.total), loaded.meter.total) == (numpy.float32, 2)
    assert loaded.array.tolist() == [1, 1, 1] and loaded.weight.array.tolist() == [1, 1]
    assert loaded.rng.random() == saved["rng"].random()
    assert loaded.pair == ({("a", 1)}, {"b": [b"c"]})
    assert harness.read_npz(tmp_path / "trainer_snapshot.npz")["tracked/array"].sum() == 3


def test_a_replay_buffer_needs_no_pickle_and_few_members_and_keeps_what_is_shared(tmp_path):
    def fill(buffer):
        states = numpy.random.rand(3001, 4).astype("f")
        rows = list(states)
        buffer.extend(
            {"step": Transition(rows[n], states[n, 0]), "next": rows[n + 1]} for n in range(3000)
        )
        buffer[-1].update(itself=buffer[-1], rng=random.Random(1), big=2**70, nan=float("nan"))

    saved, loaded = (collections.deque(maxlen=2000) for _ in range(2))
    carry_over(tmp_path, {"buffer": saved}, fill, {"buffer": loaded})
    assert repr(list(loaded)[:-1]) == repr(list(saved)[:-1])
    assert loaded[0]["next"] is loaded[1]["step"].state and loaded[-1]["itself"] is loaded[-1]
    assert (loaded[-1]["rng"].random(), loaded[-1]["big"]) == (random.Random(1).random(), 2**70)
    assert len(harness.read_npz(tmp_path / "trainer_snapshot.npz")) < 50


class Agent:
    """Built as ChainerRL's agents are: links, a buffer, callbacks and a logger."""

    def __init__(self):
        self.model = chainer.links.Linear(3, 3)
        self.target = self.model.copy("copy")
        self.optimizer = chainer.optimizers.Adam().setup(self.model)
        self.memory = types.SimpleNamespace(front=[], back=[])
        self.updater = types.SimpleNamespace(memory=self.memory, update=self.update)
        self.phi, self.logger, self.xp, self.last = lambda x: x, logging.getLogger(), numpy, None

    def update(self, trainer=None):
        self.last = numpy.random.rand(3).astype("f")
        self.memory.back.append((self.last, numpy.int32(self.last.argmax())))
        self.memory.front, self.memory.back = self.memory.back, self.memory.front
        x, t = chainer.dataset.concat_examples(self.updater.memory.front)
        self.optimizer.update(lambda: chainer.functions.softmax_cross_entropy(self.model(x), t))
        if self.optimizer.t % 5 == 0:
            self.target.copyparams(self.model)


def test_an_agent_with_its_buffer_resumes_exactly(tmp_path, caplog):
    def train(out, until=None):
        trainer, agent = rig.trainer(out), Agent()
        trainer.extend(lambda trainer: agent.updater.update())
        rig.launch(trainer, until, lambda manager: (manager.track(agent=agent), manager.resume()))
        return rig.weights(agent.model), rig.weights(agent.target)

    train(tmp_path / "broken", 7)
    assert train(tmp_path / "broken") == train(tmp_path / "unbroken")
    assert [record.message for record in caplog.records if record.levelname != "INFO"] == []


def test_an_array_that_the_run_replaced_is_not_written_into_the_old_one(tmp_path):
    data = numpy.zeros((2, 2))
    state = {"row": data[0]}
    carry_over(
        tmp_path,
        {"state": {"row": data[0]}},
        lambda state: state.update(row=numpy.ones(2)),
        {"state": state},
    )
    assert (state["row"].sum(), data.sum()) == (2, 0)


@dataclasses.dataclass
class Note:
    value: object
    holder: object


def test_what_needs_a_pickle_is_announced_once_and_needs_permission(tmp_path, caplog):
    def change(notes):
        notes.append(Note(fractions.Fraction(1, 3), notes))

    loaded = ["unchanged"]
    with pytest.raises(
        chainer_ext.SnapshotError, match=r"pickled object in notes/0.value \(Fraction\)"
    ):
        carry_over(tmp_path, {"notes": []}, change, {"notes": loaded})
    assert loaded == ["unchanged"]
    assert caplog.text.count("has to call resume(allow_pickle=True)") == 1
    carry_over(tmp_path, {"notes": []}, change, {"notes": loaded}, allow_pickle=True)
    assert loaded[0].value == fractions.Fraction(1, 3) and loaded[0].holder is loaded


@pytest.mark.parametrize("other", [numpy.zeros(4), numpy.zeros(3, "f"), [], rig.model()])
def test_a_misfit_changes_nothing(tmp_path, other):
    loaded = {"first": [0], "meter": Meter(), "x": other}
    saved = {"first": [1], "meter": Meter(), "x": numpy.ones(3)}
    with pytest.raises(chainer_ext.SnapshotError, match="the tracked x is"):
        carry_over(tmp_path, saved, lambda meter, **_: setattr(meter, "total", 1), loaded)
    assert (loaded["first"], loaded["meter"].total) == ([0], 0)


@pytest.mark.parametrize("make", [list, rig.model])
def test_an_object_that_is_tracked_in_only_one_launch_is_named(tmp_path, caplog, make):
    carry_over(tmp_path, {"old": make()}, lambda old: None, {"new": make()})
    assert "new is tracked but not in the snapshot, and starts fresh." in caplog.messages
    assert "holds old, which this run does not track" in caplog.text
    caplog.clear()
    rig.launch(rig.trainer(tmp_path, length=1))
    assert "old" in caplog.text.replace(str(tmp_path), "") or "tracked/chainer" in caplog.text


def test_what_cannot_be_tracked_is_refused_at_once(tmp_path):
    manager = chainer_ext.Manager("t", rig.trainer(tmp_path))
    for value in (0.5, None, "text", iter([]), (n for n in []), print):
        with pytest.raises(TypeError, match="Keep it in a dict"):
            manager.track(best=value)
    manager.track(best=[])
    with pytest.raises(ValueError, match="tracked already"):
        manager.track(best=[])
    manager.resume()
    with pytest.raises(RuntimeError, match=r"track\(\) before resume"):
        manager.track(late=[])


@pytest.mark.mpi
def test_each_rank_gets_its_own_objects_back(tmp_path):
    source = """
import job, chainer_ext, numpy
from mpi4py import MPI
trainer, seen = job.build("result", style="chainermn", epochs=1), []
with chainer_ext.Manager("job", trainer) as manager:
    manager.track(seen=seen)
    if not manager.resume():
        seen += [numpy.full(2, MPI.COMM_WORLD.rank)] * (MPI.COMM_WORLD.rank + 1)
    trainer.run()
assert numpy.sum(seen) == MPI.COMM_WORLD.rank * 4 and seen
"""
    for _ in range(2):
        harness.start_script(tmp_path, source, ranks=2).wait(0)


def test_an_extension_without_a_serialize_of_its_own_is_tracked_by_its_attributes(tmp_path):
    class Best(chainer.training.Extension):
        loss = None

    loaded = Best()
    carry_over(tmp_path, {"best": Best()}, lambda best: setattr(best, "loss", 2), {"best": loaded})
    assert loaded.loss == 2


def linked(make, length):
    return functools.reduce(lambda inner, _: make(next=inner), range(length), make(next=None))


def test_a_linked_list_is_restored_from_a_file_of_proportionate_size(tmp_path):
    def change(head):
        while head.next:
            head = head.next
        head.next = 0

    sizes = []
    for length in (500, 2000):
        saved, loaded = ({"head": linked(types.SimpleNamespace, length)} for _ in range(2))
        carry_over(tmp_path / str(length), saved, change, loaded)
        assert functools.reduce(getattr, ["next"] * (length + 1), loaded["head"]) == 0
        sizes.append((tmp_path / str(length) / "trainer_snapshot.npz").stat().st_size)
    assert sizes[1] < 5 * sizes[0]


def test_what_is_nested_too_deep_to_load_is_refused_by_the_save(tmp_path):
    loaded = {"state": {}}
    carry_over(tmp_path, {"state": {}}, lambda state: state.update(linked(dict, 95)), loaded)
    assert loaded["state"] == linked(dict, 95)
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        carry_over(
            tmp_path / "deep", {"state": {}}, lambda state: state.update(linked(dict, 100)), loaded
        )


@pytest.mark.parametrize("pick", [lambda param: param, lambda param: param.array])
def test_what_refers_to_the_models_weights_still_does_after_a_resume(tmp_path, pick, caplog):
    def launch(until):
        numpy.random.seed(0)
        trainer, state = rig.trainer(tmp_path), {}
        layer = rig.optimizer(trainer).target.predictor[0]
        layer.W.array = None  # As for a layer of unknown size.
        trainer.extend(lambda _: state.setdefault("many", [pick(layer.W)] * 200), name="note")
        rig.launch(trainer, until, lambda manager: (manager.track(state=state), manager.resume()))
        return state["many"], pick(layer.W)

    launch(3)
    restored, own = launch(None)
    assert all(item is own for item in restored)
    assert "pickle" not in caplog.text


def test_a_view_and_the_memory_order_of_an_array_come_back(tmp_path):
    def change(state):
        state.update(view=state["flat"][2::2], columns=numpy.arange(6.0).reshape(2, 3).T)

    loaded = {"flat": numpy.zeros(6)}
    carry_over(tmp_path, {"state": {"flat": numpy.arange(6.0)}}, change, {"state": loaded})
    loaded["view"] += 10
    assert loaded["flat"].tolist() == [0, 1, 12, 3, 14, 5]
    assert loaded["columns"].flags.f_contiguous
    assert loaded["columns"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_set_of_text_is_stored_in_an_order_that_is_the_same_in_each_process(tmp_path):
    words = [f"word{n:02}" for n in range(30)]
    with chainer_ext.Run(tmp_path) as run:
        run.track(seen=(seen := set()), later=(later := []))
        seen.update(words)
        later.append(frozenset(words))
        run.step()
    text = (tmp_path / "trainer_snapshot.npz").read_bytes()
    assert re.findall(r"word\d\d", text.decode("latin-1")) == words * 2


def test_a_rollback_takes_away_the_attributes_that_an_object_has_gained(tmp_path):
    (tmp_path / "commands").write_text("rollback to iteration 2 at iteration 4\n")
    holder, seen = types.SimpleNamespace(), []
    with chainer_ext.Run(tmp_path, trigger=(2, "iteration")) as run:
        run.track(holder=holder)
        while run.iteration < 5:
            seen.append(hasattr(holder, "late"))
            if run.iteration == 2:
                holder.late = 1
            run.step()
    assert seen == [False, False, False, True, False, True, True]


@pytest.mark.parametrize("pick", [lambda buffer: buffer, lambda buffer: buffer[1:]])
def test_load_state_dict_gets_the_saved_values_of_a_tracked_array(tmp_path, pick):
    class Window:
        def __init__(self, buffer):
            self.buffer = buffer

        def state_dict(self):
            return {"last": pick(self.buffer)}

        def load_state_dict(self, state):
            self.total = state["last"].sum()

    saved, loaded = ({"buffer": b, "window": Window(b)} for b in (numpy.zeros(3), numpy.zeros(3)))
    carry_over(tmp_path, saved, lambda buffer, window: buffer.put(2, 7), loaded)
    assert loaded["window"].total == 7
