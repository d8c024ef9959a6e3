"""The insides of stop triggers: their unsaved state, and the length of the run that they set."""

from __future__ import annotations

from typing import Any

from chainer.iterators import SerialIterator
from chainer.training import StandardUpdater, extensions, triggers

from chainer_ext._chainer import layout
from chainer_ext._chainer.saving import Collector
from chainer_ext._npz.arrays import is_array
from chainer_ext._store.record import PREFIX

STOCK_KEYS = "stop_trigger/"
OUR_KEYS = PREFIX + "early_stopping/"

_STANDARD_EPOCH_DETAIL = StandardUpdater.epoch_detail


def collect(trigger: Any) -> dict[str, Any]:
    """Return the trigger's state by snapshot key. It runs at every iteration, so it is quick."""
    if type(trigger) is triggers.IntervalTrigger:
        return {
            "stop_trigger/previous_iteration": trigger._previous_iteration,
            "stop_trigger/previous_epoch_detail": trigger._previous_epoch_detail,
        }
    values: dict[str, Any] = {}
    if hasattr(trigger, "serialize"):
        trigger.serialize(Collector(values, STOCK_KEYS))
    if isinstance(trigger, triggers.EarlyStoppingTrigger):
        serialize_early_stopping(trigger, Collector(values, OUR_KEYS))
    return {key: value.copy() if is_array(value) else value for key, value in values.items()}


def passes_quietly(trigger: Any, updater: Any) -> bool:
    """If an interval is short of its first period, do what asking it would, in half the time."""
    if type(trigger) is not triggers.IntervalTrigger:
        return False
    period, iteration = trigger.period, updater.iteration
    with_epochs = trigger.unit == "epoch"
    previous = trigger._previous_epoch_detail if with_epochs else trigger._previous_iteration
    is_standard = getattr(type(updater), "epoch_detail", None) is _STANDARD_EPOCH_DETAIL
    if is_standard and type(iterator := updater._iterators["main"]) is SerialIterator:
        # Chainer would go through five properties.
        position, whole, _, order = iterator._state
        epoch = whole + position / len(iterator.dataset if order is None else order)
    else:
        epoch = getattr(updater, "epoch_detail", None)
    if epoch is None or not 0 <= previous <= (epoch if with_epochs else iteration) < period:
        return False
    if with_epochs:
        trigger.count = 0.0
    trigger._previous_iteration, trigger._previous_epoch_detail = iteration, epoch
    return True


def serialize_early_stopping(trigger: Any, serializer: Any) -> None:
    """Stand in for the ``serialize`` that ``EarlyStoppingTrigger`` lacks."""
    trigger.count = serializer("count", trigger.count)
    trigger.best = serializer("best", trigger.best)
    trigger._summary.serialize(serializer["summary"])
    for name in ("_max_trigger", "_interval_trigger"):
        if hasattr(getattr(trigger, name), "serialize"):
            getattr(trigger, name).serialize(serializer[name])


def after_load(trigger: Any) -> None:
    # The saved moment to fire is the old period, which would override a longer one.
    if isinstance(trigger, triggers.TimeTrigger):
        trigger._next_time = trigger._period


def start_from_now(trigger: Any, trainer: Any) -> None:
    """Keep a trigger that was not saved from firing at once for the time before a resume."""
    if isinstance(trigger, (triggers.IntervalTrigger, triggers.ManualScheduleTrigger)):
        trigger._previous_iteration = trainer.updater.iteration
        trigger._previous_epoch_detail = getattr(trainer.updater, "epoch_detail", 0.0)
    elif isinstance(trigger, triggers.BestValueTrigger):
        start_from_now(trigger._interval_trigger, trainer)
    elif isinstance(trigger, triggers.TimeTrigger):
        trigger._next_time = layout.elapsed_time(trainer) + trigger._period


def length_of(trigger: Any) -> tuple[float, str] | None:
    """Return the period and unit that end the run, if the trigger has them."""
    interval = _interval(trigger)
    return None if interval is None else (interval.period, interval.unit)


def set_length(trainer: Any, trigger: Any, length: float, unit: str) -> None:
    interval = _interval(trigger)
    if interval is None:
        return
    interval.period, interval.unit = length, unit
    for entry in layout.extension_entries(trainer).values():
        if isinstance(entry.extension, extensions.ProgressBar):  # It asks for the length once.
            entry.extension._pbar.training_length = entry.extension._pbar.status_template = None


def has_reached(updater: Any, length: float, unit: str) -> bool:
    return bool((updater.iteration if unit == "iteration" else updater.epoch_detail) >= length)


def _interval(trigger: Any) -> Any:
    if isinstance(trigger, triggers.EarlyStoppingTrigger):
        trigger = trigger._max_trigger
    return trigger if isinstance(trigger, triggers.IntervalTrigger) else None
