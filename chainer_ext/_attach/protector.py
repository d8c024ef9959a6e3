"""Wraps Chainer's ``Trainer.run`` in a Manager, with commands and a resume."""

from __future__ import annotations

import functools
import math
import os
import weakref
from typing import TYPE_CHECKING, Any, Callable

import chainer_ext
from chainer_ext._attach import advice, seed_file
from chainer_ext._attach.folders import Place, Places, SwitchOut
from chainer_ext._attach.seeding import world_rank
from chainer_ext._attach.settings import Settings
from chainer_ext._log import logger

if TYPE_CHECKING:
    from chainer_ext._attach.first_seed import FirstSeed


class Protector:
    """Protects the trainers of one process, unless the script has given them a Manager."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._places = Places(settings)
        self._managed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._steered: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_running = self._was_interrupted = False

    @functools.cached_property
    def _first_seed(self) -> FirstSeed:
        from chainer_ext._attach.first_seed import FirstSeed  # It imports NumPy.

        return FirstSeed(self._settings)

    def wrap_trainer(self, trainer_class: Any) -> None:
        """Replace ``run`` in Chainer's class, and have ``extend`` note a CommandsExtension."""
        run, extend = trainer_class.run, trainer_class.extend

        @functools.wraps(run)
        def protected_run(trainer: Any, *args: Any, **kwargs: Any) -> None:
            # A trainer inside another's extension is part of that one's iteration.
            if trainer in self._managed or self._is_running:
                return run(trainer, *args, **kwargs)
            return self._run(trainer, functools.partial(run, trainer, *args, **kwargs))

        @functools.wraps(extend)
        def noting_extend(trainer: Any, extension: Any, *args: Any, **kwargs: Any) -> None:
            # By name, because ChainerUI's reads the same file as ours.
            if any(kind.__name__ == "CommandsExtension" for kind in type(extension).__mro__):
                self._steered.add(trainer)
            extend(trainer, extension, *args, **kwargs)

        trainer_class.run, trainer_class.extend = protected_run, noting_extend

    def wrap_manager(self, manager_class: Any) -> None:
        """Note the script's own Managers, and give them ``--out`` and ``--mirror``."""
        initialize = manager_class.__init__

        @functools.wraps(initialize)
        def noting_init(manager: Any, tag: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
            is_scripts = hasattr(trainer, "out") and trainer not in self._managed
            if is_scripts:
                place = self._take(trainer)
                if self._settings.out is not None:
                    trainer.out = place.folder
                if place.mirror is not None:
                    kwargs["mirror"] = place.mirror
            initialize(manager, tag, trainer, *args, **kwargs)
            if is_scripts:
                self._wrap_resume(manager, trainer)

        manager_class.__init__ = noting_init

    def _wrap_resume(self, manager: Any, trainer: Any) -> None:
        seed, resume = self._settings.seed, manager.resume
        flags = dict.fromkeys(self._settings.allowed, True)
        manager.resume = lambda *args, **kwargs: self._first_seed.resume(
            trainer, functools.partial(resume, *args, **{**kwargs, **flags})
        )
        if world_rank() == 0 and seed_file.read(trainer.out) is None:
            seed_file.write(trainer.out, seed)

    def _take(self, trainer: Any) -> Place:
        self._managed.add(trainer)
        if self._settings.out is not None:
            # Trainer.run would have made it, and the script may save its final model there.
            os.makedirs(trainer.out, exist_ok=True)
        return self._places.assign(os.fspath(trainer.out))

    def _run(self, trainer: Any, run: Callable[[], None]) -> None:
        from chainer_ext._attach import resuming  # It imports NumPy.

        if self._was_interrupted:  # The script has caught the exit with a bare `except`.
            raise SystemExit(os.EX_TEMPFAIL)
        scripts_out, place = trainer.out, self._take(trainer)
        trainer.out = place.folder
        # The Manager wraps trainer.run, which must not lead to a subclass's run a second time.
        trainer.run = run
        self._is_running = True
        logger.addFilter(advice.reword_record)
        try:
            manager = chainer_ext.Manager(
                place.name, trainer, exit_code=os.EX_TEMPFAIL, mirror=place.mirror
            )
            self._extend(trainer, place)
            with manager:
                resuming.resume(manager, trainer, self._settings, place.mirror, self._first_seed)
                trainer.run()
        except SystemExit as error:
            self._was_interrupted = error.code == os.EX_TEMPFAIL
            raise
        except chainer_ext.SnapshotError as error:
            error.args = (advice.reword(str(error)),)
            raise
        finally:
            logger.removeFilter(advice.reword_record)
            self._is_running = False
            vars(trainer).pop("run", None)
            if place.is_shared:
                trainer.out = scripts_out

    def _extend(self, trainer: Any, place: Place) -> None:
        if place.is_shared:
            # The script may read what its extensions write, so their files must not move.
            shared = trainer._chainer_ext_extensions_out = os.path.dirname(trainer.out)
            trainer.extend(SwitchOut(shared), name="scripts_folder", priority=math.inf)
            trainer.extend(SwitchOut(trainer.out), name="own_folder", priority=-math.inf)
        if trainer not in self._steered:
            # Of two extensions with one priority, the later one runs last.
            trainer.extend(chainer_ext.CommandsExtension(), priority=-math.inf)
