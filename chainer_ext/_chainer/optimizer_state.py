"""What Chainer's optimizers, and ChainerMN's, keep in private attributes and never save."""

from __future__ import annotations

from typing import Any, Mapping

import chainer

from chainer_ext._chainer import layout
from chainer_ext._npz.errors import SnapshotError


def capture(optimizer: Any) -> dict[str, Any]:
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


def check(optimizer: Any, state: Mapping[str, Any], name: str, file: str) -> None:
    now = type(layout.unwrap(optimizer)).__name__
    if state["class"] != now:
        raise SnapshotError(
            f"{file} does not fit: optimizer {name!r} is {state['class']} in the file and {now} "
            "here. To change it, start a new run and load only the model with load_npz."
        )


def restore(optimizer: Any, state: Mapping[str, Any]) -> None:
    """Call this after the load. An empty ``state`` stands for a stock snapshot."""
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
