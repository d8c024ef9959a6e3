"""What a hook is, and how each one comes to hear of an exception exactly once."""

from __future__ import annotations

from typing import Any, Iterable

from chainer_ext._log import logger

_TOLD = "_chainer_ext_told"


class ShutdownRequest(Exception):
    """Handed to ``at_exception`` on a signal or time limit. Between steps, it is safe to save."""


class Hook:
    """Is called around the epochs and steps of a loop. Override what you need."""

    def before_epoch(self, epoch: int) -> None:
        """Called before an epoch's first step, and again when a run resumes within it."""

    def before_step(self, step: int, fetches: Any, feeds: Any, batch: Any) -> None:
        """Called when a batch has been drawn, before the ops run. It may change ``feeds``.

        ``step`` is the index of the batch in its epoch.
        """

    def after_step(self, step: int, last_results: Any) -> None:
        """Called with the step's lazy results. Nothing runs unless some hook retrieves them."""

    def after_epoch(self, epoch: int) -> None:
        """Called after an epoch's last step."""

    def at_exception(self, exception: BaseException) -> None:
        """Called with the exception that is ending the loop, or with a ``ShutdownRequest``."""


def call_at_exception(hooks: Iterable[Hook], exception: BaseException) -> None:
    """Call ``at_exception`` of each hook that has not heard of it yet, whatever the others do."""
    # Kept on the exception, which is all that a hook with children passes on.
    outermost = _TOLD not in vars(exception)
    told = vars(exception).setdefault(_TOLD, set())
    for hook in hooks:
        if id(hook) not in told:
            told.add(id(hook))
            try:
                hook.at_exception(exception)
            except (Exception, SystemExit) as error:
                if error is not exception:
                    logger.exception("%s.at_exception failed.", type(hook).__name__)
    if outermost:
        del vars(exception)[_TOLD]
