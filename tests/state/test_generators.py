"""A dataset's generators are found wherever it keeps them, and restored with their children."""

import collections
import functools
import random
import sys
import tracemalloc
import types

import numpy
import pytest

from chainer_ext._chainer.state.run_state import RunState
from chainer_ext._mpi.ranks import Ranks
from chainer_ext._state import generators, stateful, walk
from chainer_ext._state.holders import Role

Box = types.SimpleNamespace


class Data(RunState):
    """The state of a loop that has nothing but a dataset."""

    def __init__(self, dataset):
        super().__init__()
        self.roots = lambda: {Role.DATA: {"data": dataset}}
        self.note_script()

    def restore_from(self, other):
        """Return the warnings."""
        source = stateful.copy_of(other.parts())
        document, loading = stateful.read_document(source), stateful.Loading(source)
        stateful.restore(Ranks(), self.parts(), document, loading)
        stateful.restore_again(self.parts(), document, loading)
        return loading.warnings


def find(root):
    return dict(walk.find(root, "data", generators.is_generator, {}))


def module(source, **names):
    made = types.ModuleType("a_users_module")
    vars(made).update(names)
    exec(source, vars(made))
    return made


class Slotted:
    __slots__ = ("__rng", "unset")

    def __init__(self, rng):
        self.__rng = rng


def stream(rng):
    while True:
        yield rng.random()


HIDING_PLACES = {
    "deep": lambda g: functools.reduce(lambda inner, _: Box(x=inner), range(3000), g),
    "long list": lambda g: [(n, "label") for n in range(5000)] + [(0, g)],
    "large dict": lambda g: {**dict.fromkeys(range(5000)), object(): g},
    "deque": lambda g: collections.deque([g]),
    "object array": lambda g: numpy.array([None, g]),
    "slot": Slotted,
    "closure": lambda g: lambda: g.random(),
    "partial": lambda g: functools.partial(print, end=g),
    "bound method": lambda g: g.random,
    "generator": stream,
    "class attribute": lambda g: type("Child", (type("Parent", (), {"rng": g}),), {})(),
    "global of a method": lambda g: module("class D:\n def f(s): return G.random()", G=g).D(),
    "global of a property": lambda g: module("class D:\n @property\n def f(s): return G", G=g).D(),
    "global in a nested function": lambda g: module("f = lambda: lambda: G.random()", G=g).f,
    "other module": lambda g: module("f = lambda: m.draw()", m=module("draw = lambda: G", G=g)).f,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_generator_is_restored_wherever_a_dataset_keeps_it(place):
    saved, other = numpy.random.RandomState(1), numpy.random.RandomState(2)
    assert Data(HIDING_PLACES[place](other)).restore_from(Data(HIDING_PLACES[place](saved))) == []
    assert other.rand() == saved.rand()


@pytest.mark.skipif(not hasattr(numpy.random.Generator, "spawn"), reason="needs NumPy 1.25")
@pytest.mark.parametrize(
    "make", [numpy.random.default_rng, numpy.random.PCG64, numpy.random.SeedSequence]
)
def test_the_next_child_of_an_unseeded_generator_is_the_same_after_a_restore(make):
    saved, other = make(), make()
    saved.spawn(3)
    Data(Box(g=other)).restore_from(Data(Box(g=saved)))
    first, second = (numpy.random.default_rng(g.spawn(1)[0]).random() for g in (saved, other))
    assert first == second


@pytest.mark.parametrize(
    "make", [numpy.random.default_rng, numpy.random.RandomState, random.Random]
)
def test_a_generator_that_the_run_made_later_is_made_again(make):
    before, after = Box(inner=Box(rng=None)), Box(inner=Box(rng=None))
    state = Data(before)
    before.inner.rng = make()
    assert Data(after).restore_from(state) == []
    assert after.inner.rng.random() == before.inner.rng.random()


def test_the_generators_that_cannot_be_restored_are_named():
    before = Box(pool=[random.Random()], changed=random.Random())
    after = Box(pool=[], changed=numpy.random.RandomState())
    (warning,) = Data(after).restore_from(Data(before))
    assert "data.pool.0" in warning and "data.changed" in warning


def test_a_generator_is_restored_under_any_path_that_leads_to_it():
    saved, other = random.Random(1), random.Random(2)
    state = Data(Box(b={"x.y": saved}))
    assert Data(Box(a=other, b={"x.y": other})).restore_from(state) == []
    assert other.random() == saved.random()


def test_the_search_of_a_linked_graph_takes_memory_in_proportion():
    def peak(length):
        rng = numpy.random.RandomState()
        chain = functools.reduce(lambda inner, _: Slotted(inner), range(length), rng)
        tracemalloc.start()
        try:
            assert list(find(chain).values()) == [rng]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4000) < 6 * peak(1000)


def test_the_search_runs_none_of_the_datasets_code():
    class Touchy(list):
        __iter__ = __getattr__ = __len__ = __bool__ = lambda *_: sys.exit("called")

    assert list(find(Touchy([random.Random()]))) == ["data.0"]


def test_a_save_does_not_walk_the_examples(monkeypatch):
    state = Data(Box(examples=[Slotted(n) for n in range(2000)], rng=random.Random()))
    looked_into, attributes = [], walk.attributes
    monkeypatch.setattr(walk, "attributes", lambda obj: looked_into.append(obj) or attributes(obj))
    document = stateful.read_document(stateful.copy_of(state.parts()))
    assert list(document["data"]["generators"]) == ["data.rng"]
    assert len(looked_into) < 20
