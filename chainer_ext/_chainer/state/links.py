"""What Chainer's links carry from one iteration to the next, and leave out of their files."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import chainer
from chainer.link_hooks import SpectralNormalization

from chainer_ext._state.stateful import Loading, Stateful
from chainer_ext._store import tree


class LinkState(Stateful):
    """Restore it after the links' own keys, and before the generators, as it draws numbers."""

    def __init__(self, models: Mapping[str, chainer.Link]) -> None:
        self._models = models

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        return {name: _capture(model) for name, model in self._models.items()}

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is not None:
            before = self.capture({})
            loading.undo.push(lambda kind, *_: self.apply(before) if kind else None)
            self.apply(saved)

    def apply(self, saved: Mapping[str, Any]) -> None:
        """Give the links the state that `capture` returned."""
        for name, model in self._models.items():
            _restore(model, saved.get(name, {}))


def _capture(model: Any) -> dict[str, Any]:
    """Return the state of the links inside ``model`` that have any, by path."""
    states = {}
    for path, link in model.namedlinks():
        state = {"recurrent": _recurrent(link), "spectral": _spectral(link)}
        # A variable's rank outlasts its graph, and decides the order in which gradients are summed.
        if ranks := {n: rank for n in state["recurrent"] if (rank := getattr(link, n).rank)}:
            state["ranks"] = ranks
        if any(state.values()):
            states[path] = state
    return states


def _restore(model: Any, states: Mapping[str, Any]) -> None:
    for path, link in model.namedlinks():
        state = states.get(path, {"recurrent": {}, "spectral": {}})
        if hasattr(link, "reset_state"):
            # A pass that the script made to find the shapes may have left a state behind.
            for name, array in {**dict.fromkeys(_recurrent(link)), **state["recurrent"]}.items():
                variable = None if array is None else chainer.Variable(link.device.send(array))
                if variable is not None:
                    variable.node._rank = state.get("ranks", {}).get(name, 0)
                setattr(link, name, variable)
        for hook in _spectral_hooks(link):
            # On a link of unknown shape, the hook has not yet made what the file holds for it.
            if not hook._initialized and hook.name in state["spectral"]:
                vector, gamma = state["spectral"][hook.name]
                hook._prepare_parameters(link)
                setattr(link, hook.vector_name, link.device.send(vector))
                if hook.use_gamma and gamma is not None:
                    link.gamma.array = link.device.send(gamma)


def _recurrent(link: Any) -> dict[str, Any]:
    if not hasattr(link, "reset_state"):
        return {}
    return {
        name: chainer.backend.from_chx(value.array)
        for name, value in vars(link).items()
        if type(value) is chainer.Variable
    }


def _spectral(link: Any) -> dict[str, Any]:
    return {
        hook.name: (
            chainer.backend.from_chx(getattr(link, hook.vector_name)),
            chainer.backend.from_chx(link.gamma.array) if hook.use_gamma else None,
        )
        for hook in _spectral_hooks(link)
        if hook._initialized
    }


def _spectral_hooks(link: Any) -> Iterator[Any]:
    for hook in (link._local_link_hooks or {}).values():
        if isinstance(hook, SpectralNormalization):
            yield hook
