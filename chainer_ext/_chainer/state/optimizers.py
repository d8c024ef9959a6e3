"""What Chainer's optimizers, and ChainerMN's, keep in private attributes and never save."""

from __future__ import annotations

from typing import Any, Mapping

import chainer

from chainer_ext._chainer import layout
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._state.stateful import Loading, Stateful, missing_object
from chainer_ext._store import tree


class OptimizerState(Stateful):
    """Restore it after the optimizers' own keys.

    Args:
        needs_all: Refuse a snapshot that has more optimizers than these.
    """

    def __init__(self, optimizers: Mapping[str, chainer.Optimizer], *, needs_all: bool) -> None:
        self._optimizers = optimizers
        self._needs_all = needs_all

    def capture(self, arrays: tree.Arrays) -> dict[str, Any]:
        return {name: _capture(optimizer) for name, optimizer in self._optimizers.items()}

    def check(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if saved is None:
            return
        file = loading.source.name
        if self._needs_all and saved.keys() != self._optimizers.keys():
            raise SnapshotError(
                f"{file} does not fit: it has the optimizers {sorted(saved)}, and this trainer "
                f"{sorted(self._optimizers)}."
            )
        for name, optimizer in self._optimizers.items():
            if name not in saved:
                raise missing_object(file, name)
            was, now = saved[name]["class"], type(layout.unwrap(optimizer)).__name__
            if was != now:
                raise SnapshotError(
                    f"{file} does not fit: optimizer {name!r} is {was} in the file and {now} "
                    "here. To change it, start a new run and load only the model with load_npz."
                )

    def restore(self, saved: Mapping[str, Any] | None, loading: Loading) -> None:
        if loading.live and saved:
            for name, optimizer in self._optimizers.items():
                _forget_later_state(optimizer, saved[name])
        self.apply(saved)

    def apply(self, saved: Mapping[str, Any] | None) -> None:
        """Give the optimizers the state that `capture` returned."""
        for name, optimizer in self._optimizers.items():
            _restore(optimizer, saved[name] if saved else {})


def _capture(optimizer: Any) -> dict[str, Any]:
    actual = layout.unwrap(optimizer)
    state: dict[str, Any] = {"class": type(actual).__name__}
    if getattr(actual, "_loss_scaling_is_dynamic", False):
        state["loss_scale"] = actual._loss_scale, actual._loss_scaling_isnan_ever
    if "target_params" in vars(optimizer):
        state["broadcast_due"] = optimizer.target_params != [
            (name, param.array is not None)
            for name, param in sorted(optimizer.target.namedparams(), key=lambda item: item[0])
        ]
    state["fp32"] = {
        prefix: rule._fp32_param.array
        for prefix, _, rule in layout.update_rules(optimizer)
        if rule._fp32_param is not None and rule._fp32_param.array is not None
    }
    state["beta_power"] = {  # MSVAG's
        prefix: rule.beta_power
        for prefix, _, rule in layout.update_rules(optimizer)
        if hasattr(rule, "beta_power")
    }
    return state


def _forget_later_state(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Drop what a running optimizer has made since the snapshot."""
    if state.get("broadcast_due"):
        optimizer.target_params[:] = []
    for prefix, _, rule in layout.update_rules(optimizer):
        if prefix not in state["fp32"]:
            rule._fp32_param = None


def _restore(optimizer: Any, state: Mapping[str, Any]) -> None:
    """An empty ``state`` stands for a snapshot of stock Chainer's."""
    actual = layout.unwrap(optimizer)
    if "loss_scale" in state and actual._loss_scaling_is_dynamic:
        actual._loss_scale, actual._loss_scaling_isnan_ever = state["loss_scale"]
    # ChainerMN spends the first update after any change of the model on a broadcast.
    if "target_params" in vars(optimizer) and not state.get("broadcast_due"):
        optimizer.is_changed(optimizer.target)
    masters = state.get("fp32", {})
    for prefix, param, rule in layout.update_rules(optimizer):
        if prefix in state.get("beta_power", ()):
            rule.beta_power = state["beta_power"][prefix]
        if prefix in masters and rule._use_fp32_update:
            rule._fp32_param = chainer.Parameter(
                param.device.send(masters[prefix]), name=param.name
            )
