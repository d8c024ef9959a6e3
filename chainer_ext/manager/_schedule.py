"""Reads the Manager's ``trigger``: any Chainer trigger, or a length of time."""

from __future__ import annotations

import datetime
from typing import Any, Callable

from chainer_ext._run.clocks import SECONDS_IN, Timer, is_positive


def make_trigger(trigger: Any) -> Callable[[Any], bool] | None:
    if trigger is None or callable(trigger):
        return trigger  # type: ignore[no-any-return]
    if isinstance(trigger, datetime.timedelta):
        trigger = trigger.total_seconds(), "second"
    if isinstance(trigger, (tuple, list)) and len(trigger) == 2 and is_positive(trigger[0]):
        period, unit = trigger[0], str(trigger[1])
        unit = unit[:-1] if unit.endswith("s") else unit
        if unit in SECONDS_IN:
            return Timer(period * SECONDS_IN[unit])
        if unit in ("epoch", "iteration"):
            from chainer.training.triggers import IntervalTrigger

            return IntervalTrigger(period, unit)  # type: ignore[no-any-return]
    raise ValueError(
        "trigger must be a Chainer trigger, None, or a positive period with the unit 'iteration', "
        f"'epoch', 'second', 'minute' or 'hour', such as (10, 'minute'); not {trigger!r}."
    )
