"""One of the script's running functions, between the resume and a plain loop's safe point."""

from __future__ import annotations

import ast
import builtins
import contextlib
import inspect
import types
from typing import AbstractSet, Any, Iterator, Mapping

from chainer_ext._state import flows, inlining, pytorch, source, walk
from chainer_ext._state.baseline import is_connection
from chainer_ext._state.holders import Holder, Role

CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)
_STEPS = {"update", "step", "backward", "param_groups"}
_RATES = {"lr", "alpha"}


class Scope:
    """Joins its source to its present values. Do not keep it, as it holds them all.

    Args:
        line: The line that it is on.
        start: The line that it was on at the resume, or 0 if it was called later.
        holders: The baseline's, by id.
        is_given_counts: What its caller's `passes_counts` says.

    Attributes:
        loops: Those around the line that begin after the resume, the outermost first.
        values: Its variables, by the names that `flows` gives them.
        tracked: The names of those that a snapshot holds.
        run_names: The names of the run.
    """

    def __init__(
        self,
        frame: types.FrameType,
        line: int,
        start: int,
        run: object,
        holders: Mapping[int, Holder],
        is_given_counts: bool,
    ) -> None:
        self.code, self.line, self.start = frame.f_code, line, start
        self._node, loops = source.place_of(self.code.co_filename, line)
        is_lambda = self.code.co_name != getattr(self._node, "name", "<module>")
        loops = [loop for loop in loops if loop.lineno > start and not is_lambda]
        values = self.values = source.variables_of(frame)
        owners = [name for name, it in values.items() if name == "self" or _wraps(it, holders)]
        for owner in owners:
            values.update((f"{owner}.{k}", it) for k, it in walk.attributes(values[owner]).items())
        self.loops = [inlining.inlined(it, values, owners, self.code.co_filename) for it in loops]
        held = {name: holders[id(it)] for name, it in values.items() if id(it) in holders}
        self.tracked = {n for n, it in held.items() if it.role is Role.TRACKED and it.has_state}
        if "self" in self.tracked:
            self.tracked.update(name for name in values if name.startswith("self."))
        self.run_names = {name for name, value in values.items() if value is run}
        self._parameters = set(self.code.co_varnames[: self.code.co_argcount])
        self._given = self._parameters if is_given_counts else set()

    def set_before(self, loop: source.Loop, since: int = 0) -> set[str]:
        """Return the variables that the lines from ``since`` to a loop set."""
        earlier = (it for it in flows.of(self._node) if since < it.line < loop.lineno)
        return {name for it in earlier for name in it.targets}.union(self._parameters)

    def worked_out(self, line: int, from_models: bool) -> set[str]:
        """Return the variables that the script computes again from restored state, up to a line.

        Args:
            from_models: Whether a model or an optimizer counts. A number may be read from one, but
                an object that is made from one, such as a scheduler, starts afresh.
        """
        sources = {it for it in self.tracked if from_models or not is_trained(self.values[it])}
        passed = (it for it in self.flows_before(line) if not self._reads_a_constant(it))
        steps = [(it.sources, self._holding(it.targets) - self.tracked) for it in passed]
        return flows.spread(sources | self.run_names | self._given, steps)

    def passes_counts(self) -> bool:
        """Say whether the call on its line is given what is worked out, as ``run.iteration`` is."""
        known = self.worked_out(self.line, from_models=True)
        calls = (it for it in flows.of(self._node) if it.line == self.line)
        return any(
            (it.operands | (it.arguments - self.tracked - self.run_names)) & known for it in calls
        )

    def feeding(self, with_headers: bool) -> set[str]:
        """Return the variables that can reach a model or a tracked object, or steer the loop."""
        trained = {name for name, value in self.values.items() if is_trained(value)}
        steps: list[tuple[AbstractSet[str], AbstractSet[str]]] = []
        for flow in flows.of(self.loops[0]):
            shown = {
                it for it in flow.targets if flow.called and is_connection(self.values.get(it))
            }
            steps.append((self._holding(flow.targets) - shown, flow.sources))
            # What else goes into a call with a model may be for a report.
            is_step = self._trains(flow)
            if is_step or flow.arguments & trained:
                steps.append(({flows.STEERING}, flow.sources if is_step else flow.conditions))
        headers = {name for loop in self.loops for name in flows.names(source.header(loop))}
        found = flows.spread({flows.STEERING, *trained, *self.tracked}, steps)
        return flows.spread(found | headers, steps) if with_headers else found - headers

    def takes_steps(self, loop: source.Loop) -> bool:
        """Say whether a loop calls the run's ``step``, or hands the run to other code."""
        used = (it.targets if it.called == "step" else it.arguments for it in flows.of(loop))
        return any(names & self.run_names for names in used)

    def earlier_stages(self) -> list[source.Loop]:
        """Return the loops since the resume that have taken steps before this one."""
        first = self.loops[0].lineno if self.loops else self.line
        loops = (it for it in source.loops_in(self._node) if self.start < it.lineno < first)
        return list(filter(self.takes_steps, loops))

    def results(self) -> set[str]:
        """Return the models and their copies that are used after the loop, as the best one is."""
        after = [it for it in flows.of(self._node) if it.line > (self.loops[0].end_lineno or 0)]
        models = {name for it in after for name in it.sources if is_trained(self.values.get(name))}
        return models.union(*(it.arguments for it in after if it.called in flows.COPIES))

    def caches_a_model(self, name: str) -> bool:
        """Say whether a container gets a tracked model's output if it lacks that."""
        models = {it for it in self.tracked if is_trained(self.values[it])}
        fills = (it for it in flows.of(self.loops[0]) if name in it.targets & it.conditions)
        return any(models & (it.sources - it.conditions) for it in fills)

    def used_by(self, name: str) -> dict[str, Any]:
        """Return a variable, or for a function of the script's the variables that it uses."""
        value = self.values.get(name)
        is_own_code = type(value) is types.FunctionType and walk.is_own(value.__module__)
        return walk.children(value) if is_own_code else {name: value}

    def is_in_last_round(self, loop: source.Loop) -> bool:
        with contextlib.suppress(Exception):  # The loop's body may have rebound a name.
            if isinstance(loop, ast.While) and source.is_harmless(loop.test):
                return not source.evaluate(loop.test, self.values)
            if counting := source.range_of(loop):
                end, stride = (source.evaluate(it, self.values) for it in counting[1:])
                return len(range(self.values[counting[0]], end, stride)) <= 1
        return False

    def _trains(self, flow: flows.Flow) -> bool:
        """Say whether it calls code of the script's that has an optimizer, and steps or sets it."""
        for name in flow.targets:
            owner = self.values.get(name.partition(".")[0] if name not in self.values else name)
            function = inspect.getattr_static(owner, flow.called, owner)
            if type(function) is types.FunctionType and walk.is_own(function.__module__):
                code, given = function.__code__, map(self.values.get, flow.arguments)
                used = [*given, *walk.children(function).values(), *walk.attributes(owner).values()]
                is_active = not _STEPS.isdisjoint(walk.names_in(code))
                is_active = is_active or bool(walk.assigned_in(code, "STORE_ATTR") & _RATES)
                return is_active and any(map(_is_optimizer, used))
        return False

    def flows_before(self, line: int) -> Iterator[flows.Flow]:
        """Yield those since the resume, without the conditions of the loops around the line."""
        first = self.loops[0].lineno if self.loops else line
        staged = {id(it.node) for loop in self.earlier_stages() for it in flows.of(loop)}
        before = (it for it in flows.of(self._node) if self.start <= it.line < first)
        yield from (it for it in before if id(it.node) not in staged)
        for loop in self.loops:
            own = [it for it in flows.of(loop) if it.line == loop.lineno]
            inside = [it for statement in loop.body for it in flows.of(statement)]
            yield from (it for it in own + inside if it.line < line and self._is_outside(it, loop))

    def _reads_a_constant(self, flow: flows.Flow) -> bool:
        """Say whether it is like ``noise = state["noise"]``, which the loop never writes back."""
        value = getattr(flow.node, "value", None)
        keys = flows.texts(value.slice) if isinstance(value, ast.Subscript) and self.loops else ()
        return bool(keys) and flows.texts(self.loops[0]).isdisjoint(keys)

    def _is_outside(self, flow: flows.Flow, loop: source.Loop) -> bool:
        """Say whether a flow in one of the loops comes before the next."""
        return all(flow.line < it.lineno for it in self.loops if it.lineno > loop.lineno)

    def _holding(self, names: AbstractSet[str]) -> set[str]:
        """Leave out code and the run, which keep nothing of what they are called with."""
        values = {name: self.values.get(name, getattr(builtins, name, None)) for name in names}
        return {
            name for name, value in values.items() if not isinstance(value, CODE)
        } - self.run_names


def is_model(value: Any) -> bool:
    return walk.is_a(value, "chainer", "Link") or pytorch.is_a(value, "nn.Module")


def is_trained(value: Any) -> bool:
    """Say whether it is a model, an optimizer or a scheduler."""
    return is_model(value) or pytorch.is_entered(value) or _is_optimizer(value)


def _wraps(value: Any, holders: Mapping[int, Holder]) -> bool:
    """Say whether it is an untracked object of the script's that holds a tracked model."""
    if id(value) in holders or not walk.is_record(type(value)):
        return False
    return any(id(it) in holders and is_trained(it) for it in vars(value).values())


def _is_optimizer(value: Any) -> bool:
    value = walk.attributes(value).get("actual_optimizer", value)  # ChainerMN's wraps one.
    return walk.is_a(value, "chainer", "Optimizer") or pytorch.is_a(value, "optim.Optimizer")
