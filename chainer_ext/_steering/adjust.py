"""The ``set`` command. It checks the whole request first, so it changes all values or none."""

from __future__ import annotations

import math
import numbers
from typing import Any, Mapping, MutableMapping, Protocol

import six

from chainer_ext._engine.loop import Loop
from chainer_ext._steering.command import CommandError, did_you_mean, fold, near_match
from chainer_ext._steering.parse import values

_FIELDS = ("optimizer", "target", "hyperparam")
_RATES = ("lr", "alpha", "learning_rate", "learningrate", "rate")
# Chainer's optimizers divide by 1 - beta, and lay out their state by these switches.
_BELOW_ONE = ("beta", "beta1", "beta2")
_FIXED = ("amsgrad", "adabound")
_FLOAT32_RANGE = 1.5e-45, 3.4e38


class Optimizer(Protocol):
    """What ``set`` changes: a Chainer optimizer, or any object with a dict named ``hyperparam``."""

    hyperparam: Any


class _Hook:
    """An optimizer's hook as a target of ``set``. Its public numbers are its hyperparameters."""

    def __init__(self, hook: object) -> None:
        self.kind = type(hook).__name__
        self.hyperparam = vars(hook)


class _Group(_Hook):
    """One of a PyTorch optimizer's ``param_groups`` as a target of ``set``."""

    def __init__(self, group: dict[str, Any]) -> None:
        self.kind, self.hyperparam = "parameter group", group


def targets(loop: Loop) -> dict[str, Optimizer]:
    """All that ``set`` can change: the optimizers, and their hooks as in ``main.WeightDecay``."""
    optimizers = loop.optimizers()
    hooks: dict[str, Optimizer] = {
        f"{owner}.{name}": _Hook(hook)
        for owner, optimizer in optimizers.items()
        for name, hook in loop.state.hooks(optimizer).items()
    }
    for owner, optimizer in optimizers.items():
        if len(groups := _groups(optimizer)) > 1:
            hooks.update((f"{owner}.group{n}", _Group(it)) for n, it in enumerate(groups))
    return {**{name: hook for name, hook in hooks.items() if current(hook)}, **optimizers}


