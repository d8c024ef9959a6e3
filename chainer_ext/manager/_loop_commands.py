"""A plain loop as the ``Loop`` that commands act on."""

from __future__ import annotations

from typing import Any, Mapping

from chainer_ext._chainer.conversion import hooks_of
from chainer_ext._engine.engine import Engine, PlannedSave, Restored
from chainer_ext._engine.rewinder import ABANDONED, Rewinder
from chainer_ext._mpi import snapshots
from chainer_ext._state.stateful import Value
from chainer_ext._steering import receivers
from chainer_ext._steering.executor import Steering
from chainer_ext._steering.loop import Origin, Progress
from chainer_ext._steering.snapshot_note import NOTE_KEY
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore
from chainer_ext.manager._loop_state import PlainLoopState


class LoopCommands:
    """Obeys the commands file in the run's folder."""

    def __init__(
        self, run: object, engine: Engine, state: PlainLoopState, store: SnapshotStore
    ) -> None:
        self.subject = run
        self._engine = engine
        self._state = state
        self._store = store
        self._steering: Steering | None = None
        self._saved = ""
        self._length: tuple[float, str] | None = None
        state.more_parts["run/length"] = Value.attribute(self, "_length")
        state.more_parts["run/commands"] = Value(
            lambda: self._steering.state() if self._steering else self._saved,
            lambda saved: setattr(self, "_saved", saved),
        )

    def attach(self) -> None:
        """Join the safe point, after any resume."""
        built_in = receivers.built_in(lambda run: self)
        folder, ranks = self._store.directory, self._engine.ranks
        self._steering = Steering(self, ranks, folder, "commands", built_in)
        self._steering.saved = self._saved
        self._engine.join(self._steering)
        self._engine.notes[NOTE_KEY] = self._steering.note

    def listen(self) -> None:
        """Let the next safe point run the commands that are due."""
        assert self._steering is not None
        self._steering.listen()

    def is_at_length(self) -> bool:
        """Say, on every rank, whether rank 0 has reached the length that ``until`` set."""
        if self._length is None:
            return False
        length, unit = self._length
        ranks = self._engine.ranks
        return bool(ranks.allreduce_max([ranks.rank == 0 and self._state.count(unit) >= length])[0])

    def close(self, error: BaseException | None) -> None:
        """Mark the run as stopped."""
        if self._steering is not None:
            self._steering.close(error)

    def origin(self) -> Origin:
        if self._engine.restored is not None:
            return Origin.RESTORED
        return Origin.NOTHING_FOUND if self._engine.resume_asked else Origin.FRESH

    def restored(self) -> Restored | None:
        return self._engine.restored

    def lineage(self) -> Lineage | None:
        return self._engine.lineage

    def rewinder(self) -> Rewinder:
        engine, state = self._engine, self._state

        def restore(find: snapshots.Find) -> None:
            engine.resume(state, find, engine.allows_pickle, live=True)

        folders = [self._store.directory]
        return Rewinder(engine, state.kind, folders, lambda: self._save(ABANDONED), restore)

    def after_restore(self) -> None:
        restored = self._engine.restored
        assert self._steering is not None and restored is not None
        self._steering.saved, self._length = self._saved, restored.document["run"]["length"]
        self._state.set_clock(restored)

    def ends_epoch(self) -> bool:
        return self._state.ends_epoch()

    def progress(self) -> Progress:
        state = self._state
        return Progress(state.iteration, state.epoch or 0, state.count("epoch"), state.elapsed_time)

    def optimizers(self) -> Mapping[str, Any]:
        return self._state.optimizers()

    def hooks(self, optimizer: object) -> Mapping[str, object]:
        return hooks_of(optimizer)

    def shifters(self, optimizer: object) -> Mapping[str, str]:
        return {}

    def metrics(self) -> Mapping[str, object]:
        return self._state.metrics

    def length(self) -> tuple[float, str] | None:
        return self._length

    def set_length(self, length: int, unit: str) -> str | None:
        self._length = length, unit
        if unit == "epoch" and self._state.epoch is None:
            return (
                "the script tracks no iterator, so the run has no epochs and will not end by this"
            )
        return "the script's own loop may still end the run earlier"

    def stop(self) -> None:
        self._engine.stopping = True

    def snapshot(self) -> None:
        self._save("command")

    def _save(self, reason: str) -> None:
        options = SaveOptions(f"snapshot_iter_{self._state.iteration}")
        self._engine.save(self._state, PlannedSave(self._store, options, reason))
