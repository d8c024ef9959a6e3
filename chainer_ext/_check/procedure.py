"""The order of the launches, and the verdict on them."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, NamedTuple, Sequence

from tqdm import tqdm

from chainer_ext._check.comparison import Baseline, Difference, some
from chainer_ext._check.launches import Launch, launch
from chainer_ext._check.plan import REACHED, UNMANAGED, Plan

EXACT, NOT_EXACT, COULD_NOT_RUN = 0, 1, 2

_MOST_NAMES = 6


class Verdict(NamedTuple):
    """The exit status, and the text for the user."""

    status: int
    text: str


class Procedure:
    """Checks one command.

    Args:
        variables: What to add to its environment.
        plan: What all launches have in common. Its folder is empty.
        is_attached: Whether the variables include those of ``--attach``.
    """

    def __init__(
        self, words: Sequence[str], variables: Mapping[str, str], plan: Plan, is_attached: bool
    ) -> None:
        self._words, self._variables, self._plan = words, variables, plan
        self._is_attached = is_attached
        self._launches = 0

    def run(self) -> Verdict:
        """Run it twice unbroken, and then once more with interruptions and a rollback."""
        unbroken = []
        for number in (1, 2):
            run = self._launch(f"unbroken{number}", f"Unbroken run {number} of 2", self._plan)
            if refusal := _refusal(run, self._is_attached):
                return refusal
            unbroken.append(run)
        baseline = Baseline(unbroken[0], unbroken[1], self._is_attached)
        if difference := baseline.unrepeatable():
            heading = "Not repeatable, even unbroken: two runs differ"
            return _not_exact(heading, difference, baseline.run.unit)
        if stops := _stops(baseline.run):
            return self._interrupt(baseline, stops)
        return Verdict(
            COULD_NOT_RUN,
            "Could not check: a recurrent state's graph was never cut, so no snapshot could be "
            "taken. Raise --iterations.",
        )

    def _interrupt(self, baseline: Baseline, stops: list[int]) -> Verdict:
        unit, rollback, previous = baseline.run.unit, _rollback_point(baseline.run, stops), None
        common = self._plan._replace(start=min(baseline.run.states))
        plans = [common._replace(stop=stop) for stop in stops]
        plans[0] = plans[0]._replace(keep_at=rollback and stops[0])
        for plan in [*plans, common._replace(roll_back_at=rollback)]:
            title = "Interrupted run" if previous is None else f"Resumed after {unit} {previous}"
            run = self._launch("interrupted", title, plan)
            _, is_refused, why = run.output.rpartition("SnapshotError: ")
            if run.outcome is None and is_refused and previous is not None and not run.states:
                text = f"Not exact: the resume after {unit} {previous} is refused."
                return Verdict(NOT_EXACT, f"{text} {why.splitlines()[0]}")
            if run.outcome is None:
                status = COULD_NOT_RUN if previous is None else NOT_EXACT
                when = "" if run.replayed is None else " after a rollback"
                lost = sorted(baseline.run.unstored)
                why = f" No snapshot holds {some(lost)}." if lost and previous is not None else ""
                return Verdict(status, f"{title}: the script failed{when}.{why} {_ending(run)}")
            if previous is not None and run.restored == baseline.run.restored:
                # A Snapshotter alone may not have saved yet at an early interruption.
                if run.saves or plan.stop is None:
                    return _not_resumed(run, previous, self._is_attached)
            elif verdict := _compare(baseline, run):
                return verdict
            previous = plan.stop
        if run.obstacle is not None and not run.replayed:
            baseline.run.obstacle, rollback = run.obstacle, None
        return Verdict(EXACT, "\n".join(_coverage(baseline, stops, rollback)))

    def _launch(self, output: str, title: str, plan: Plan) -> Launch:
        self._launches += 1
        plan = plan._replace(traces=f"{plan.folder}/launch{self._launches}")
        # Where stderr is no terminal, the bar is off and only the line below is shown.
        with tqdm(desc=title, leave=False, disable=None, unit=" iterations") as bar:

            def show(count: int) -> None:
                bar.n = count
                bar.refresh()

            run = launch(self._words, self._variables, plan, Path(plan.folder, output), show)
        spans = [f"{min(it)} to {max(it)}" for it in (run.states, run.replayed) if it]
        reached = f"{run.unit}s {', then a rollback and '.join(spans)}" if spans else "no training"
        print(f"{title}: {reached}", flush=True)
        return run


def _compare(baseline: Baseline, run: Launch) -> Verdict | None:
    has_ended = run.outcome != REACHED
    if difference := baseline.lost_in(run.states, has_ended and not run.replayed):
        heading = f"Not exact: resumed at {run.unit} {min(run.states)}, the run differs"
        return _not_exact(heading, difference, run.unit)
    if run.replayed and (difference := baseline.lost_in(run.replayed, has_ended)):
        heading = (
            f"Not exact: the resumes matched, but after a rollback to {run.unit} "
            f"{min(run.replayed)} the run differs"
        )
        return _not_exact(heading, difference, run.unit)
    return None


def _refusal(run: Launch, is_attached: bool) -> Verdict | None:
    if run.outcome == UNMANAGED or (run.status == 0 and not run.ranks):
        cause = (
            "the script ran no Chainer Trainer, so --attach cannot protect it."
            if is_attached
            else "the script has no Manager. Give --attach, or call trainer.run() inside `with "
            "chainer_ext.Manager(tag, trainer) as manager:`, after manager.resume()."
        )
        return Verdict(
            COULD_NOT_RUN, f"Could not check: {cause} A loop of your own needs chainer_ext.Run."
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


def _not_resumed(run: Launch, stop: int, is_attached: bool) -> Verdict:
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
        f"its name.{' Give one with --out.' if is_attached else ''}",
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
    cuts = [n for n in range(first + 1, last) if n not in run.uncut]
    nearest = {min(cuts, key=lambda n: abs(n - stop)) for stop in (early, middle, late) if cuts}
    return sorted(nearest)


def _rollback_point(run: Launch, stops: list[int]) -> int | None:
    """Choose where to go back from: late, and before the script itself ends its loop."""
    last = max(run.states) if run.outcome == REACHED else max(run.states) - 1
    cuts = [n for n in range(stops[-1] + 1, last + 1) if n not in run.uncut]
    return cuts[-1] if cuts and run.obstacle is None else None


def _coverage(baseline: Baseline, stops: list[int], rollback: int | None) -> list[str]:
    run = baseline.run
    unit, last = run.unit, max(run.states)
    ranks = f" on {run.ranks} ranks" if run.ranks > 1 else ""
    covered, missed = [], []
    # Only what came after the first resume has been put to the test.
    if end := next((n for n in _epoch_ends(run) if n > stops[0]), None):
        covered.append(f"an epoch's end, at {unit} {end}")
    elif run.epochs[last] is None:
        missed.append("an epoch's end, as no tracked iterator counts epochs")
    else:
        missed.append("an epoch's end; raise --iterations to reach one")
    if rollback is not None:
        covered.append(f"a rollback from {unit} {rollback} to {stops[0]}")
    else:
        missed.append(f"a rollback: {run.obstacle or 'the run was too short'}")
    if fired := [name for name, n in run.fired.items() if n > stops[0]]:
        covered.append(f"the firing of {', '.join(fired)}")
    for name in (name for name in run.fired if name not in fired):
        error = run.failed.get(name)
        why = f"raised {error} when it was called early" if error else "did not fire after a resume"
        missed.append(f"{name}, which {why}")
    if run.outcome == REACHED:
        missed.append(f"what the script's own code does only after {unit} {last}")
    uncompared = {
        "they differ between unbroken runs or look like timers": baseline.left_out(),
        "no snapshot can hold them": sorted(run.unstored),
    }
    return [
        f"Exact: the saved state{ranks} matched the unbroken run at each {unit} up to {last}, "
        f"with interruptions at {', '.join(map(str, stops))}.",
        *(f"Covered: {what}." for what in covered),
        *(f"Not covered: {what}." for what in missed),
        *(f"Not compared, as {why}: {some(it, 20)}." for why, it in uncompared.items() if it),
    ]