def current(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's hyperparameters; none if it has no ``hyperparam``.

    Those of PyTorch's are the numbers on which all its ``param_groups`` agree.
    """
    if groups := _groups(optimizer):
        first, *others = (current(_Group(group)) for group in groups)
        return {key: it for key, it in first.items() if all(o.get(key) == it for o in others)}
    hyperparam = getattr(optimizer, "hyperparam", None)
    if hyperparam is None:
        return {}
    if isinstance(optimizer, _Hook):
        public = {key: value for key, value in hyperparam.items() if not key.startswith("_")}
        return {key: value for key, value in public.items() if isinstance(value, numbers.Real)}
    return dict(hyperparam if isinstance(hyperparam, Mapping) else hyperparam.get_dict())


def write(optimizer: Optimizer, key: str, value: object) -> None:
    """Sets one hyperparameter."""
    for settings in _groups(optimizer) or [optimizer.hyperparam]:
        if isinstance(settings, MutableMapping):
            settings[key] = value
        else:
            setattr(settings, key, value)


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """An optimizer's name and hyperparameters, as a response gives them."""
    return {"optimizer": _kind(optimizer), "hyperparam": current(optimizer)}


def adjust(loop: Loop, body: object) -> dict[str, Any]:
    """Carries out a request, and returns the response's body."""
    optimizers = targets(loop)
    changes, ignored = plan(loop, body)
    answers: dict[str, dict[str, Any]] = {}
    notes = []
    for target, wanted in six.iteritems(changes):
        optimizer = optimizers[target]
        before = current(optimizer)
        for key, value in six.iteritems(wanted):
            write(optimizer, key, value)
            if note := loop.note_set(optimizer, key, before[key], value):
                notes.append(note)
        answers[target] = describe(optimizer)
    answer: dict[str, Any] = {"targets": answers}
    if len(answers) == 1:
        target, answer = answers.popitem()
        if list(loop.optimizers()) != [target]:
            answer["target"] = target
    if ignored:
        answer["ignored"] = ignored
    if notes:
        answer["note"] = "; ".join(notes)
    return answer


def resolve(loop: Loop, body: object) -> dict[str, object]:
    """The values that a request would set now, as in ``{"lr": 0.05, "gen.alpha": 0.001}``.

    Raises:
        CommandError: It cannot be carried out.
    """
    names = list(loop.optimizers())
    default = names[0] if len(names) == 1 else "main"
    return {
        key if target == default else f"{target}.{key}": value
        for target, wanted in plan(loop, body)[0].items()
        for key, value in wanted.items()
    }


def require_change(loop: Loop, body: object) -> None:
    """Refuses a request for the values that are set already, unless it is in ChainerUI's form.

    Call it just before a new command runs, and not for a decision that is applied again.

    Raises:
        CommandError: It would change nothing, or cannot be carried out.
    """
    optimizers, same = targets(loop), []
    for target, wanted in plan(loop, body)[0].items():
        known = current(optimizers[target])
        if any(value != known[key] for key, value in wanted.items()):
            return
        same += [f"{key} is {value} already" for key, value in wanted.items()]
    if "optimizer" not in _fields(body):
        raise CommandError(f"this changes nothing: {', '.join(same) or 'no value is given'}")


def plan(loop: Loop, body: object) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Checks a request, and changes nothing.

    Returns:
        The new values by optimizer, and the keys that would be ignored.

    Raises:
        CommandError: It cannot be carried out.
    """
    fields, optimizers = _fields(body), targets(loop)
    changes: dict[str, dict[str, Any]] = {}
    unknown: dict[str, tuple[str, Optimizer]] = {}
    if not fields["hyperparam"]:
        target = _target(optimizers, fields.get("target"), fields.get("optimizer"))
        known = current(optimizers[target])
        raise CommandError(f"no hyperparameter is given: there are {', '.join(sorted(known))}")
    for typed, value in six.iteritems(fields["hyperparam"]):
        prefix, _, word = str(typed).strip().rpartition(".")
        target = _target(optimizers, prefix or fields.get("target"), fields.get("optimizer"))
        known = current(optimizers[target])
        if getattr(optimizers[target], "hyperparam", {}) is None:
            raise CommandError(f"{_kind(optimizers[target])} cannot be set: its hyperparam is None")
        scales = word.endswith("*")
        word = word[:-1] if scales else word
        key = _spelling(word, known)
        if key is not None:
            wanted = changes.setdefault(target, {})
            if value is not None and key in wanted:
                raise CommandError(f"{key} is set twice")
            if value is not None:
                value = _scaled(key, value, known[key]) if scales else value
                wanted[key] = _checked(key, value, known[key], optimizers[target])
        elif value is not None or not (changes or unknown):
            # If `epoch=3` were only ignored, the other values would be set too early.
            values.refuse_schedule_in({word: value})
            unknown[typed] = word, optimizers[target]
    ignored = [typed for typed in unknown if fields["hyperparam"][typed] is not None]
    # ChainerUI names the optimizer, and expects unknown keys to be skipped.
    if not changes or (ignored and not ("optimizer" in fields and any(changes.values()))):
        raise CommandError(_no_such_key(*unknown[(ignored or list(unknown))[0]]))
    return changes, ignored


def _groups(optimizer: object) -> list[dict[str, Any]]:
    return [] if hasattr(optimizer, "hyperparam") else getattr(optimizer, "param_groups", [])


def _kind(optimizer: Optimizer) -> str:
    if isinstance(optimizer, _Hook):
        return optimizer.kind
    return str(optimizer.__class__.__name__)  # Unlike type(), this sees through a mock or a proxy.


def _fields(body: object) -> dict[str, Any]:
    example = 'the body must be like {"hyperparam": {"lr": 0.01}}'
    if not isinstance(body, Mapping):
        raise CommandError(f"{example}, not {values.quote(body)}")
    fields = {fold(str(key)): value for key, value in six.iteritems(body)}
    for key in fields.keys() - set(_FIELDS):
        if near_match(key, _FIELDS, 0.75):
            hint = did_you_mean(key, _FIELDS)
            raise CommandError(f"the body has the unknown key {values.quote(key)}{hint}")
    if not isinstance(fields.get("hyperparam"), Mapping):
        raise CommandError(f"{example}, not {values.quote(body)}")
    values.refuse_schedule_in({key: fields[key] for key in fields.keys() - set(_FIELDS)})
    return fields


def _spelling(word: str, known: Mapping[str, Any]) -> str | None:
    same = [word] if word in known else [key for key in known if fold(key) == fold(word)]
    return same[0] if len(same) == 1 else None


def _target(optimizers: Mapping[str, Optimizer], target: object, kind: object) -> str:
    if not optimizers:
        raise CommandError("this run has no optimizer to adjust")
    listed = ", ".join(f"{name} ({_kind(o)})" for name, o in six.iteritems(optimizers))
    names = [name for name, one in optimizers.items() if not isinstance(one, _Hook)]
    if target:
        word = str(target).strip()
        found = _spelling(word, optimizers) or _hook_named(word, optimizers)
        if found is None:
            hint = did_you_mean(str(target), optimizers)
            raise CommandError(
                f"no optimizer is named {values.quote(target)}: it has {listed}{hint}"
            )
        names = [found]
    if kind:
        names = [n for n in names if fold(_kind(optimizers[n])) == fold(str(kind))]
        if not names:
            raise CommandError(f"the optimizer is not {values.quote(kind)}: the run has {listed}")
    if "main" in names or len(names) == 1:
        return "main" if "main" in names else names[0]
    raise CommandError(
        f'the run has the optimizers {listed}: pick one with "target", or as in '
        f"set {names[0]}.KEY=VALUE"
    )


def _hook_named(word: str, targets: Mapping[str, Optimizer]) -> str | None:
    """The hook that ``WeightDecay`` stands for: the main optimizer's, or else the only one."""
    hooks = [name for name, target in targets.items() if isinstance(target, _Hook)]
    same = [name for name in hooks if fold(name).endswith(f".{fold(word)}")]
    same = [name for name in same if name.startswith("main.")] or same
    if len(same) > 1:
        raise CommandError(f"several optimizers have that hook: pick one of {', '.join(same)}")
    return same[0] if same else None


def _no_such_key(word: str, optimizer: Optimizer) -> str:
    known = current(optimizer)
    if word not in known and any(word in current(_Group(it)) for it in _groups(optimizer)):
        return f"the parameter groups differ in {word}: pick one, as in set group0.{word}=VALUE"
    rate = next((key for key in _RATES if key in known), None)
    hint = f"; its rate is {rate}" if rate and word.lower() in _RATES else did_you_mean(word, known)
    return (
        f"{_kind(optimizer)} has no hyperparameter {values.quote(word)}: "
        f"it has {', '.join(sorted(known)) or 'none'}{hint}"
    )


def _scaled(key: str, typed: object, old: Any) -> float:
    """The value that ``set KEY*=FACTOR`` asks for."""
    if not _is_number(old):
        raise CommandError(f"{key} is {values.quote(old)}, which cannot be scaled")
    factor: Any = values.number(typed) if isinstance(typed, six.string_types) else typed
    if not _is_number(factor) or not abs(factor) <= _FLOAT32_RANGE[1]:
        raise CommandError(f"{key} must be scaled by a finite number, not {values.quote(typed)}")
    return float(old) * float(factor)


def _is_number(value: object) -> bool:
    is_switch = type(value).__name__ in ("bool", "bool_")
    return hasattr(value, "__float__") and not is_switch and getattr(value, "ndim", 0) == 0


def _checked(key: str, typed: Any, old: Any, optimizer: Optimizer) -> Any:
    shown = values.quote(typed)
    if isinstance(old, bool) or type(old).__name__ in ("bool", "bool_"):
        switch = {"true": True, "false": False}.get(str(typed).strip().lower())
        if switch is None:
            raise CommandError(f"{key} must be true or false, not {shown}")
        if key in _FIXED and switch != old:
            raise CommandError(f"{key} cannot change during a run: the optimizer's state needs it")
        return switch
    if isinstance(old, six.string_types):
        if not isinstance(typed, six.string_types):
            raise CommandError(f"{key} must be text, not {shown}")
        return typed
    if old is not None and (not hasattr(old, "__float__") or getattr(old, "ndim", 0) > 0):
        raise CommandError(f"{key} is a {type(old).__name__}, which a command cannot set")
    value: Any = values.number(typed) if isinstance(typed, six.string_types) else typed
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        comma = isinstance(typed, six.string_types) and "," in typed
        hint = " (write a decimal point, and no separators)" if comma else ""
        raise CommandError(f"{key} must be a number, not {shown}{hint}")
    if not abs(value) <= _FLOAT32_RANGE[1]:
        raise CommandError(f"{key} must be a finite number, not {shown}")
    if value < 0 and (old is None or old >= 0):
        raise CommandError(f"{key} must not be negative, and {shown} is")
    if key in _BELOW_ONE and value >= 1 and old is not None and old < 1:
        raise CommandError(f"{key} must be below 1, not {shown}")
    if key == "gamma" and value < _FLOAT32_RANGE[0] and current(optimizer).get("adabound"):
        raise CommandError(f"gamma must be above 0, not {shown}")
    if key == "eps" and value and _underflows(value, old, optimizer):
        raise CommandError(f"eps={shown} is too small for the type of the parameters")
    whole = isinstance(old, six.integer_types) and value == math.floor(value) and value < 2**31
    return int(value) if whole else float(value)


def _underflows(value: float, old: Any, optimizer: Optimizer) -> bool:
    """Chainer raises in mid-update if ``eps`` rounds to zero."""
    if value < _FLOAT32_RANGE[0]:
        return True
    params: Any = getattr(getattr(optimizer, "target", None), "params", tuple)()
    types = {param.dtype.type for param in params if param.array is not None}
    return value < 1 and any(kind(value) == 0 != kind(old or 1) for kind in types)
