"""Starts the user's command once, and reads the traces that its ranks leave."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

from chainer_ext import _attach
from chainer_ext._check.plan import Plan
from chainer_ext._fs import scratch


class Key(NamedTuple):
    """One hashed value.

    Attributes:
        group: What a snapshot holds is in ``weights``, ``metrics``, ``arrays``, ``values`` or
            ``document``. ``loops`` has the rounds left in the script's ``for`` loops. ``variables``
            and ``draws`` only serve to explain a difference.
    """

    group: str
    name: str
    rank: int


# By iteration, the hashes of all ranks' state.
States = Dict[int, Dict[Key, str]]


@dataclasses.dataclass
class Launch:
    """What one launch did.

    Attributes:
        output: The end of what it printed.
        replayed: The states after its rollback, if it began one.
        epochs: By iteration, rank 0's epoch, if the loop has epochs.
        uncut: The iterations at which no snapshot can be taken, as a graph spans them.
        fired: For each extension, the last iteration in which it fired, or -1.
        failed: The error of each extension that raised when it was made to fire.
        unstored: The changed values that no snapshot can hold.
        saves: Whether it saves when it is interrupted, and not only at intervals.
        obstacle: Why it cannot roll back, if it cannot.
        restored: The iteration that it resumed at, if it did.
        outcome: ``REACHED``, ``UNMANAGED`` or the engine's outcome. ``None`` if a rank failed.
    """

    status: int
    output: str
    states: States = dataclasses.field(default_factory=dict)
    replayed: States | None = None
    epochs: dict[int, int | None] = dataclasses.field(default_factory=dict)
    uncut: set[int] = dataclasses.field(default_factory=set)
    fired: dict[str, int] = dataclasses.field(default_factory=dict)
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    unstored: set[str] = dataclasses.field(default_factory=set)
    saves: bool = False
    obstacle: str | None = None
    ranks: int = 0
    kind: str = ""
    unit: str = "iteration"
    resume_asked: bool = False
    restored: int | None = None
    outcome: str | None = None


def launch(
    words: Sequence[str],
    variables: Mapping[str, str],
    plan: Plan,
    output: Path,
    on_progress: Callable[[int], None],
) -> Launch:
    """Run the command with these variables. All that it writes goes to ``output``.

    ``on_progress`` is called now and then with the number of safe points that rank 0 has passed.
    """
    traces, temporary = Path(plan.traces), Path(plan.folder, "tmp")
    for folder in (traces, temporary, output):
        folder.mkdir(exist_ok=True)
    added = {
        **variables,
        **plan.to_variables(),
        scratch.VARIABLE: str(output),
        "TMPDIR": str(temporary),
    }
    # `run` leaves no process behind, however this one or the script ends.
    command = [sys.executable, "-m", "chainer_ext", "run", "--grace", "1", "--"]
    log, first = traces / "output.txt", traces / "0.jsonl"
    with log.open("wb") as file:
        process = subprocess.Popen(
            [*command, *_attach.forwarding(words, added)],
            env={**os.environ, **added},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    try:
        while process.returncode is None:
            try:
                process.wait(0.5)
            except subprocess.TimeoutExpired:
                on_progress(first.read_bytes().count(b'{"iteration"') if first.exists() else 0)
    finally:
        process.terminate()
        process.wait()
    lines = log.read_text("utf-8", "replace").splitlines()
    result = Launch(process.returncode, "\n".join(lines[-20:]))
    paths = sorted(traces.glob("*.jsonl"), key=lambda path: -int(path.stem))  # Rank 0 comes last.
    outcomes = [_read(path, result) for path in paths]
    result.ranks = len(outcomes)
    result.outcome = outcomes[-1] if outcomes and all(outcomes) else None
    return result


def _read(path: Path, result: Launch) -> str | None:
    """Add one rank's trace to the result, and return its outcome."""
    outcome, states = None, result.states
    for text in path.read_text("ascii").split("\n")[:-1]:  # A crash may have cut the last.
        line = json.loads(text)
        if "iteration" in line:
            state = states.setdefault(line["iteration"], {})
            for group, hashes in line["groups"].items():
                state.update((Key(group, name, int(path.stem)), it) for name, it in hashes.items())
            _note_events(line, result)
        elif "rollback" in line:
            states = result.replayed = result.replayed or {}
        elif "outcome" in line:
            outcome = line["outcome"]
        else:
            result.fired = {**dict.fromkeys(line.pop("extensions", ()), -1), **result.fired}
            vars(result).update(line)
    return outcome


def _note_events(line: Mapping[str, Any], result: Launch) -> None:
    iteration = line["iteration"]
    result.epochs[iteration] = line["epoch"]
    result.fired.update(dict.fromkeys(line["fired"], iteration))
    result.failed.update(line["failed"])
    result.unstored.update(line["unstored"])
    if line["has_graph"]:
        result.uncut.add(iteration)
