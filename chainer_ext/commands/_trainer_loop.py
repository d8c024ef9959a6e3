"""A Trainer as the loop that commands act on."""

from __future__ import annotations

import os
from typing import Any, Mapping

import chainer

from chainer_ext._chainer import layout, stop_triggers
from chainer_ext._chainer.adapter import TrainerAdapter
from chainer_ext._chainer.conversion import hooks_of
from chainer_ext._engine.engine import PlannedSave, Restored
from chainer_ext._engine.rewinder import ABANDONED, Rewinder
from chainer_ext._steering.command import CommandError
from chainer_ext._steering.loop import Origin, Progress
from chainer_ext._store.catalog import OLDER
from chainer_ext._store.lineage import Lineage
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore


class TrainerLoop:
    """Implements ``Loop`` for a Trainer, or for a stand-in with a mock updater."""

    def __init__(self, trainer: chainer.training.Trainer) -> None:
        self.subject = trainer
        self.adapter = TrainerAdapter.of(trainer)
        self.was_loaded = False
        self._real = layout.is_real(trainer)

    def origin(self) -> Origin:
        restored = self.adapter.engine.restored
        if restored is not None and restored.record.reason != "stock":
            return Origin.RESTORED
        if restored is not None or self.was_loaded or self.progress().iteration > 0:
            return Origin.LOADED
        return Origin.NOTHING_FOUND if self.adapter.engine.resume_asked else Origin.FRESH

    def restored(self) -> Restored | None:
        return self.adapter.engine.restored

    def lineage(self) -> Lineage | None:
        return self.adapter.engine.lineage

    def rewinder(self) -> Rewinder:
        rewinder = self.adapter.rewinder(lambda: self._save(ABANDONED))
        if rewinder is None:
            raise CommandError("a rollback works only inside trainer.run()")
        return rewinder

    def after_restore(self) -> None:
        """The extension's ``serialize`` has set ``Steering.saved`` already."""

    def ends_epoch(self) -> bool:
        updater = self.subject.updater
        return updater.iteration == 0 or bool(getattr(updater, "is_new_epoch", False))

    def has_finite_weights(self) -> bool:
        """Whether no parameter holds a NaN or an infinity. It reads them all."""
        for param in layout.parameters(self.subject):
            if param.array is not None:
                with chainer.using_device(param.device):
                    finite = param.device.xp.isfinite(param.array).all()
                if not finite:
                    return False
        return True

    def progress(self) -> Progress:
        trainer, updater = self.subject, self.subject.updater
        # An updater of the user's own need not count epochs.
        epoch = int(getattr(updater, "epoch", None) or 0)
        detail = float(getattr(updater, "epoch_detail", None) or epoch)
        elapsed = layout.elapsed_time(trainer) if self._real else float(trainer.elapsed_time)
        return Progress(int(updater.iteration), epoch, detail, elapsed)

    def optimizers(self) -> Mapping[str, Any]:
        updater = self.subject.updater
        found = getattr(updater, "get_all_optimizers", lambda: None)()
        if not isinstance(found, Mapping):
            found = {"main": updater.get_optimizer("main")}
        return {name: layout.unwrap(optimizer) for name, optimizer in found.items()}

    def hooks(self, optimizer: object) -> Mapping[str, object]:
        return hooks_of(optimizer)

    def shifters(self, optimizer: Any) -> Mapping[str, str]:
        return layout.shifters(self.subject, optimizer)

    def metrics(self) -> Mapping[str, Any]:
        return getattr(self.subject, "observation", {})

    def length(self) -> tuple[float, str] | None:
        return (
            stop_triggers.length_of(self.subject.stop_trigger) or self.adapter.stop_condition.length
        )

    def set_length(self, length: int, unit: str) -> str | None:
        return self.adapter.stop_condition.set_length(length, unit)

    def stop(self) -> None:
        self.adapter.engine.stopping = True

    def snapshot(self) -> None:
        self._save("command")

    def save_start(self) -> None:
        """Give ``on_nan`` a snapshot to go back to, as a run may diverge before its first save.

        It goes into ``older``, where a resume does not look: it holds no training.
        """
        if self.adapter.engine.rollback_saves:  # Otherwise the script has asked for no snapshots.
            self._save("start", os.path.join(self.subject.out, OLDER))

    def _save(self, reason: str, folder: str | None = None) -> None:
        name = f"snapshot_iter_{self.progress().iteration}" + (".npz" if folder else "")
        plan = PlannedSave(SnapshotStore(folder or self.subject.out), SaveOptions(name), reason)
        self.adapter.engine.save(self.adapter.state, plan)
