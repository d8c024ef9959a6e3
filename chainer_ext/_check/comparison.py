"""Finds where two runs of a script part, and the likely cause."""

from __future__ import annotations

import re
from typing import Iterable, Mapping, NamedTuple

from chainer_ext._check.launches import Key, Launch, States

_GENERATOR = re.compile(r"(?:.*/)?(?:global/(numpy|python)|generators/(.+))")
# Metrics and values that follow the clock, and so differ in any two runs.
_CLOCK = re.compile(
    r"(?<![a-z])((run|wall|cpu)?time(r|s|stamp)?|secs?|seconds|eta|ms)(?![a-z])"
    r"|Time(?![a-z])|elapsed|duration|speed|throughput"
)
# How a snapshot describes the run, which a resume changes and no result depends on.
_BOOKKEEPING = re.compile(
    r"(run|begun|inputs|extras)(/|$)|(.*/)?(scalar_types|hyperparams|gradients|shared)(/|$)"
)
# Chainer's own clock, its reports' copies of the metrics and the times, and our folders' names.
_REPORTS = re.compile(
    r"_snapshot_elapsed_time|extensions/(Persist/state$|.*/(_log$|_summary/|commands$))"
)
_LENGTH = "the length of the run"


class Difference(NamedTuple):
    """The first iteration at which two runs differ, what differs there, and the likely cure."""

    iteration: int
    names: list[str]
    cure: str


