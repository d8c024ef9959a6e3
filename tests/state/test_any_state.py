"""Updaters, extensions and links with random plain state resume and roll back bit for bit."""

import collections
import dataclasses
import random
import types
import zlib

import chainer
import numpy
import pytest

import chainer_ext
import rig

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    left: object
    right: object


def new_value(chance, depth=2):
    number = chance.randrange(100)
    leaves = [None, True, number, number / 7, str(number), b"b", numpy.float32(number), {number}]
    leaves += [numpy.full(2, number), numpy.random.RandomState(number), list(range(number * 12))]
    if depth == 0 or chance.random() < 0.4:
        return chance.choice(leaves)
    left, right = new_value(chance, depth - 1), new_value(chance, depth - 1)
    return chance.choice(
        [
            *([left, right], (left, right), {"a": left, 1: right}, [left, left]),
            *(Pair(left, right), Record(left, right), collections.deque([left, right], 3)),
            types.SimpleNamespace(a=left, b=right),
            collections.defaultdict(list, a=left),
        ]
    )


def parts_of(value):
    if isinstance(value, (Record, types.SimpleNamespace)):
        return [vars(value)[name] for name in sorted(vars(value))]
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple, collections.deque)) else []


def change(value, chance):
    """Change a value or something in it. Returns the value, or what replaces it."""
    if (parts := parts_of(value)) and chance.random() < 0.5:
        change(chance.choice(parts), chance)
    elif chance.random() < 0.2:
        return new_value(chance)
    elif isinstance(value, numpy.ndarray):
        value += 1
    elif isinstance(value, numpy.random.RandomState):
        value.rand()
    elif isinstance(value, set):
        value.add(chance.randrange(100))
    elif isinstance(value, (list, collections.deque)):
        value.pop() if value and chance.random() < 0.3 else value.append(new_value(chance, 1))
    elif isinstance(value, (dict, Record, types.SimpleNamespace)):
        held, key = value if isinstance(value, dict) else vars(value), chance.choice("abc")
        held.pop(key) if key in held else held.update({key: new_value(chance, 1)})
    else:
        return new_value(chance)
    return value


def text_of(value, seen):
    """Describe a value, with its types and with which of its mutable parts are one object."""
    if isinstance(value, (type(None), int, float, str, bytes, numpy.generic)):
        return repr((type(value).__name__, value))
    if not isinstance(value, tuple) and id(value) in seen:
        return f"again {seen[id(value)]}"
    if not isinstance(value, tuple):
        seen[id(value)] = len(seen)
    if isinstance(value, numpy.random.RandomState):
        return repr((value.get_state()[1][:2], value.get_state()[2]))
    if isinstance(value, (numpy.ndarray, set)):
        return repr(sorted(value))
    keys = list(value) if isinstance(value, dict) else sorted(getattr(value, "__dict__", ()))
    parts = [part if type(part) is int else text_of(part, seen) for part in parts_of(value)]
    return repr((type(value).__name__, keys, parts))


def furnish(owner, seed):
    chance = random.Random(seed)
    owner.seed = seed
    vars(owner).update((f"own{n}", new_value(chance)) for n in range(3))


def advance(owner, step):
    """Change one attribute, and return a number that depends on all of them."""
    chance = random.Random(owner.seed * 1000 + step)
    name = f"own{chance.randrange(4)}"
    if hasattr(owner, name) and chance.random() < 0.1:
        delattr(owner, name)
    else:
        setattr(owner, name, change(getattr(owner, name, None), chance))
    text = text_of([getattr(owner, f"own{n}", "absent") for n in range(4)], {})
    return numpy.float32(zlib.crc32(text.encode()) / 2**36)


class Updater(chainer.training.StandardUpdater):
    def update_core(self):
        self.get_optimizer("main").target.predictor[0].b.array += advance(self, self.iteration)
        super().update_core()


class Extension(chainer.training.Extension):
    def __call__(self, trainer):
        rig.model_of(trainer).predictor[1].b.array[0] += advance(self, trainer.updater.iteration)


class Link(chainer.Link):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return x + advance(self, self.steps)


def train(out, seed, until=None):
    trainer = rig.trainer(out, Updater, length=12)
    extension, link, tracked = Extension(), Link(), Extension()
    model = rig.model_of(trainer)
    with model.init_scope():
        model.last = link
    model.lossfun = lambda y, t: chainer.functions.softmax_cross_entropy(y * link(y), t)
    for number, owner in enumerate([trainer.updater, extension, link, tracked]):
        furnish(owner, seed * 4 + number)
    for it in (extension, tracked, chainer_ext.CommandsExtension()):
        trainer.extend(it)

    def prepare(manager):
        manager.track(tracked=tracked)
        manager.resume()

    return rig.weights(rig.launch(trainer, until, prepare, trigger=None))


@pytest.mark.parametrize("seed", range(4, 12))
def test_a_resume_and_a_rollback_end_as_the_unbroken_run(tmp_path, caplog, seed):
    expected, stop = train(tmp_path / "unbroken", seed), 1 + seed % 7
    train(tmp_path / "resumed", seed, stop)
    train(tmp_path / "resumed", seed, stop + 3)
    assert train(tmp_path / "resumed", seed) == expected
    back = f"snapshot at iteration {stop}", f"rollback to iteration {stop} at iteration 11"
    rig.send(tmp_path / "back", *back)
    assert train(tmp_path / "back", seed) == expected
    assert "Went back" in caplog.text
    assert rig.warnings(caplog) == []
