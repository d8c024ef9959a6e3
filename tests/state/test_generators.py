"""A dataset's generators are found wherever it keeps them, and restored with their children."""

import collections
import functools
import random
import sys
import tracemalloc
import types

import numpy
import pytest

from chainer_ext._state.generators import Generators

Box = types.SimpleNamespace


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
    generators = Generators({}, {"data": HIDING_PLACES[place](saved)})
    generators.capture()
    state = generators.capture()
    assert Generators({}, {"data": HIDING_PLACES[place](other)}).restore(state) == []
    assert other.rand() == saved.rand()


@pytest.mark.skipif(not hasattr(numpy.random.Generator, "spawn"), reason="needs NumPy 1.25")
@pytest.mark.parametrize(
    "make", [numpy.random.default_rng, numpy.random.PCG64, numpy.random.SeedSequence]
)
def test_the_next_child_of_an_unseeded_generator_is_the_same_after_a_restore(make):
    saved, other = make(), make()
    saved.spawn(3)
    Generators({}, {"data": Box(g=other)}).restore(Generators({}, {"data": Box(g=saved)}).capture())
    first, second = (numpy.random.default_rng(g.spawn(1)[0]).random() for g in (saved, other))
    assert first == second


@pytest.mark.parametrize(
    "make", [numpy.random.default_rng, numpy.random.RandomState, random.Random]
)
def test_a_generator_that_the_run_made_later_is_made_again(make):
    before, after = Box(inner=Box(rng=None)), Box(inner=Box(rng=None))
    generators = Generators({}, {"data": before})
    generators.capture()
    before.inner.rng = make()
    assert Generators({}, {"data": after}).restore(generators.capture()) == []
    assert after.inner.rng.random() == before.inner.rng.random()


def test_the_generators_that_cannot_be_restored_are_named():
    before = Box(pool=[random.Random()], changed=random.Random())
    after = Box(pool=[], changed=numpy.random.RandomState())
    state = Generators({}, {"data": before}).capture()
    assert Generators({}, {"data": after}).restore(state) == ["data.pool.0", "data.changed"]


def test_a_generator_is_restored_under_any_path_that_leads_to_it():
    saved, other = random.Random(1), random.Random(2)
    state = Generators({}, {"data": Box(b={"x.y": saved})}).capture()
    assert Generators({}, {"data": Box(a=other, b={"x.y": other})}).restore(state) == []
    assert other.random() == saved.random()


def test_a_long_list_of_examples_is_walked_once(monkeypatch):
    data = Box(examples=[Box(label=n) for n in range(2000)], rng=random.Random())
    finder, looked_into, children = search.Search((random.Random,)), [], search.children
    assert list(finder.find({"data": data})) == ["data.rng"]
    monkeypatch.setattr(search, "children", lambda obj: looked_into.append(obj) or children(obj))
    for _ in range(2):
        assert list(finder.find({"data": data})) == ["data.rng"]
    assert len(looked_into) == 4


def test_examples_that_share_a_generator_are_walked_again_only_if_it_is_replaced(monkeypatch):
    rng, finder, children = random.Random(), search.Search((random.Random,)), search.children
    examples, looked_into = [Box(rng=rng) for _ in range(2000)], []
    assert finder.find({"data": examples}) == {"data.0.rng": rng}
    monkeypatch.setattr(search, "children", lambda obj: looked_into.append(obj) or children(obj))
    for _ in range(2):
        assert finder.find({"data": examples}) == {"data.0.rng": rng}
    assert len(looked_into) < 20
    examples[0].rng = random.Random()
    assert finder.find({"data": examples}) == {"data.0.rng": examples[0].rng, "data.1.rng": rng}


def test_the_search_of_a_linked_graph_takes_memory_in_proportion():
    def peak(length):
        rng = numpy.random.RandomState()
        chain = functools.reduce(lambda inner, _: Slotted(inner), range(length), rng)
        tracemalloc.start()
        try:
            assert list(search.Search((type(rng),)).find({"data": chain}).values()) == [rng]
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(4000) < 6 * peak(1000)


def test_the_search_runs_none_of_the_datasets_code():
    class Touchy(list):
        __iter__ = __getattr__ = __len__ = __bool__ = lambda *_: sys.exit("called")

    assert list(search.Search((random.Random,)).find({"d": Touchy([random.Random()])})) == ["d.0"]