class Baseline:
    """Two unbroken runs, which show what is repeatable at all.

    Their weights and metrics must be the same. Any other value that differs between them, such as
    a timer, is left out. All the rest must be the same after a resume too.

    Args:
        is_attached: Whether the script runs under ``--attach``, and so has no ``track`` call.

    Attributes:
        run: The first of them.
    """

    def __init__(self, first: Launch, second: Launch, is_attached: bool) -> None:
        self.run, self._second, self._is_attached = first, second, is_attached
        self._start = min(first.states)
        self._differing = {
            iteration: _differing(state, second.states[iteration])
            for iteration, state in first.states.items()
            if iteration in second.states
        }
        self._varying = set().union(*self._differing.values())
        self._has_weights = any(key.group == "weights" for key in first.states[max(first.states)])

    def unrepeatable(self) -> Difference | None:
        """Return the first result that differs between the unbroken runs."""
        for iteration, keys in sorted(self._differing.items()):
            if results := list(filter(self._is_result, keys)):
                return Difference(iteration, self._names(results), self._seeding_cure(iteration))
        lengths = max(self.run.states), max(self._second.states)
        if lengths[0] != lengths[1]:
            cure = "End the training at an iteration or an epoch, and not by the clock."
            return Difference(min(lengths), [_LENGTH], cure)
        return None

    def lost_in(self, states: States, has_ended: bool) -> Difference | None:
        """Return where the states after a resume or a rollback first differ from the unbroken ones.

        Args:
            has_ended: Whether the training ended by itself after the last of them.
        """
        start, last = min(states), max(states)
        for iteration, state in sorted(states.items()):
            if iteration not in self.run.states:
                return Difference(iteration - 1, [_LENGTH], self._lost_cure(states))
            if iteration == start:  # State that Chainer makes on demand may not be there yet.
                continue
            unbroken = self.run.states[iteration]
            keys = _differing(unbroken, state) - self._varying
            both = keys & unbroken.keys() & state.keys()
            if loops := [key for key in both if key.group == "loops"]:
                cure = (
                    "This loop does not go on from where the run is, so it will end at another "
                    "iteration. Count by the run, as in `while run.iteration < 100:`."
                )
                return Difference(iteration, self._names(loops), cure)
            # A hooked loop shows a metric until it is reported again, and forgets it in a resume.
            stale = {
                key for key in keys - both if key.group == "metrics" and self.run.kind == "loop"
            }
            if lost := list(filter(_must_come_back, keys - stale)):
                return Difference(iteration, self._names(lost), self._lost_cure(states))
        if has_ended and last < max(self.run.states):
            return Difference(last, [_LENGTH], self._lost_cure(states))
        return None

    def left_out(self) -> list[str]:
        """Return the values that are not compared, as they vary or are named like a timer."""
        first, last = self.run.states[self._start], self.run.states[max(self.run.states)]
        timers = {key for key in last if key.group in ("metrics", "values") and _is_clock(key)}
        return sorted(
            {
                key.name
                for key in self._varying | timers
                if _is_saved(key) and not _REPORTS.match(key.name)
                # An unseeded generator that nothing draws from is not worth a word.
                if not (_is_generator(key) and first.get(key) == last.get(key))
            }
        )

    def _is_result(self, key: Key) -> bool:
        """Say whether a script is unrepeatable if this value varies."""
        # Where nothing is known to be a weight, any saved value may be what the script is after.
        stands_in = not self._has_weights and key.group in ("arrays", "values")
        return (key.group in ("weights", "metrics") or stands_in) and not _is_clock(key)

    def _seeding_cure(self, iteration: int) -> str:
        start = self._start
        if cure := self._reseeding_cure(iteration):
            return cure
        used = _differing(self.run.states[start], self.run.states[iteration])
        unseeded = list(filter(_is_generator, self._differing[start]))
        if any("splits/" in key.name for key in self._differing[start]):
            return "Seed it: pass seed=0 to scatter_dataset or split_dataset_random."
        if iteration == start and any(key.name.endswith("global/numpy") for key in unseeded):
            return "Seed it: call numpy.random.seed(0) before the model and the iterators are made."
        if drawn := sorted({_seeding_call(key) for key in unseeded if key in used}):
            return f"Seed it: {'; '.join(drawn)}."
        if any("/examples" in key.name for key in self._differing[start]):
            return (
                "The dataset's examples differ between launches. Pass a seed to a random split, "
                "and sort what comes from a set, os.listdir or glob."
            )
        return (
            "Seed whatever it draws from, such as numpy.random.default_rng() without an argument, "
            "or cupy.random. The clock, the order of a set and some GPU kernels also vary."
        )

    def _reseeding_cure(self, until: int) -> str | None:
        """Name an extension that found a generator the same in both runs, and left it different."""
        for iteration, keys in sorted(self._differing.items()):
            for key in sorted(key for key in keys if key.group == "draws" and iteration <= until):
                one, other = (
                    run.states[iteration].get(key, "").partition(" ")[0]
                    for run in (self.run, self._second)
                )
                if one == other:
                    module, _, name = key.name.partition(" ")
                    return (
                        f"The extension {name} reseeds the global generator, as {module}.seed() "
                        "with no argument does. Give the extension a generator of its own, or have "
                        "it put the global one's state back."
                    )
        return None

    def _lost_cure(self, states: States) -> str:
        start = min(states)
        unbroken, state = self.run.states.get(start, {}), states[start]
        wrong = (_differing(unbroken, state) - self._varying) & unbroken.keys() & state.keys()
        if changed := [key for key in wrong if _must_come_back(key)]:
            return (
                f"Before the first step, {some(self._names(changed))} already differed. Seed and "
                "initialise before the resume, not after it, and check that each serialize method "
                "assigns what the serializer returns."
            )
        # A variable that had no value before the training is a temporary.
        lost = [
            key for key in wrong & self.run.states[self._start].keys() if key.group == "variables"
        ]
        names = self._names(lost) + sorted(self.run.unstored)
        where = (
            "Keep what the script carries between iterations in an attribute of its updater, an "
            "extension or a link, which needs an edit of the script."
            if self._is_attached
            else "Keep what the script carries between iterations in a dict, and pass that to "
            "track() before resume()."
        )
        return f"No snapshot holds {some(names)}. {where}" if names else where

    def _names(self, keys: Iterable[Key]) -> list[str]:
        # The weights say most, and of two paths to one variable the shorter.
        ordered = sorted(keys, key=lambda k: (k.group != "weights", k.name.count("."), *k))
        if self.run.ranks == 1:
            return [key.name for key in ordered]
        return [f"{key.name} (rank {key.rank})" for key in ordered]


def some(names: list[str], most: int = 3) -> str:
    """Return the first few names, and the number of the others."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def _differing(one: Mapping[Key, str], other: Mapping[Key, str]) -> set[Key]:
    return {key for key, _ in one.items() ^ other.items()}


def _is_saved(key: Key) -> bool:
    if key.group == "document":
        return not _BOOKKEEPING.match(key.name)
    return key.group in ("weights", "metrics", "arrays", "values")


def _must_come_back(key: Key) -> bool:
    # A coarse timer may happen to be the same in both unbroken runs.
    return _is_saved(key) and not (key.group in ("metrics", "values") and _is_clock(key))


def _is_clock(key: Key) -> bool:
    return key.group != "weights" and bool(_CLOCK.search(key.name))


def _is_generator(key: Key) -> bool:
    return key.group == "document" and bool(_GENERATOR.fullmatch(key.name))


def _seeding_call(key: Key) -> str:
    match = _GENERATOR.fullmatch(key.name)
    assert match is not None
    calls = {"numpy": "call numpy.random.seed(0)", "python": "call random.seed(0)"}
    return calls.get(match[1]) or f"give {match[2]} a seed"
