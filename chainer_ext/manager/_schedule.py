"""Reads the Manager's ``trigger``: ``"auto"``, any Chainer trigger, or a length of time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Callable

from chainer_ext._engine.clocks import Timer, count_and_unit, timer_for

if TYPE_CHECKING:
    from chainer.training import Trainer

Trigger = Callable[["Trainer"], bool]


def make_trigger(trigger: object) -> Trigger | Timer | None:
    if trigger is None or callable(trigger):
        return trigger
    timer = timer_for(trigger)
    if timer is not None:
        return timer
    period, unit = count_and_unit(trigger)
    if unit in ("epoch", "iteration"):
        from chainer.training.triggers import IntervalTrigger

        return IntervalTrigger(period, unit)
    raise ValueError(
        "trigger must be a Chainer trigger, None, or a positive period with the unit 'iteration', "
        f"'epoch', 'second', 'minute' or 'hour', such as (10, 'minute'); not {trigger!r}. "
        "The default is 'auto'."
    )
