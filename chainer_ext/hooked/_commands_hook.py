"""The commands file and the command line, for a hooked loop."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, Any, ClassVar, Mapping

from chainer_ext._fs import scratch
from chainer_ext._fs.files import local_path
from chainer_ext._steering import receivers as our_receivers
from chainer_ext._steering.receivers import Receiver
from chainer_ext.hooked._adapter import HookedAdapter, SafePointHook
from chainer_ext.hooked._steered_loop import SteeredLoop, loop_of, unwrapped

if TYPE_CHECKING:
    from chainer_ext.hooked._iterator import PyHookedModelIterator


class CommandsHook(SafePointHook):
    """Lets an editor, a shell, ``chainer-ext`` or ChainerUI steer a loop through a file.

    Append it to ``iterator.hooks``, on every rank. Commands run between training steps, whatever
    ``hook_freq`` is. In test mode it does nothing.

    Args:
        iterator: The loop.
        directory: The folder of the ``commands`` file.
        optimizers: What ``set`` changes: an optimizer, or a dict of them by name. Each is
            Chainer's, or has a dict named ``hyperparam``. The default is those among the objects
            of the loop's ``SnapshotHook``.

    Attributes:
        default_receivers: ``take_snapshot``, ``adjust_hyperparams``, ``stop``, ``set_length`` and
            ``rollback``.
    """

    default_receivers: ClassVar[dict[str, Receiver]] = our_receivers.built_in(loop_of)

    def __init__(
        self,
        iterator: PyHookedModelIterator,
        directory: str | os.PathLike[str],
        optimizers: Any = None,
    ) -> None:
        super().__init__(iterator)
        self._directory = scratch.redirect(local_path(directory))
        self._receivers = dict(self.default_receivers)
        if optimizers is not None and not isinstance(optimizers, Mapping):
            optimizers = {"main": optimizers}
        for name, optimizer in (optimizers or {}).items():
            if not hasattr(optimizer, "hyperparam"):
                raise TypeError(
                    f"The optimizer {name!r} is of type {type(optimizer).__name__}. Pass one of "
                    "Chainer's, or an object with a dict named hyperparam."
                )
        self._optimizers = None if optimizers is None else unwrapped(optimizers)

    def add_receiver(self, command_name: str, function: Receiver) -> None:
        """Add or replace the receiver ``function(iterator, body)`` of a command.

        Raises:
            ValueError: The name is ``None``, or the function cannot be called.
        """
        our_receivers.register(self._receivers, command_name, function)

    def _attach(self, adapter: HookedAdapter, stack: contextlib.ExitStack) -> None:
        if sum(isinstance(hook, CommandsHook) for hook in adapter.hooks) > 1:
            raise ValueError("A loop takes one CommandsHook, and this one has several.")
        adapter.engine.hold(self, self._directory)
        stack.enter_context(
            SteeredLoop(adapter, self._directory, self._optimizers, self._receivers)
        )
