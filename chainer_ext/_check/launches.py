"""Starts the user's command once, and reads the traces that its ranks leave."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

from chainer_ext._engine import probe
from chainer_ext._fs import scratch

_STARTUP = Path(__file__).with_name("startup")


class Key(NamedTuple):
    """One hashed value. ``group`` is ``arrays``, ``document`` or ``variables``."""

    group: str
    name: str
    rank: int


@dataclasses.dataclass
class Launch:
    """What one launch did.

    Attributes:
        output: The end of what it printed.
        states: By iteration, the hashes of all ranks' state.
        epochs: By iteration, rank 0's epoch, if the loop has epochs.
        evaluations: The iterations after which a hooked loop evaluated.
        saves: Whether it saves when it is interrupted, and not only at intervals.
        restored: The iteration that it resumed at, if it did.
        outcome: ``reached``, ``unmanaged`` or the engine's outcome. ``None`` if a rank failed.
    """

    status: int
    output: str
    states: dict[int, dict[Key, str]] = dataclasses.field(default_factory=dict)
    epochs: dict[int, int | None] = dataclasses.field(default_factory=dict)
    evaluations: set[int] = dataclasses.field(default_factory=set)
    saves: bool = False
    ranks: int = 0
    unit: str = "iteration"
    resume_asked: bool = False
    restored: int | None = None
    outcome: str | None = None


def launch(
    words: Sequence[str], output: Path, traces: Path, last: str, on_progress: Callable[[int], None]
) -> Launch:
    """Run the command up to ``last``, as in ``probe.LAST``. All that it saves goes to ``output``.

    ``on_progress`` is called now and then with the number of safe points that rank 0 has passed.
    """
    traces.mkdir()
    environment = {
        **os.environ,
        scratch.VARIABLE: str(output),
        probe.TRACES: str(traces),
        probe.LAST: last,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
    }
    # `run` leaves no process behind, however this one or the script ends.
    command = [sys.executable, "-m", "chainer_ext", "run", "--grace", "1", "--", *words]
    log, first = traces / "output.txt", traces / "0.jsonl"
    with log.open("wb") as file:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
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
    return _read(traces, Launch(process.returncode, "\n".join(lines[-20:])))


def _read(traces: Path, result: Launch) -> Launch:
    outcomes = []
    for path in sorted(traces.glob("*.jsonl"), key=lambda path: -int(path.stem)):
        outcome, rank = None, int(path.stem)
        for text in path.read_text("ascii").split("\n")[:-1]:  # A crash may have cut the last.
            line = json.loads(text)
            if "iteration" in line:
                result.epochs[line["iteration"]] = line["epoch"]
                state = result.states.setdefault(line["iteration"], {})
                for group in ("arrays", "document", "variables"):
                    state.update((Key(group, name, rank), it) for name, it in line[group].items())
            elif "evaluation" in line:
                result.evaluations.add(line["evaluation"])
            elif "outcome" in line:
                outcome = line["outcome"]
            else:
                result.unit, result.restored = line["unit"], line["restored"]
                result.resume_asked, result.saves = line["resume_asked"], line["saves"]
        outcomes.append(outcome)
    result.ranks = len(outcomes)
    result.outcome = outcomes[-1] if outcomes and all(outcomes) else None
    return result
