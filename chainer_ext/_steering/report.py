"""Collects the progress, hyperparameters and metrics that go into the heartbeat."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from typing import Any

from chainer_ext._engine.loop import Loop, Progress
from chainer_ext._steering import adjust
from chainer_ext._steering.command import to_json

_SAMPLES = 300


class Reporter:
    """Describes a loop, and estimates its time left from its pace over the last few minutes."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._samples: deque[tuple[float, Progress]] = deque(maxlen=_SAMPLES)

    def __call__(self) -> dict[str, Any]:
        """JSON data for the heartbeat."""
        progress, length = self._loop.progress(), self._loop.length()
        self._samples.append((time.monotonic(), progress))
        report = {**progress._asdict(), "length": None, "seconds_left": None}
        if length is not None:
            count, unit = length
            report["length"] = {"key": unit, "value": count}
            field = "iteration" if unit == "iteration" else "epoch_detail"
            (began, first), (now, _) = self._samples[0], self._samples[-1]
            done = getattr(progress, field)
            gained = done - getattr(first, field)
            if gained > 0:
                report["seconds_left"] = max(count - done, 0) * (now - began) / gained
        # These are the user's objects, and a status line is not worth a crash.
        with contextlib.suppress(Exception):
            optimizers = self._loop.optimizers().items()
            report["hyperparams"] = to_json({n: adjust.describe(o) for n, o in optimizers})
        with contextlib.suppress(Exception):
            report["metrics"] = {
                key: to_json(float(scalar))
                for key, value in self._loop.metrics().items()
                for scalar in [getattr(value, "array", value)]
                if hasattr(scalar, "__float__") and getattr(scalar, "ndim", 0) == 0
            }
        return dict(to_json(report))
