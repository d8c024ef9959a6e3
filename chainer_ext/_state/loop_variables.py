"""Finds what a plain loop's training depends on, and the script has not tracked.

Such a variable is a gap. It is not restored unasked, as it may be meant for one launch alone.
"""

from __future__ import annotations

import ast
import collections
import inspect
import types
import zlib
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from chainer_ext._npz.arrays import is_array
from chainer_ext._state import fingerprint, flows, generators, helpers, pytorch, source, walk
from chainer_ext._state.baseline import Baseline, is_connection, script_generators
from chainer_ext._state.gaps import NEVER, Gaps
from chainer_ext._state.scope import CODE, Scope, is_trained
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_TRACK = "Pass it to track(). Keep a number in a dict, and track that."
_COUNT = "Count by run.iteration or a tracked iterator, as in `while run.iteration < 1000:`."
_FEW, _DEPTH = 64, 4


class _Finding(NamedTuple):
    """A variable, or the position in a ``for`` loop.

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
    """

    def __init__(self, run: Any, saved: Callable[[], tuple[Baseline, Gaps]]) -> None:
        self._run, self._saved = run, saved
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

    def is_entering_the_loop(self) -> bool:
        """Say whether the script is on the first line of a loop that calls a ``step``."""
        if not (frames := source.own_frames()):
            return False
        frame = frames[0]
        loops = self._scope(frame, frame.f_lineno, False).loops
        calls = map(source.name_of_call, ast.walk(loops[0])) if loops else ()
        return "step" in calls and frame.f_lineno < loops[0].body[0].lineno

    def find(self) -> list[_Finding]:
        """Call this in the first step too, so that it can tell what later steps change."""
        frames = source.own_frames()
        count = next((n for n, frame in enumerate(frames, 1) if frame in self._starts), 0)
        findings: list[_Finding] = []
        is_given_counts, is_outermost = False, True
        for frame in reversed(frames[:count]):
            scope = self._scope(frame, frame.f_lineno, is_given_counts)
            if scope.loops:
                if is_outermost:
                    self._outermost = frame, frame.f_lineno, is_given_counts
                findings += self._in_loops(scope, is_outermost)
                is_outermost = False
            is_given_counts = scope.passes_counts()
        if is_outermost and self._outermost:
            # The loop has ended. What only counted its rounds is of no use to a longer run.
            scope = self._scope(*self._outermost)
            findings += self._variables(scope, scope.loops[0], scope.feeding(with_headers=False))
        return findings

    def capture(self, arrays: tree.Arrays) -> Mapping[str, int] | None:
        findings = self.find()
        for name, _, advice in findings:
            if advice is not None:
                self._saved()[1].add(name, advice, NEVER)
        return _hashes(findings) or None if self._outermost else self._restored

    def check(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        now = _hashes(self.find()) if loading.live else {}
        loading.gaps.update((name, NEVER) for name in now if (saved or {}).get(name) != now[name])

    def restore(self, saved: Mapping[str, int] | None, loading: Loading) -> None:
        self._restored = saved

    def _scope(self, frame: types.FrameType, line: int, is_given_counts: bool) -> Scope:
        start, holders = self._starts.get(frame, 0), self._saved()[0].by_id
        return Scope(frame, line, start, self._run, holders, is_given_counts)

    def _in_loops(self, scope: Scope, is_outermost: bool) -> Iterator[_Finding]:
        feeding = scope.feeding(with_headers=True)
        for loop in scope.loops:
            # An inner loop that has had its last round would start anew in the unbroken run too.
            is_over = not (is_outermost and loop is scope.loops[0]) and scope.is_in_last_round(loop)
            found = list(self._variables(scope, loop, feeding))
            if isinstance(loop, ast.For) and _starts_over(scope, loop, feeding):
                found.append(self._position(scope, loop))
            yield from (it._replace(advice=None) if is_over else it for it in found)

    def _position(self, scope: Scope, loop: ast.For) -> _Finding:
        own, known = flows.names(loop.target), scope.worked_out(loop.lineno, from_models=True)
        tests = (it.test for it in ast.walk(loop) if isinstance(it, (ast.If, ast.While)))
        catches_up = any(names & own and names & known for names in map(flows.names, tests))
        return _Finding(
            f"the position in {source.quote(scope.code.co_filename, loop)}",
            [self._state_of(scope.values.get(name)) for name in sorted(own)],
            None if catches_up or flows.names(loop.iter) & known else _COUNT,
        )

    def _variables(self, scope: Scope, loop: source.Loop, feeding: set[str]) -> Iterator[_Finding]:
        in_header, holders = flows.names(source.header(loop)), self._saved()[0].by_id
        for name in sorted(flows.uses_in(loop).carried & feeding & scope.values.keys()):
            value = scope.values[name]
            if id(value) in holders and holders[id(value)].has_state:
                continue
            used = scope.used_by(name).items()
            found = {at: self._run.iteration for at, it in used if self._moves(it, at in in_header)}
            if not found and self._has_changed(scope, loop, name):
                found[name] = self._state_of(value)
            known = scope.worked_out(loop.lineno, type(value) in walk.ATOMS) if found else ()
            for at, state in found.items():
                yield _Finding(f"the loop's variable {at}", state, None if at in known else _TRACK)

    def _has_changed(self, scope: Scope, loop: source.Loop, name: str) -> bool:
        value, uses = scope.values[name], flows.uses_in(loop)
        if name in uses.changed:
            state = self._state_of(value)
            return bool(self._first_states.setdefault((scope.code.co_name, name), state) != state)
        if name not in uses.assigned or helpers.is_a_time(value):
            return False
        atoms = self._atoms.get(scope.code, {})
        if name in atoms and name not in scope.set_before(loop, scope.start):
            return repr(atoms[name]) != repr(value)
        # One that has no value before the loop cannot be read in error without a NameError.
        return "." in name or name in scope.set_before(loop)

    def _moves(self, value: Any, is_in_header: bool) -> bool:
        """Say whether each use leaves state in an object that no snapshot holds."""
        holders = self._saved()[0].by_id
        if id(value) in holders or is_connection(value):
            return False
        if generators.is_generator(value):
            is_saved = any(value is it for _, it in script_generators())
            return generators.has_own_state(value) and not is_saved
        if hasattr(type(value), "__next__"):
            return (is_in_header or getattr(value, "repeat", True)) and helpers.has_position(value)
        if walk.is_a(value, "chainer", "Optimizer") and value.target is not None:
            rules = (param.update_rule for param in value.target.params())
            return id(value.target) not in holders or any(it and it.state for it in rules)
        if pytorch.is_a(value, "optim.Optimizer"):
            return any(it is not None for state in value.state.values() for it in state.values())
        return walk.is_a(value, "torch", "LRScheduler")

    def _state_of(self, value: Any, depth: int = _DEPTH) -> Any:
        """Look into a container or a helper, but not into a dataset or a wrapper of the model."""
        holders = self._saved()[0].by_id
        value = value.array if walk.is_a(value, "chainer", "Variable") else value
        if type(value) in walk.ATOMS:
            return None if helpers.is_a_time(value) else repr(value)
        if pytorch.is_tensor(value) or (is_array(value) and not value.dtype.hasobject):
            return fingerprint.of_array(value)
        is_container = isinstance(value, (list, tuple, dict, set, collections.deque))
        if is_container and (len(value) > _FEW or isinstance(value, set)):
            return len(value), fingerprint.of_example(value)
        is_dataset = not is_container and hasattr(type(value), "__getitem__")
        if not depth or is_dataset or is_connection(value) or isinstance(value, CODE):
            return None
        held = walk.children(value).values()
        if any(it is self._run or (id(it) in holders and is_trained(it)) for it in held):
            return None
        return [self._state_of(it, depth - 1) for it in held if id(it) not in holders]


def _starts_over(scope: Scope, loop: ast.For, feeding: set[str]) -> bool:
    """Say whether it matters that a resumed run enters a ``for`` loop anew."""
    if source.range_of(loop):
        return not source.ends_by_count(loop) or bool(flows.names(loop.target) & feeding)
    values = [scope.values.get(name) for name in flows.names(loop.iter)]
    if loop is not scope.loops[-1] or any(hasattr(type(it), "__next__") for it in values):
        return False
    return any(map(_is_gone_through, values))


def _is_gone_through(value: Any) -> bool:
    """Say whether a loop over it, or over its result, has an order that it keeps to."""
    if type(value) is types.FunctionType and inspect.isgeneratorfunction(value):
        nodes = (it for tree in source.definitions(value) for it in ast.walk(tree))
        return any(isinstance(it, (ast.For, ast.YieldFrom)) for it in nodes)
    is_data = type(value) in (list, tuple) or is_array(value) or walk.is_dataset(value)
    return is_data or pytorch.is_loader(value)


def _hashes(findings: list[_Finding]) -> dict[str, int]:
    return {it.name: zlib.crc32(ascii(it.state).encode()) for it in findings}
