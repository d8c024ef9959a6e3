"""Prepares the checked script's process, before the script's first line."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING, Any

from chainer_ext._attach.imports import after_import
from chainer_ext._check import file_calls, trace
from chainer_ext._check.overlay import Overlay
from chainer_ext._check.plan import UNMANAGED, Plan
from chainer_ext._fs import scratch

if TYPE_CHECKING:
    from chainer_ext._engine.engine import Engine


def enter() -> None:
    """Protect the user's files, and wait for the script's first training."""
    plan = Plan.from_environment()
    file_calls.redirect(Overlay(os.environ[scratch.VARIABLE], plan.folder, plan.began))
    first = _FirstTraining(plan)
    after_import("chainer_ext._engine.engine", lambda module: first.wrap_engine(module.Engine))
    after_import("chainer.training.trainer", lambda module: first.wrap_trainer(module.Trainer))


class _FirstTraining:
    """Gives the first training a probe, and ends the process however that training ends."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._engine: Engine | None = None

    def wrap_engine(self, engine_class: Any) -> None:
        begin, leave = engine_class.begin, engine_class.leave

        def begin_with_probe(engine: Engine, *args: Any, **kwargs: Any) -> None:
            from chainer_ext._check.probe import Probe  # It imports the engine.

            begin(engine, *args, **kwargs)
            if self._engine is None and engine.loop.is_checkable():
                self._engine = engine
                engine.join(Probe(engine, self._plan))

        def leave_process(engine: Engine, error: BaseException | None = None) -> None:
            # A training that ends well never gets here, as its probe ends the process.
            if engine is self._engine or (self._engine is None and error is not None):
                trace.fail(error)
            leave(engine, error)

        engine_class.begin, engine_class.leave = begin_with_probe, leave_process

    def wrap_trainer(self, trainer_class: Any) -> None:
        run = trainer_class.run

        @functools.wraps(run)
        def run_and_leave(trainer: Any, *args: Any, **kwargs: Any) -> None:
            from chainer_ext._chainer import layout  # It imports Chainer.

            trainer.out = scratch.redirect(trainer.out)
            if self._engine is not None:  # This trainer is part of a step of the checked one.
                run(trainer, *args, **kwargs)
                return
            extensions = [entry.extension for entry in layout.extension_entries(trainer).values()]
            if "_chainer_ext_adapter" in vars(trainer) or any(map(layout.is_ours, extensions)):
                try:
                    run(trainer, *args, **kwargs)
                except BaseException as error:
                    trace.fail(error)
            trace.finish(UNMANAGED)

        trainer_class.run = run_and_leave
