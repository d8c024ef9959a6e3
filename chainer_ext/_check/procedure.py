"""The order of the launches, and the verdict on them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple, Sequence

from tqdm import tqdm

from chainer_ext._check.comparison import Baseline, Difference
from chainer_ext._check.launches import Launch, launch

EXACT, NOT_EXACT, COULD_NOT_RUN = 0, 1, 2

_EVALUATION = re.compile(r"observation/((?:val|test|eval|dev)[^/]*/.*|(?:val|test|eval)[^/]*)")
_MOST_NAMES = 6


class Verdict(NamedTuple):
    """The exit status, and the text for the user."""

    status: int
    text: str


class Procedure:
    """Checks one command.

    Args:
        iterations: How many iterations each run trains.
        folder: An empty folder for all that the launches write.
    """

    def __init__(self, words: Sequence[str], iterations: int, folder: Path) -> None:
        self._words = words
        self._iterations = iterations
        self._folder = folder
        self._launches = 0

    def run(self) -> Verdict:
        """Run it twice unbroken, and then once more with interruptions."""
        unbroken = []
        for number in (1, 2):
            run = self._launch(
                f"unbroken{number}", f"Unbroken run {number} of 2", f"+{self._iterations}"
            )
            if refusal := _refusal(run):
                return refusal
            unbroken.append(run)
        baseline = Baseline(*unbroken)
        unit = baseline.run.unit
        if difference := baseline.unrepeatable():
            return _not_exact("Not repeatable, even unbroken: two runs differ", difference, unit)

        end = min(baseline.run.states) + self._iterations
        stops, previous = _stops(baseline.run), None
        for stop in [*stops, None]:
            title = "Interrupted run" if previous is None else f"Resumed after {unit} {previous}"
            run = self._launch("interrupted", title, str(stop or end))
            if run.outcome is None:
                status = COULD_NOT_RUN if previous is None else NOT_EXACT
                return Verdict(status, f"{title}: the script failed. {_ending(run)}")
            if previous is not None and run.restored == baseline.run.restored:
                # A Snapshotter alone may not have saved yet at an early interruption.
                if run.saves or stop is None:
                    return _not_resumed(run, previous)
            elif difference := baseline.lost_in(run):
                heading = f"Not exact: resumed at {unit} {min(run.states)}, the run differs"
                return _not_exact(heading, difference, unit)
            previous = stop
        return Verdict(EXACT, _coverage(baseline, stops))

    def _launch(self, output: str, title: str, last: str) -> Launch:
        self._launches += 1
        traces = self._folder / f"launch{self._launches}"
        # Where stderr is no terminal, the bar is off and only the line below is shown.
        with tqdm(desc=title, leave=False, disable=None, unit=" iterations") as bar:

            def show(count: int) -> None:
                bar.n = count
                bar.refresh()

            run = launch(self._words, self._folder / output, traces, last, show)
        reached = (
            f"{run.unit}s {min(run.states)} to {max(run.states)}" if run.states else "no training"
        )
        print(f"{title}: {reached}", flush=True)
        return run


def _refusal(run: Launch) -> Verdict | None:
    if run.outcome == "unmanaged" or (run.status == 0 and not run.ranks):
        return Verdict(
            COULD_NOT_RUN,
            "Could not check: the script has no Manager. Call trainer.run() inside `with "
            "chainer_ext.Manager(tag, trainer) as manager:`, after manager.resume(). A loop of "
            "your own needs chainer_ext.Run.",
        )
    if run.outcome is None:
        return Verdict(COULD_NOT_RUN, f"Could not check: the script failed. {_ending(run)}")
    if not run.resume_asked:
        return Verdict(
            NOT_EXACT,
            "Not resumed: the script does not call resume(), so each launch starts afresh.\n"
            "Call it in every launch, before the training. With no snapshot it does nothing.",
        )
    if len(run.states) < 3:
        return Verdict(
            COULD_NOT_RUN,
            f"Could not check: the script trained fewer than two {run.unit}s, from {run.unit} "
            f"{min(run.states, default=0)}. Lengthen the training, or raise --iterations.",
        )
    return None


def _not_resumed(run: Launch, stop: int) -> Verdict:
    if not run.saves:
        return Verdict(
            COULD_NOT_RUN,
            f"Could not check: no snapshot was taken up to {run.unit} {stop}. Use a Manager with "
            "snapshots turned on, or raise --iterations.",
        )
    return Verdict(
        NOT_EXACT,
        f"Not resumed: after {run.unit} {stop}, the next launch found no snapshot and started "
        "afresh.\nUse the same output folder in each launch, with no time or process number in "
        "its name.",
    )


def _ending(run: Launch) -> str:
    return f"Its exit status was {run.status}, and its output ended:\n{run.output}"


def _not_exact(heading: str, difference: Difference, unit: str) -> Verdict:
    lines = [f"{heading} from {unit} {difference.iteration} on, first in:"]
    lines += [f"  {name}" for name in difference.names[:_MOST_NAMES]]
    if len(difference.names) > _MOST_NAMES:
        lines.append(f"  and {len(difference.names) - _MOST_NAMES} more")
    return Verdict(NOT_EXACT, "\n".join([*lines, difference.cure]))


def _epoch_ends(run: Launch) -> list[int]:
    return [n for n, epoch in sorted(run.epochs.items()) if epoch != run.epochs.get(n - 1, epoch)]


def _stops(run: Launch) -> list[int]:
    """Choose where to interrupt: early, at an epoch's end, and late, at an odd and an even step."""
    first, last = min(run.states), max(run.states)
    early, late = first + min(3, last - first - 1), first + (last - first) * 3 // 8 * 2
    middle = next((end for end in _epoch_ends(run) if early < end < last), (first + last) // 2)
    return sorted(stop for stop in {early, middle, late} if first < stop < last)


def _coverage(baseline: Baseline, stops: list[int]) -> str:
    run = baseline.run
    unit, last = run.unit, max(run.states)
    ranks = f" on {run.ranks} ranks" if run.ranks > 1 else ""
    lines = [
        f"Exact: all saved state{ranks} matched the unbroken run at each {unit} up to {last}, "
        f"with interruptions at {', '.join(map(str, stops))}."
    ]
    # Only what came after the first resume has been put to the test.
    end = next((n for n in _epoch_ends(run) if n > stops[0]), None)
    evaluation = next(
        (
            f"at {unit} {n} ({match[1]})"
            for n, state in sorted(run.states.items())
            if n > stops[0]
            for key in state
            if key.group == "document" and (match := _EVALUATION.fullmatch(key.name))
        ),
        next((f"at {unit} {n}" for n in sorted(run.evaluations) if n >= stops[0]), None),
    )
    missed = "not covered" + (
        "; raise --iterations to reach one" if run.outcome == "reached" else ""
    )
    lines.append(f"An epoch's end: {f'covered, at {unit} {end}' if end else missed}.")
    lines.append(f"An evaluation: {f'covered, {evaluation}' if evaluation else missed}.")
    if names := baseline.left_out():
        lines.append(f"Not compared, as they follow the clock: {names}.")
    return "\n".join(lines)
