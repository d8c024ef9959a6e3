"""The class that users derive from: its counters, and how it calls ops and hooks."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from chainer_ext._log import logger
from chainer_ext._mpi.ranks import CommArgument
from chainer_ext.hooked._driver import Driver
from chainer_ext.hooked._hook import Hook
from chainer_ext.hooked._interval_hooks import require_positive
from chainer_ext.hooked._nesting import walk
from chainer_ext.hooked._splits import require_splits


class PyHookedModelIterator:
    """A training loop for any framework, which a signal stops between two steps.

    Derive from it and define ``step_ops``. Steps are lazy: one runs only if a hook retrieves its
    results, so most loops want an ``ExpandHook``.

    Args:
        config: A dict. The loop reads ``num_steps``, ``max_batches_per_epoch``, ``test_mode``
            and ``exit_code``.
        root: The run's folder, for your own use.
        model: The first argument of each op.
        datasets: A dict with ``"train"`` and ``"validation"``, for your own use.
        hook_freq: Step callbacks fire only when the global step is a multiple of this.
        num_epochs: The number of epochs.
        hooks: The hooks of the training. Append those of the evaluation to ``epoch_hooks``.
        bar_position: Which pair of the terminal's lines the progress bars take.
        nogpu: Has no effect.
        desc: The start of the bars' labels.
        comm: An mpi4py or ChainerMN communicator. The default is the world under ``mpiexec``;
            ``False`` means this process alone.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        root: Any,
        model: Any,
        datasets: Mapping[str, Any],
        hook_freq: int = 1,
        num_epochs: int = 100,
        hooks: Iterable[Hook] = (),
        bar_position: int = 0,
        nogpu: bool = False,
        desc: str = "",
        *,
        comm: CommArgument = None,
    ) -> None:
        require_splits("datasets", datasets, ["train", "validation"])
        require_positive("hook_freq", hook_freq)
        self.config = config
        self.root = root
        self.model = model
        self.datasets = datasets
        self.dataset = datasets["train"]
        self.validation_dataset = datasets["validation"]
        self.hook_freq = hook_freq
        self.num_epochs = num_epochs
        self.hooks = hooks if isinstance(hooks, list) else list(hooks)
        self.epoch_hooks: list[Hook] = []
        self.bar_pos = 2 * bar_position
        self.desc = desc
        self.logger = logger.getChild(type(self).__name__)
        self._global_step = self._batch_step = self._epoch_step = 0
        self._split: str | None = None
        # The name is long, so that no subclass has it.
        self._chainer_ext_setup = Driver(self, comm)

    def step_ops(self) -> Any:
        """Return what a step runs: a callable, or nested dicts and lists of them."""
        raise NotImplementedError(f"{type(self).__name__} must define step_ops().")

    def initialize(self, checkpoint_path: Any = None) -> None:
        """Override this to set up or restore the model. Your script calls it; the loop does not."""

    def iterate(self, batches: Mapping[str, Any]) -> None:
        """Train from the global step on, and evaluate after each epoch.

        Args:
            batches: The splits by name, ``"train"`` among them. Each is a list of batches, a
                Chainer iterator, or has ``len``, ``next``, ``reset()`` and ``is_new_epoch``.

        Raises:
            SystemExit: After SIGINT, SIGTERM or SIGUSR1, or near a ``SnapshotHook``'s time limit.
                Its status is ``config["exit_code"]``, or 0.
        """
        self._chainer_ext_setup.iterate(batches)

    def make_feeds(self, batch: Any) -> Any:
        """Return the ops' arguments: a copy of the batch's nesting, which hooks may change."""
        return walk(batch, _unchanged)

    def run(self, fetches: Any, feed_dict: Any) -> Any:
        """Call each op as ``op(model, **feed_dict)``, and return the results in the same nesting.

        A tuple of feeds is passed as positional arguments, and anything else as one.
        """
        model = self.model
        if isinstance(feed_dict, (dict, Mapping)):  # The first is much the quicker to check.
            return walk(fetches, lambda op: op(model, **feed_dict))
        feeds = feed_dict if isinstance(feed_dict, tuple) else (feed_dict,)
        return walk(fetches, lambda op: op(model, *feeds))

    def run_hooks(
        self,
        index: int,
        fetches: Any = None,
        feeds: Any = None,
        batch: Any = None,
        results: Any = None,
        before: bool = True,
        epoch_hooks: bool = False,
    ) -> None:
        """Make one callback on each of ``hooks``, or of ``epoch_hooks``.

        It is a step callback if ``results``, or ``fetches`` and ``feeds``, are given, and is then
        subject to ``hook_freq``. Otherwise it is an epoch callback.
        """
        hooks = self.epoch_hooks if epoch_hooks else self.hooks
        if results is None and (fetches is None or feeds is None):
            for hook in hooks:
                (hook.before_epoch if before else hook.after_epoch)(index)
        elif self._global_step % self.hook_freq:
            return
        elif before:
            for hook in hooks:
                hook.before_step(index, fetches, feeds, batch)
        else:
            for hook in hooks:
                hook.after_step(index, results)

    def get_global_step(self, *args: Any, **kwargs: Any) -> int:
        """Return the number of training steps that are done."""
        return self._global_step

    def set_global_step(self, step: int) -> None:
        """Set the global step, from which ``iterate`` works out where to start."""
        self._global_step = step

    def reset_global_step(self) -> None:
        """Set the global step to 0."""
        self.set_global_step(0)

    def increment_global_step(self, *args: Any, **kwargs: Any) -> int:
        """Add one to the global step, except in test mode, and return it."""
        if not self.config.get("test_mode"):
            self._global_step += 1
        return self._global_step

    def get_batch_step(self, *args: Any, **kwargs: Any) -> int:
        """Return the index of the batch in its epoch or evaluation pass."""
        return self._batch_step

    def get_epoch_step(self, *args: Any, **kwargs: Any) -> int:
        """Return the index of the epoch."""
        return self._epoch_step

    def get_split(self, *args: Any, **kwargs: Any) -> str | None:
        """Return the name of the split that the latest batch came from."""
        return self._split


def _unchanged(value: Any) -> Any:
    return value
