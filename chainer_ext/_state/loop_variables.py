"""Finds what a plain loop's training depends on, and no snapshot of it holds.

An untracked variable is a gap. It is not restored unasked, as it may be meant for one launch alone.
"""

from __future__ import annotations

import ast
import contextlib
import types
import zlib
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

from chainer_ext._log import logger
from chainer_ext._state import flows, helpers, repeats, source, untracked, walk
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.gaps import NEVER, Gaps
from chainer_ext._state.scope import Scope, is_trained
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_TRACK = "Pass it to track(). Keep a number or a file in a dict, and track that."
_COUNT = "Count by run.iteration or a tracked iterator, as in `while run.iteration < 1000:`."
_GUARD = (
    "A resumed run would run that line again. Put it under a test of the count, such as "
    "`if run.iteration % 100 == 0:`, and track what it makes."
)


class _Finding(NamedTuple):
    """A variable, or a place in the script.

    Attributes:
        state: Something that differs once it has changed.
        advice: How to save it, or ``None`` if the script works it out again after a resume.
    """

    name: str
    state: Any
    advice: str | None


class LoopVariables(Stateful):
    """It stores a hash of each finding, as a rollback cannot go back over a change to any.

    Args:
        run: The `Run` whose ``step`` the loop calls.
        saved: Returns the baseline and the gaps.
        weights: Returns the tracked weights.
    """

    def __init__(
        self,
        run: Any,
        saved: Callable[[], tuple[Baseline, Gaps]],
        weights: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._run, self._saved, self._weights = run, saved, weights
        self._has_failed = False
        self._counts: dict[int, Any] = {}
        self._saved_ids: set[int] = set()
        self._first_states: dict[tuple[str, str], Any] = {}
        self._restored: Mapping[str, int] | None = None
        self.forget_frames()

    def forget_frames(self) -> None:
        self._starts: dict[types.FrameType, int] = {}
        self._atoms: dict[types.CodeType, dict[str, Any]] = {}
        self._outermost: tuple[types.FrameType, int, bool] | None = None

    def note_frames(self) -> None:
        """Call this as the block begins and at the resume, to note where the script is then."""
        self._starts = {frame: frame.f_lineno for frame in source.own_frames()}
        for frame in self._starts:
            variables = source.variables_of(frame).items()
            self._atoms[frame.f_code] = {k: it for k, it in variables if type(it) in walk.ATOMS}

    def note_counts(self, tracked: Iterable[Any]) -> None:
        """Call this at the resume, for `had_ended`."""
        self._counts = {id(it): _counts_in(it) for it in tracked}

    def had_ended(self) -> bool:
        """In the first step, say whether a test after it ends the loop, as it did at the resume."""
        with self._guarded():
            scopes = self._looping_scopes()
            if len(scopes) == 1 and len(scopes[0].loops) == 1:
                scope, loop = scopes[0], scopes[0].loops[0]
                uses = flows.uses_in(loop)
                moved = uses.assigned | (uses.changed - scope.tracked - scope.run_names)
                now = {name: it for name, it in scope.values.items() if name not in moved}
                then = {name: self._counts.get(id(it), it) for name, it in now.items()}
                after = types.SimpleNamespace(iteration=self._run.iteration + 1)
                now.update(dict.fromkeys(scope.run_names, after))
                tests = source.tests_for_the_end(loop, scope.line)
                return any(_holds(test, then) and _holds(test, now) for test in tests)
        return False

    def is_entering_the_loop(self) -> bool:
        """Say whether the script is on the first line of a loop that calls a ``step``."""
        with self._guarded():
            for frame in source.own_frames()[:1]:
                scope = self._scope(frame, frame.f_lineno, False)
                for loop in scope.loops[:1]:
                    return scope.takes_steps(loop) and frame.f_lineno < loop.body[0].lineno
        return False

    def find(self) -> list[_Finding]:
        """Call this in the first step too, so that it can tell what later steps change."""
        with self._guarded():
            return self._find()
        return []

    def capture(self, arrays: tree.Arrays) -> Mapping[str, int] | None:
        findings = self.find()
        for name, _, advice in findings:
            if advice is not None:
                self._saved()[1].add(name, advice, NEVER)
        return (_hashes(findings) or None) if self._outermost else self._restored

    def check(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        now = _hashes(self.find()) if loading.live else {}
        loading.gaps.update((name, NEVER) for name in now if (saved or {}).get(name) != now[name])

    def restore(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        self._restored = saved

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """No odd object of the script's may stand in the way of a step or a save."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                logger.warning("The loop could not be searched for untracked state: %r", error)
            self._has_failed = True

    def _find(self) -> list[_Finding]:
        self._saved_ids = {*self._saved()[0].by_id, *map(id, self._weights().values())}
        if scopes := self._looping_scopes():
            return [*self._in_loops(scopes), *self._on_the_way(scopes)]
        if self._outermost is None:
            return []
        # The loop has ended. What only counted its rounds is of no use to a longer run.
        scope = self._scope(*self._outermost)
        return list(self._variables(scope, scope.loops[0], scope.feeding(with_headers=False)))

    def _scope(self, frame: types.FrameType, line: int, is_given_counts: bool) -> Scope:
        start, holders = self._starts.get(frame, 0), self._saved()[0].by_id
        return Scope(frame, line, start, self._run, holders, is_given_counts)

    def _looping_scopes(self) -> list[Scope]:
        """Return those between the resume and the step that are in a loop, the outermost first."""
        frames = source.own_frames()
        count = next((n for n, frame in enumerate(frames, 1) if frame in self._starts), 0)
        scopes: list[Scope] = []
        is_given_counts = False
        for frame in reversed(frames[:count]):
            scope = self._scope(frame, frame.f_lineno, is_given_counts)
            if scope.loops and not scopes:
                self._outermost = frame, frame.f_lineno, is_given_counts
            scopes += [scope] if scope.loops else []
            is_given_counts = scope.passes_counts()
        return scopes

    def _in_loops(self, scopes: list[Scope]) -> Iterator[_Finding]:
        for scope in scopes:
            feeding = scope.feeding(with_headers=True)
            for loop in scope.loops:
                found = list(self._variables(scope, loop, feeding))
                if isinstance(loop, ast.For):
                    found += self._position(scope, loop, feeding)
                # An inner loop that has had its last round starts anew in the unbroken run too.
                is_over = loop is not scopes[0].loops[0] and scope.is_in_last_round(loop)
                yield from (it._replace(advice=None) if is_over else it for it in found)

    def _on_the_way(self, scopes: list[Scope]) -> Iterator[_Finding]:
        """Yield the stage, and the lines before the innermost loop that must not run again."""
        first, last = scopes[0], scopes[-1]
        stages = [loop.lineno for loop in first.earlier_stages()]
        if stages:
            yield _Finding(f"the stage {_quote(first, first.loops[0].lineno)}", None, None)
        is_over = last.is_in_last_round(last.loops[-1])
        for scope in scopes[:1] if is_over else scopes:
            end = scope.loops[-1].lineno if scope is last else scope.line
            begin = min([*stages, first.loops[0].lineno]) if scope is first else 0
            for line in repeats.find(scope, begin, scope.loops[0].lineno if is_over else end):
                yield _Finding(
                    f"its place after {_quote(scope, line)}", self._run.iteration, _GUARD
                )

    def _position(self, scope: Scope, loop: ast.For, feeding: set[str]) -> Iterator[_Finding]:
        """A resumed run enters a ``for`` loop anew, and a rollback stays in its round."""
        own, named = flows.names(loop.target), flows.names(loop.iter)
        values = [scope.values.get(name) for name in named]
        if source.range_of(loop):
            starts_over = not source.ends_by_count(loop) or bool(own & feeding)
        elif any(hasattr(type(it), "__next__") for it in values):
            starts_over = False
        else:
            starts_over = loop is scope.loops[-1] and any(map(untracked.is_gone_through, values))
        is_stage = loop is not scope.loops[-1] and own & feeding
        counts = [name for name in own & feeding if type(scope.values.get(name)) is int]
        if not (starts_over or is_stage or (counts and source.calls(loop.iter, "enumerate"))):
            return
        known = scope.worked_out(loop.lineno, from_models=True)
        tests = (it.test for it in ast.walk(loop) if isinstance(it, (ast.If, ast.While)))
        catches_up = any(names & own and names & known for names in map(flows.names, tests))
        yield _Finding(
            f"the position in {_quote(scope, loop.lineno)}",
            [untracked.state_of(scope.values.get(name), self._saved_ids) for name in sorted(own)],
            None if catches_up or named & known or not starts_over else _COUNT,
        )

    def _variables(self, scope: Scope, loop: source.Loop, feeding: set[str]) -> Iterator[_Finding]:
        uses, in_header = flows.uses_in(loop), flows.names(source.header(loop))
        # A reset leaves an environment's generator as it is.
        reset = {name for it in flows.of(loop) if it.called == "reset" for name in it.targets}
        drawing = {
            n for n in reset if untracked.has_own_generator(scope.values.get(n), self._saved_ids)
        }
        carried = uses.carried | drawing
        needed = (carried & feeding) | (scope.results() - uses.renewed)
        for name in sorted((needed & scope.values.keys()) - scope.tracked):
            value, saved = scope.values[name], self._saved_ids
            if id(value) in saved and type(value) is not types.FunctionType:
                continue
            used = scope.used_by(name).items() if name in carried else ()
            moving = (at for at, it in used if untracked.moves(it, loop, at in in_header, saved))
            found = dict.fromkeys(moving, self._run.iteration)
            if not found and self._has_changed(scope, loop, name):
                found[name] = untracked.state_of(value, saved)
            known = scope.worked_out(loop.lineno, type(value) in walk.ATOMS) if found else ()
            for at, state in found.items():
                yield _Finding(
                    f"the untracked variable {at}", state, None if at in known else _TRACK
                )

    def _has_changed(self, scope: Scope, loop: source.Loop, name: str) -> bool:
        value, uses = scope.values[name], flows.uses_in(loop)
        if name in uses.assigned:
            atoms = self._atoms.get(scope.code, {})
            if helpers.is_a_time(value):
                return False
            if name in atoms and name not in scope.set_before(loop, scope.start):
                return type(value) not in walk.ATOMS or repr(atoms[name]) != repr(value)
            # One that has no value before the loop cannot be read in error without a NameError.
            return "." in name or name in scope.set_before(loop)
        if not (name in uses.changed or is_trained(value) or scope.caches_a_model(name)):
            return False
        state = untracked.state_of(value, self._saved_ids)
        return bool(self._first_states.setdefault((scope.code.co_name, name), state) != state)


def _counts_in(obj: Any) -> Any:
    if type(obj) is dict:
        return {key: it for key, it in obj.items() if type(it) in walk.ATOMS}
    counts = {name: getattr(obj, name, None) for name in ("epoch", "t")}
    return types.SimpleNamespace(**{name: it for name, it in counts.items() if it is not None})


def _holds(test: ast.expr, values: dict[str, Any]) -> bool:
    with contextlib.suppress(Exception):  # It needs more than these values.
        return bool(source.evaluate(test, values))
    return False


def _quote(scope: Scope, line: int) -> str:
    return source.quote(scope.code.co_filename, line)


def _hashes(findings: Iterable[_Finding]) -> dict[str, int]:
    return {it.name: zlib.crc32(ascii(it.state).encode()) for it in findings}
