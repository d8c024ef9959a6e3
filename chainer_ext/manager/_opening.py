"""What lies between a plain loop's resume and its first step.

The resume is a safe point already, but the script may go on setting up after it. That is over when
it reads a count on the first line of its loop.
"""

from __future__ import annotations

import pickle
from typing import Any

from chainer_ext._chainer.state.run_state import RunState
from chainer_ext._engine import resuming
from chainer_ext._engine.engine import Engine
from chainer_ext._state import generators, stateful
from chainer_ext._state.holders import Role
from chainer_ext._state.loop_variables import LoopVariables
from chainer_ext._store import tree
from chainer_ext._store.catalog import SnapshotFile
from chainer_ext._store.record import START, Record


class Opening:
    """Call its methods in their order. Only `first_step` waits for the other ranks.

    Attributes:
        is_setting_up: Whether the script is between its resume and its loop.
        has_entered: Whether this launch, or the one that saved the state, has come to the loop.
        has_stepped: Whether this launch has taken a step.
    """

    def __init__(self, engine: Engine, state: RunState, variables: LoopVariables) -> None:
        self.is_setting_up = self.has_entered = self.has_stepped = False
        self._engine, self._state, self._variables = engine, state, variables
        self._generators: dict[str, Any] = {}
        self._start: tuple[Record, tree.Arrays] | None = None

    def after_resume(self) -> None:
        self._variables.note_frames()
        self._variables.note_counts(self._state.tracked.values())
        self._state.set_up.start()
        self._generators, self.is_setting_up = self._read_generators(), True

    def on_reading_a_count(self) -> None:
        if not self._variables.is_entering_the_loop():
            return
        is_resumed, self.has_entered, self.is_setting_up = self.has_entered, True, False
        edited = resuming.end_set_up(self._state, self._engine.request, is_resumed)
        if is_resumed:  # In the unbroken run, these lines drew their numbers long ago.
            self._state.data.restore_generators(self._generators)
            return
        if pickle.dumps(self._read_generators()) != pickle.dumps(self._generators):
            edited.append("the random generators")
        if edited:
            self._state.set_up.not_in_start = [f"{name} as set after resume()" for name in edited]
            self._start = self._engine.record(START), stateful.copy_arrays(self._state.parts())

    def first_step(self) -> bool:
        """Returns whether the step counts. It is taken back if the run was at its end already."""
        engine, start, self._start = self._engine, self._start, None
        self.has_stepped, self.is_setting_up = True, False
        self._state.set_up.skip()
        restored = engine.restored if self.has_entered else None
        self.has_entered = True
        self._variables.find()
        was_over = restored is not None and self._variables.had_ended()
        answers = engine.ranks.allgather((start is not None, was_over))
        if all(has_start for has_start, _ in answers):
            engine.save_start(start)
        if restored is None or not all(was_over for _, was_over in answers):
            return True
        engine.say("The loop tests for its end only after step(), and has run once too often.")
        engine.restore_live([SnapshotFile(restored.path, restored.record)])
        engine.after_rollback()
        return False

    def _read_generators(self) -> dict[str, Any]:
        return generators.capture(self._state.data.generators(*Role))
