"""Notices a computational graph that spans iterations, as in backpropagation through time.

A snapshot holds a recurrent state but not the graph behind it. So saves, interruptions and
commands wait for the iteration in which the script cuts the graph.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable, Mapping

import chainer

from chainer_ext._log import logger
from chainer_ext._state.baseline import Baseline
from chainer_ext._state.holders import Kind, Role
from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree

_LONGEST_WAIT = 100  # Iterations.
_FIRST_STEPS, _LATER_STEPS = 4, 2  # How long to search: at the start, and after each save.
_FEW = 16


class Graphs(Stateful):
    """Watches the attributes that hold variables with a graph.

    Many hold only the last step's output. One carries its graph into the next step if the new
    variable leads back to the old one, or if its graph is cut in some steps and not in others.

    Attributes:
        is_active: Whether `observe` has anything to do.
        on_search: Called when it has again.
    """

    def __init__(self, baseline: Baseline) -> None:
        self.is_active = False
        self.on_search: Callable[[], object] = bool
        self._baseline = baseline
        self._steps_to_search = self._waited = 0
        self._earlier: dict[tuple[str, str], list[weakref.ref[Any]]] = {}
        self._carried: set[tuple[str, str]] = set()
        self._is_known = self._spans = self._has_warned = False

    def search(self, steps: int = _FIRST_STEPS) -> None:
        """Look at all attributes in the next few steps."""
        self._steps_to_search, self.is_active = max(steps, self._steps_to_search), True
        self.on_search()

    def observe(self) -> bool:
        """Say, after a step, whether a graph spans this safe point and is worth waiting for."""
        is_unsure = self._steps_to_search > 0 and self._search_step()
        self._spans = any(_with_graph(self._value(*place)) for place in self._carried)
        self._waited = self._waited + 1 if self._spans else 0
        self.is_active = bool(self._carried or self._steps_to_search)
        return is_unsure or (self._spans and self._waited <= _LONGEST_WAIT)

    def capture(self, arrays: tree.Arrays) -> dict[str, Any] | None:
        if self._is_known and not self._steps_to_search:
            self.search(_LATER_STEPS)
        if self._waited > _LONGEST_WAIT and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The graph behind %s has not been cut for %d iterations, so a resume from this "
                "snapshot will not be exact. Call unchain_backward() at the end of an iteration.",
                *(self._names(), _LONGEST_WAIT),
            )
        return {"carried": sorted(self._carried), "spans": self._spans} if self._carried else None

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        self._earlier, self._waited, self._spans = {}, 0, False
        if saved is not None:
            self._carried.update(saved["carried"])
            if saved["spans"]:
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
            for name, value in getattr(holder.obj, "__dict__", {}).items():
                place = path, name
                if place in earlier or type(value) in (chainer.Variable, list, tuple, dict):
                    nodes = _with_graph(value)
                    # An evaluation also leaves variables with no graph, but those have no rank.
                    had_graph = any(node.rank for node in _nodes(value))
                    was_cut = place in earlier and had_graph and not nodes
                    if was_cut or _lead_to(nodes, earlier.get(place, [])):
                        self._carried.add(place)
                    if nodes:
                        self._earlier[place] = list(map(weakref.ref, nodes))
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


def _with_graph(value: Any) -> list[Any]:
    return [node for node in _nodes(value) if node.creator_node is not None]


def _nodes(value: Any) -> list[Any]:
    """Return the node of a variable, or those of a few in a container."""
    if type(value) in (list, tuple, dict) and len(value) <= _FEW:
        items = value.values() if isinstance(value, dict) else value
        return [node for it in items if type(it) is chainer.Variable for node in _nodes(it)]
    has_node = type(value) is chainer.Variable and value._has_chainerx_array is False
    return [value.node] if has_node else []


def _lead_to(nodes: list[Any], earlier: list[weakref.ref[Any]]) -> bool:
    alive = {id(node) for it in earlier if (node := it()) and node.creator_node is not None}
    wanted, queue, seen = alive - set(map(id, nodes)), list(nodes), set()
    while wanted and queue:
        node = queue.pop()
        if id(node) in wanted:
            return True
        if node.creator_node is not None and id(node) not in seen:
            seen.add(id(node))
            queue += node.creator_node.inputs
    return False
