"""Finds where two runs of a script part, and the likely cause."""

from __future__ import annotations

import re
from typing import Iterable, Mapping, NamedTuple

from chainer_ext._check.launches import Key, Launch

_GENERATOR = re.compile(r"(?:.*/)?(?:global/(numpy|python)|generators/(.+))")
# Metrics and values that follow the clock, and so differ in any two runs.
_CLOCK = re.compile(
    r"time|elapsed|duration|speed|throughput|(^|[/_])(secs?|seconds|eta|ms)($|[/_])"
)
# What reports keep, such as LogReport's log, holds times too. The observation shows the rest.
_REPORTS = ("extensions/", "extension_triggers/", "stop_trigger/")
# How a snapshot describes the run, which a resume changes and no result depends on.
_BOOKKEEPING = re.compile(
    r"(run|begun|inputs|extras)(/|$)|(.*/)?(scalar_types|hyperparams|gradients|shared)(/|$)"
)
_PREFETCHING = ("MultiprocessIterator", "MultithreadIterator")
_USE_SEEDED_ITERATOR = (
    "Replace {} with chainer_ext.SeededIterator. It shuffles ahead of the training, and what its "
    "workers draw can be neither repeated nor resumed."
)


class Difference(NamedTuple):
    """The first iteration at which two runs differ, what differs there, and the likely cure."""

    iteration: int
    names: list[str]
    cure: str


class Baseline:
    """Two unbroken runs, which show what is repeatable at all.

    Attributes:
        run: The first of them.
    """

    def __init__(self, first: Launch, second: Launch) -> None:
        self.run = first
        self._differing = {
            iteration: _differing(state, second.states[iteration])
            for iteration, state in first.states.items()
            if iteration in second.states
        }
        self._varying = set().union(*self._differing.values())
        self._lengths = max(first.states), max(second.states)

    def unrepeatable(self) -> Difference | None:
        """Return the first result that differs between the unbroken runs."""
        for iteration, keys in sorted(self._differing.items()):
            results = [key for key in keys if _is_result(key) and not _may_vary(key)]
            if results:
                return Difference(iteration, self._names(results), self._seeding_cure(iteration))
        if self._lengths[0] != self._lengths[1]:
            cure = "End the training at an iteration or an epoch, and not by the clock."
            return Difference(min(self._lengths), ["the length of the run"], cure)
        return None

    def lost_in(self, resumed: Launch) -> Difference | None:
        """Return the first result in which a resumed launch differs from the unbroken runs."""
        start = min(resumed.states)
        for iteration, state in sorted(resumed.states.items()):
            if iteration not in self.run.states:
                return Difference(
                    iteration - 1, ["the length of the run"], self._lost_cure(resumed)
                )
            keys = _differing(self.run.states[iteration], state) - self._varying
            results = [key for key in keys if _is_result(key)]
            # Before the first step, state that Chainer makes on demand may not be there yet.
            if results and iteration > start:
                return Difference(iteration, self._names(results), self._lost_cure(resumed))
        last = max(resumed.states)
        if resumed.outcome != "reached" and last < max(self.run.states):
            return Difference(last, ["the length of the run"], self._lost_cure(resumed))
        return None

    def left_out(self) -> str:
        """Return the metrics that are not compared, as they follow the clock."""
        names = {key.name for key in self._varying if key.name.startswith("observation/")}
        return _some(sorted(name.partition("/")[2] for name in names))

    def _seeding_cure(self, iteration: int) -> str:
        start = min(self.run.states)
        used = _differing(self.run.states[start], self.run.states[iteration])
        unseeded = [key for key in self._differing[start] if _GENERATOR.fullmatch(key.name)]
        if any("splits/" in key.name for key in self._differing[start]):
            return "Seed it: pass seed=0 to scatter_dataset or split_dataset_random."
        if iteration == start and any(key.name.endswith("global/numpy") for key in unseeded):
            return "Seed it: call numpy.random.seed(0) before the model and the iterators are made."
        iterator = self._prefetching() if iteration > start else None
        workers = [_USE_SEEDED_ITERATOR.format(iterator)] if iterator else []
        if drawn := sorted({_seeding_call(key) for key in unseeded if key in used}):
            return " ".join([f"Seed it: {'; '.join(drawn)}.", *workers])
        if any(key.name.endswith("/examples") for key in self._differing[start]):
            return (
                "The dataset's examples differ between launches. Pass a seed to a random split, "
                "and sort what comes from a set, os.listdir or glob."
            )
        if workers:
            return workers[0]
        return (
            "Seed whatever it draws from, such as numpy.random.default_rng() without an argument, "
            "or cupy.random. The clock, the order of a set and some GPU kernels also vary."
        )

    def _lost_cure(self, resumed: Launch) -> str:
        start = min(resumed.states)
        unbroken, state = self.run.states.get(start, {}), resumed.states[start]
        wrong = (_differing(unbroken, state) - self._varying) & unbroken.keys()
        if changed := [key for key in wrong if _is_result(key) and key in state]:
            return (
                f"Just after the resume, {_some(self._names(changed))} already differed. Seed and "
                "initialise before resume(), not after it, and check that each serialize method "
                "assigns what the serializer returns."
            )
        cures = []
        lost = [
            key
            for key in wrong
            if key.group == "variables" and unbroken[key] != "object"
            # A name that has no value yet is a temporary, unless it is in an object that is there.
            if key in state or key._replace(name=key.name.rpartition(".")[0]) in state
        ]
        if lost:
            cures.append(f"A resume does not restore {_some(self._names(lost))}.")
        if iterator := self._prefetching():
            cures.append(_USE_SEEDED_ITERATOR.format(iterator))
        cures.append(
            "Pass the state that the script keeps between iterations to track() before resume(), "
            "or save it in a serialize method."
        )
        return " ".join(cures)

    def _prefetching(self) -> str | None:
        state = self.run.states[min(self.run.states)]
        return next((kind for kind in state.values() if kind in _PREFETCHING), None)

    def _names(self, keys: Iterable[Key]) -> list[str]:
        # The model's arrays say most, and of two paths to one variable the shorter.
        ordered = sorted(keys, key=lambda k: ("model" not in k.name, k.name.count("."), *k))
        if self.run.ranks == 1:
            return [key.name for key in ordered]
        return [f"{key.name} (rank {key.rank})" for key in ordered]


def _differing(one: Mapping[Key, str], other: Mapping[Key, str]) -> set[Key]:
    return {key for key, _ in one.items() ^ other.items()}


def _is_result(key: Key) -> bool:
    if key.group == "document":
        return not _BOOKKEEPING.match(key.name)
    return key.group == "arrays"


def _may_vary(key: Key) -> bool:
    """Say whether a value can differ in two runs of a script that is repeatable."""
    # An unseeded generator does no harm until something draws from it, and then results differ.
    is_generator = key.group == "document" and _GENERATOR.fullmatch(key.name)
    return bool(is_generator or key.name.startswith(_REPORTS) or _CLOCK.search(key.name.lower()))


def _seeding_call(key: Key) -> str:
    match = _GENERATOR.fullmatch(key.name)
    assert match is not None
    calls = {"numpy": "call numpy.random.seed(0)", "python": "call random.seed(0)"}
    return calls.get(match[1]) or f"give {match[2]} a seed"


def _some(names: list[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
