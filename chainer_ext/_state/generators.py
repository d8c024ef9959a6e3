"""Random generators, whose state an exact resume needs and no framework saves."""

from __future__ import annotations

import contextlib
import hashlib
import json
import pickle
import random
import sys
import types
from typing import Any, Callable, Iterable, Iterator, Mapping

import numpy

from chainer_ext._state import pytorch, walk

KINDS = (
    numpy.random.RandomState,
    numpy.random.Generator,
    numpy.random.BitGenerator,
    numpy.random.SeedSequence,
    random.Random,
)
# What `numpy.random.rand` and `random.random` draw from.
GLOBAL = {"numpy": numpy.random.mtrand._rand, "python": vars(random)["_inst"]}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def capture(found: Mapping[str, Any]) -> dict[str, Any]:
    """Return the states of some generators, by path, and those of the global ones."""
    return {
        "generators": {path: (type(it).__name__, get_state(it)) for path, it in found.items()},
        "global": {name: get_state(generator) for name, generator in _globals().items()},
    }


def restore(
    state: Mapping[str, Any], found: Mapping[str, Any], roots: Mapping[str, Any]
) -> list[str]:
    """Restore what `capture` returned. Returns the paths of those that could not be.

    A path that is not among those ``found`` is followed from ``roots``.
    """
    lost = []
    for path, (kind, saved) in state["generators"].items():
        generator = found.get(path) or _at_path(roots, path, kind, saved)
        if type(generator).__name__ != kind or not set_state(generator, saved):
            lost.append(path)
    for name, generator in _globals().items():
        if name in state["global"]:
            set_state(generator, state["global"][name])
    return lost


def reseed(generators: Iterable[Any], salt: bytes) -> None:
    """Give each generator a new state, derived from its present one and from ``salt``."""
    for generator in [*generators, *_globals().values()]:
        state = json.dumps(get_state(generator), default=lambda array: array.tolist())
        seed(generator, hashlib.blake2b(salt + state.encode(), digest_size=16).digest())


@contextlib.contextmanager
def kept(own: Iterable[Any]) -> Iterator[Callable[[], bytes]]:
    """Put these generators and the global ones back afterwards. Gives what reads all of them."""
    every = [*_globals().values(), *own]
    before = list(map(get_state, every))
    try:
        yield lambda: pickle.dumps(list(map(get_state, every)))
    finally:
        for generator, state in zip(every, before):
            set_state(generator, state)


class CudaSeeds:
    """Makes CuPy's numbers a function of the step, as its generator cannot be read.

    Attributes:
        base: What the seeds are derived from. It is drawn from CuPy's generator when the first
            device is used, so it follows the user's own seed.
        devices: The ids of the devices to seed. A snapshot holds both attributes.
    """

    def __init__(self) -> None:
        self.base: int | None = None
        self.devices: list[int] = []

    def use(self, devices: list[int]) -> None:
        """Seed these devices from now on."""
        self.devices = devices
        if devices and self.base is None:
            cupy = sys.modules["cupy"]
            with cupy.cuda.Device(devices[0]):
                self.base = int(cupy.random.randint(0, 2**31 - 1, size=1).get()[0])

    def reseed(self, step: int) -> int:
        """Seed the generator of each device for this step, and return a seed to spare."""
        cupy, devices = sys.modules["cupy"], self.devices
        assert self.base is not None
        spare, *seeds = numpy.random.SeedSequence([self.base, step]).generate_state(
            len(devices) + 1
        )
        for device, seed in zip(devices, seeds):
            with cupy.cuda.Device(device):
                cupy.random.get_random_state().seed(int(seed))
        return int(spare)


def not_restored(paths: list[str]) -> str:
    """Return the warning for what `restore` returned."""
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return (
        f"The random generator at {', '.join(paths[:3])}{more} is not restored, as this run has "
        "none of its kind there. Make it before the training starts, or pass its holder to track()."
    )


def held_by(obj: object) -> list[Any]:
    """Return the generators that an object can reach, apart from the global ones."""
    found = {id(it): it for _, it in walk.find([obj], "", is_generator, {})}
    return list(filter(has_own_state, found.values()))


def may_draw(obj: object) -> bool:
    """Say whether an object can reach a generator, or code that names a module ``random``."""

    def is_random(it: Any) -> bool:
        is_function = type(it) is types.FunctionType and not walk.is_known(it.__module__)
        return is_generator(it) or (is_function and "random" in walk.names_in(it.__code__))

    return any(walk.find([obj], "", is_random, {}))


