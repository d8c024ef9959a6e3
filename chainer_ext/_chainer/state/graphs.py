"""Notices a computational graph that spans iterations, as in backpropagation through time.

A snapshot holds a recurrent state but not the graph behind it. So saves, interruptions and
commands wait for the iteration in which the script cuts the graph.
"""

from __future__ import annotations

import weakref
from typing import Any, Iterator, Mapping

import chainer

from chainer_ext._state.baseline import Baseline
from chainer_ext._state.gaps import NEVER, Gaps
from chainer_ext._state.holders import Kind, Role
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_LONGEST_WAIT = 100  # Iterations.
_FIRST_STEPS, _LATER_STEPS = 4, 2  # How long to search: at the start, and after each save.
_FEW = 16


class Graphs(Stateful):
    """Watches the attributes that hold variables with a graph.

    Many hold only the last step's output. One carries its graph into the next step if the new
    variable leads back to the old one, or if that step's backward pass reaches the old one.

    Attributes:
        is_active: Whether `observe` has anything to do.
    """

    def __init__(self, baseline: Baseline, gaps: Gaps) -> None:
        self.is_active = False
        self._baseline, self._gaps = baseline, gaps
        self._steps_to_search = self._waited = 0
        self._earlier: dict[tuple[str, str], _Tripwire] = {}
        self._carried: set[tuple[str, str]] = set()
        self._wires: dict[tuple[str, str], _Tripwire] = {}  # Of the carried places.
        self._is_known = self._spans = False

    def search(self, steps: int = _FIRST_STEPS) -> None:
        """Look at all attributes in the next few steps."""
        self._steps_to_search, self.is_active = max(steps, self._steps_to_search), True

    def observe(self) -> bool:
        """Say, after a step, whether a graph spans this safe point and is worth waiting for."""
        is_unsure = self._steps_to_search > 0 and self._search_step()
        carried = [node for place in self._carried for node in _with_graph(self._value(*place))]
        # Of a graph that has been cut, a stump may remain that no weight gets a gradient from.
        self._spans = any(map(_is_parameter, _ancestors(carried)))
        self._waited = self._waited + 1 if self._spans else 0
        self.is_active = bool(self._carried or self._steps_to_search)
        return is_unsure or (self._spans and self._waited <= _LONGEST_WAIT)

    def capture(self, arrays: tree.Arrays) -> dict[str, Any] | None:
        if self._is_known and not self._steps_to_search:
            self.search(_LATER_STEPS)
        # A sum of losses for a report has a graph too, but no gradient goes through it.
        if self._waited > _LONGEST_WAIT and any(it.is_tripped for it in self._wires.values()):
            self._gaps.add(
                f"the graph behind {self._names()}",
                f"Cut it with unchain_backward() at least every {_LONGEST_WAIT} iterations.",
                NEVER,
            )
        return {"carried": sorted(self._carried), "spans": self._spans} if self._carried else None

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        self._earlier, self._waited, self._spans = {}, 0, False
        if saved is not None:
            self._carried.update(saved["carried"])
            if saved["spans"] and f"the graph behind {self._names()}" not in loading.gaps:
                loading.warnings.append(
                    f"The snapshot was taken inside the graph behind {self._names()}, which it "
                    "cannot hold. Training on from it is not exact."
                )

    def _search_step(self) -> bool:
        """Returns whether a recurrent link has a graph of which nothing is known yet."""
        earlier, self._earlier, is_unsure = self._earlier, {}, False
        for path, holder in self._baseline.holders.items():
            if holder.role is Role.DATA or holder.kind not in (Kind.SERIALIZABLE, Kind.INSTANCE):
                continue
            is_chainers = type(holder.obj).__module__.startswith("chainer.links.")
            if is_chainers and not hasattr(holder.obj, "reset_state"):
                continue  # A Classifier's `y` may be a recurrent link's `h`, but is never fed back.
            for name, value in getattr(holder.obj, "__dict__", {}).items():
                place = path, name
                if _holds_variables(value) or place in earlier:
                    nodes = _with_graph(value)
                    if place in earlier and earlier[place].is_reached(nodes):
                        self._carried.add(place)
                        self._wires[place] = earlier[place]
                    if nodes:
                        self._earlier[place] = _Tripwire(nodes)
                        is_unsure |= not self._is_known and hasattr(holder.obj, "reset_state")
        self._steps_to_search -= 1
        self._is_known = True
        if not self._steps_to_search:
            self._earlier = {}
        return is_unsure

    def _value(self, path: str, name: str) -> Any:
        holder = self._baseline.holders.get(path)
        return vars(holder.obj).get(name) if holder else None

    def _names(self) -> str:
        return ", ".join(sorted(map(".".join, self._carried))[:3])


class _Tripwire(chainer.FunctionHook):
    """Sits on the functions that made a step's variables, to see whether the next uses them."""

    name = "chainer_ext"

    def __init__(self, nodes: list[Any]) -> None:
        self._nodes, self.is_tripped = list(map(weakref.ref, nodes)), False
        for node in nodes:
            node.creator_node.local_function_hooks[f"{self.name} {id(self)}"] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return chainer.FunctionHook, ()  # The script may copy or pickle its model.

    def backward_preprocess(self, function: Any, in_data: Any, out_grad: Any) -> None:
        self.is_tripped = True

    def is_reached(self, nodes: list[Any]) -> bool:
        """Say whether a backward pass has come by since, or these new nodes lead here."""
        return self.is_tripped or _lead_to(nodes, self._nodes)


def _holds_variables(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict) and len(value) <= _FEW:
        return chainer.Variable in map(type, value.values() if kind is dict else value)
    return kind is chainer.Variable


def _with_graph(value: Any) -> list[Any]:
    """Return the nodes, if they have a graph, of a variable or of a few in a container."""
    if not _holds_variables(value):
        return []
    items = value.values() if type(value) is dict else value
    items = [value] if type(value) is chainer.Variable else items
    variables = (it for it in items if type(it) is chainer.Variable and not it._has_chainerx_array)
    return [it.node for it in variables if it.creator_node is not None]


def _lead_to(nodes: list[Any], earlier: list[weakref.ref[Any]]) -> bool:
    alive = {id(node) for it in earlier if (node := it()) and node.creator_node is not None}
    wanted = alive - set(map(id, nodes))
    return bool(wanted) and not wanted.isdisjoint(map(id, _ancestors(nodes)))


def _ancestors(nodes: list[Any]) -> Iterator[Any]:
    """Yield the nodes and all behind them, the nearest first."""
    queue, seen = list(nodes), set(map(id, nodes))
    for node in queue:
        yield node
        for earlier in node.creator_node.inputs if node.creator_node else ():
            if id(earlier) not in seen:
                seen.add(id(earlier))
                queue.append(earlier)


def _is_parameter(node: Any) -> bool:
    return isinstance(node.get_variable_or_none(), chainer.Parameter)
