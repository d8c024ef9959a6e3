"""The part of ``chainer-ext check`` that takes part in the training.

After each iteration it adds a hash of all state to the trace. Then it saves, goes back or ends the
process, as the plan says.
"""

from __future__ import annotations

import os

from chainer_ext._check import digests, shortcuts, trace, variables
from chainer_ext._check.plan import REACHED, UNMANAGED, Plan
from chainer_ext._engine import member
from chainer_ext._engine.checkpointer import Save
from chainer_ext._engine.engine import Engine
from chainer_ext._engine.resuming import GapError
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore


class Probe(member.Member):
    """Follows one rank's run. Make it once the run has begun."""

    order = member.AFTER_SNAPSHOTS

    def __init__(self, engine: Engine, plan: Plan) -> None:
        loop, saves = engine.loop, any(it.saves_last for it in engine.checkpointers)
        if not (saves or engine.request):
            trace.finish(UNMANAGED)
        start = loop.progress().iteration if plan.start is None else plan.start
        self._engine, self._plan, self._last = engine, plan, start + plan.iterations
        self._shortcuts = shortcuts.for_loop(loop, plan, start)
        self._for_loops = variables.ForLoops()
        self._kept = SnapshotStore(os.path.join(plan.folder, "rollback"))
        self._roll_back_at = plan.roll_back_at
        self._traced: int | None = None
        trace.write(
            kind=loop.kind,
            unit=loop.unit,
            resume_asked=bool(engine.request),
            restored=engine.restored.record.iteration if engine.restored else None,
            saves=saves,
            extensions=self._shortcuts.extensions,
            obstacle=loop.obstacle_to_rollback(),
        )

    def poll(self) -> int:
        return 1

    def handle(self, request: int) -> None:
        engine, plan = self._engine, self._plan
        iteration = engine.loop.progress().iteration
        if engine.loop.is_evaluating():
            self._shortcuts.during_evaluation()
        if iteration == self._traced:  # A hooked loop has several safe points in a step.
            return
        if iteration - 1 == self._traced:
            self._shortcuts.after_step(iteration)
        self._traced = iteration
        self._trace(iteration)
        if iteration == plan.keep_at:
            os.makedirs(self._kept.directory, exist_ok=True)
            engine.save(Save(self._kept, SaveOptions("snapshot.npz"), "check"))
        if iteration == plan.stop:
            for checkpointer in engine.checkpointers:
                checkpointer.save_last("SIGTERM")
            trace.finish(REACHED)
        elif iteration == self._roll_back_at:
            self._roll_back()
        elif iteration >= self._last:
            trace.finish(REACHED)

    def after_rollback(self) -> None:
        # Ours bypasses the commands' journal, which would then not apply its decisions again.
        trace.write(obstacle="the script went back by itself, as on_nan does")
        if self._traced is not None:  # The same iterations would now come with other values.
            trace.finish(REACHED)

    def end(self, outcome: str) -> None:
        trace.finish(outcome)

    def _trace(self, iteration: int) -> None:
        loop, taken = self._engine.loop, self._shortcuts
        groups, unstored = digests.of_loop(loop)
        groups["variables"] = dict(variables.hashes())
        groups["loops"] = dict(self._for_loops.rounds_left()) if loop.kind == "run" else {}
        groups["draws"] = taken.draws
        trace.write(
            iteration=iteration,
            epoch=loop.progress().epoch if loop.has_epochs() else None,
            has_graph=self._engine.has_graph,
            groups=groups,
            unstored=unstored,
            fired=taken.fired,
            failed=taken.failed,
        )
        taken.fired, taken.draws = [], {}

    def _roll_back(self) -> None:
        self._roll_back_at = self._traced = None
        trace.write(rollback=True)
        candidates = self._kept.newest_first()
        if self._engine.ranks.broadcast(not candidates):
            raise FileNotFoundError(f"{self._kept.directory} has no snapshot to go back to.")
        try:
            self._engine.restore_live(candidates)
        except GapError as error:
            trace.write(obstacle=f"it is refused, as no snapshot holds {error.places}")
            trace.finish(REACHED)
        self._engine.after_rollback()