def is_generator(obj: object) -> bool:
    return issubclass(type(obj), KINDS) or pytorch.is_a(obj, "Generator")


def get_state(generator: Any) -> Any:
    """Return the state of one of ``KINDS``, as plain values and arrays."""
    if pytorch.is_a(generator, "Generator"):
        words = pytorch.to_array(generator.get_state())
        return {"bit_generator": "torch", "device": str(generator.device), "words": words}
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return version, numpy.array(words, numpy.uint32), gauss
    if isinstance(generator, numpy.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, numpy.random.SeedSequence):
        return generator.state
    bits = getattr(generator, "bit_generator", generator)
    if isinstance(bits._seed_seq, numpy.random.SeedSequence):
        # NumPy's state leaves out what `spawn` makes the next child from.
        return {**bits.state, "seed_sequence": bits._seed_seq.state}
    return bits.state


def set_state(generator: Any, state: Any) -> bool:
    """Set what ``get_state`` gave. Returns ``False`` if it is another algorithm's."""
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif isinstance(generator, numpy.random.SeedSequence):
        numpy.random.SeedSequence.__init__(generator, **state)  # Its attributes are read-only.
    elif state["bit_generator"] != get_state(generator)["bit_generator"]:
        return False
    elif state["bit_generator"] == "torch":
        generator.set_state(pytorch.from_array(state["words"]))
    elif isinstance(generator, numpy.random.RandomState):
        generator.set_state(state)
    else:
        bits = getattr(generator, "bit_generator", generator)
        bits.state = state
        if "seed_sequence" in state and isinstance(bits._seed_seq, numpy.random.SeedSequence):
            set_state(bits._seed_seq, state["seed_sequence"])
    return True


def make(kind: str, state: Any) -> Any:
    """Return a new generator that takes ``state``, or ``None`` if ``kind`` is no standard one."""
    if kind == "Random":
        return random.Random()
    if kind == "Generator" and state["bit_generator"] == "torch":
        return sys.modules["torch"].Generator(state["device"])
    if kind in ("RandomState", "Generator") and state["bit_generator"] in _BIT_GENERATORS:
        return getattr(numpy.random, kind)(getattr(numpy.random, state["bit_generator"])())
    return getattr(numpy.random, kind)() if kind in (*_BIT_GENERATORS, "SeedSequence") else None


def seed(generator: Any, key: bytes) -> None:
    """Make all that one of ``KINDS`` draws or spawns next a function of ``key``."""
    if isinstance(generator, random.Random):
        generator.seed(int.from_bytes(key, "little"))
    elif pytorch.is_a(generator, "Generator"):
        generator.manual_seed(int.from_bytes(key[:7], "little"))
    elif isinstance(generator, numpy.random.RandomState) and "MT19937" in str(generator):
        generator.seed(numpy.frombuffer(key, "<u4"))
    else:
        sequence = numpy.random.SeedSequence(int.from_bytes(key, "little"))
        if isinstance(generator, numpy.random.SeedSequence):
            set_state(generator, sequence.state)
        else:
            bits = getattr(numpy.random, get_state(generator)["bit_generator"])(sequence)
            set_state(generator, get_state(bits))


def has_own_state(generator: Any) -> bool:
    is_global = any(generator is other for other in _globals().values())
    return not is_global and not isinstance(generator, random.SystemRandom)


def _globals() -> dict[str, Any]:
    return {**GLOBAL, **pytorch.global_generators()}


def _at_path(roots: Mapping[str, Any], path: str, kind: str, state: Any) -> Any:
    """Return what is at ``path``. Where that is an unset attribute, make the generator there."""
    holder, key = walk.follow(roots, path)
    present = walk.children(holder).get(key)
    if present is not None or holder is None or holder is roots:
        return present
    made = make(kind, state)
    if made is None or isinstance(holder, (types.ModuleType, dict, list, tuple)):
        return None
    if isinstance(holder, types.FunctionType):
        if key not in holder.__globals__ or key in holder.__code__.co_freevars:
            return None
        holder.__globals__[key] = made
    elif hasattr(holder, "__dict__"):
        setattr(holder, key, made)
    else:
        return None
    return made
