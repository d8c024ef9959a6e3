"""The journal: an append-only file of command events, one JSON object a line.

Anyone may write the commands file, but only the run writes the journal, so the journal is the
authority on whether a command has run. A `Journal`'s state is built from its events alone, so
reading them back gives the same state. Events that cannot be written yet are kept in memory.
"""

from __future__ import annotations

import json
import os
import re
import zlib
from typing import Any, NamedTuple

from chainer_ext._fs import atomic, files, lease
from chainer_ext._npz.errors import SnapshotError
from chainer_ext._steering.command import DECISIONS, STOP, SUCCESS, Command, Schedule, new_uid, now
from chainer_ext._steering.decision import Decision
from chainer_ext._store.formats import require_known_format
from chainer_ext._store.lineage import Lineage

FORMAT = "chainer_ext.commands-journal"
VERSION = 1

# The last field of a line is the CRC-32 of all that stands before it. Older lines have none.
_CHECKSUM = re.compile(rb', "crc": (\d+)}$')
_NULL = type(None)
# A line in which one of these fields has another type is damaged.
_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["uid", "name", "run"], (str,)),
    **dict.fromkeys(["base", "problem", "fingerprint"], (str, _NULL)),
    **dict.fromkeys(["iteration", "revision"], (int,)),
    **dict.fromkeys(["uids", "decisions"], (list,)),
    **dict.fromkeys(["response", "overrides"], (dict, _NULL)),
    "extra": (dict,),
    "schedule": (list, _NULL),
}


class CommandRecord:
    """A command and what has become of it.

    Attributes:
        base: Names the text that it was typed into: one of our rewrites, or a draft. See
            ``file/reconcile``.
        fingerprint: `Command.fingerprint` of the command as it was typed.
        appended: It came by ``>>`` or from ChainerUI, so an editor that holds its base need
            not have seen it.
        first_revision: The first revision of the file that listed it.
        deferred: It was due together with a rollback, so it is due whatever its schedule.
        number: 1 for the first command that was answered, 2 for the next; 0 until it is answered.
    """

    def __init__(self, uid: str, command: Command, base: str | None, fingerprint: str | None):
        self.uid, self.command, self.base, self.fingerprint = uid, command, base, fingerprint
        self.first_revision: int | None = None
        self.appended = self.started = self.deferred = False
        self.number = 0

    def is_due(self, iteration: int, epoch: int) -> bool:
        """Whether it may run at this point."""
        return self.deferred or self.command.is_due(iteration, epoch)


class Rollback(NamedTuple):
    """A ``rollback`` command whose snapshot has been restored.

    Attributes:
        uid: That of the command, which is answered on arrival at the target.
        answer: The body of that response.
        left: The history that the run has left.
        is_settled: Whether the abandoned snapshots have been taken out of the folders.
    """

    uid: str
    target: Schedule
    answer: dict[str, Any]
    left: Lineage | None
    is_settled: bool = False

    def is_reached(self, iteration: int, epoch: int) -> bool:
        """Whether the run has arrived."""
        return (epoch if self.target.key == "epoch" else iteration) >= self.target.value


class Draft:
    """The commands typed into one text, which an editor may still hold and save again."""

    def __init__(self) -> None:
        self.typed: list[str] = []
        self.last_save: list[str] = []
        self.saves = 0
        self.digest = ""


class Journal:
    """The events of one run, and the state that they add up to.

    Attributes:
        records: Every command by uid, in the file's order. Cancelled ones are included.
        waiting: Those neither answered nor cancelled, in the file's order.
        drafts: By base, the most recently saved last.
        decisions: The changes of hyperparameters and length that are in force, by iteration.
        stop: The ``stop`` that ended the last launch, or that a kill kept from ending it.
        runs: The name of this run, and of each run whose snapshot it has continued.
        lineage: The history of snapshots that these decisions belong to.
        left_branches: For each branch that a rollback left, the decisions then in force.
        rollback: The rollback that has not yet arrived at its target.
        nan_tries: How often ``on_nan`` has run since the run first got to ``nan_iteration``.
        follows_crash: Whether the launch before the last ended with no final snapshot.
        starts: The ``start`` events, one for each launch.
        answers: How many commands have been answered.
        answers_in_file: How many had been when the commands file was last rewritten.
        end: The ``end`` event, unless the last launch left none.

    Raises:
        ValueError: The file is of a newer format.
    """

    def __init__(self, path: str, *, read: bool = True) -> None:
        self.path = path
        self.run = new_uid()[:8]
        self.records: dict[str, CommandRecord] = {}
        self.waiting: dict[str, CommandRecord] = {}
        self.drafts: dict[str, Draft] = {}
        self.decisions: list[Decision] = []
        self.stop: Decision | None = None
        self.runs: set[str] = set()
        self.lineage: Lineage | None = None
        self.left_branches: dict[str, list[Decision]] = {}
        self.rollback: Rollback | None = None
        self.nan_tries = self.nan_iteration = 0
        self.follows_crash = False
        self.starts: list[dict[str, Any]] = []
        self.end: dict[str, Any] | None = None
        self.revision = self.answers = self.answers_in_file = self.damaged_lines = 0
        self._first_damaged_line = 0
        self._unreplaced: str | None = None
        self._ends_within_a_text = False
        self._content = bytearray()
        self._written = self._synced = 0
        if read:
            self._read()
        if not self._content:
            self.add("header", format=FORMAT, version=VERSION, run=self.run)

    @property
    def must_rewind(self) -> bool:
        """Whether a rollback was recorded, and a kill then kept it from moving the snapshots."""
        return self.rollback is not None and not self.rollback.is_settled

    @property
    def size(self) -> int:
        """The length of all events in bytes, including those not yet written."""
        return len(self._content)

    def add(self, event: str, **fields: Any) -> None:
        """Applies an event. It reaches the disk with the next `flush`."""
        fields = {"event": event, **fields}
        self._apply(fields)
        line = json.dumps(fields).encode()[:-1]
        self._content += line + b', "crc": %d}\n' % zlib.crc32(line)

    def receive(
        self, command: Command, base: str | None = None, appended: bool = False
    ) -> CommandRecord:
        """Takes in a new command. One that came with a response is history, and never runs."""
        uid = command.uid or new_uid()
        self.add(
            "received",
            uid=uid,
            name=command.name,
            body=command.body,
            schedule=command.schedule,
            problem=command.problem,
            extra={"created_at": now(), **command.extra},
            response=command.response,
            base=base,
            fingerprint=base and command.fingerprint(),
            appended=appended,
        )
        return self.records[uid]

    def listed(self) -> list[CommandRecord]:
        """The commands that the file should show: all but the cancelled."""
        return [r for r in self.records.values() if r.command.response or r.uid in self.waiting]

    def is_last_read(self, digest: str) -> bool:
        """Whether the text with this digest was the last one read, with no rewrite since."""
        return digest == self._unreplaced or self._ends_within_a_text

    def require_whole(self) -> None:
        """Raises `SnapshotError` if a line was damaged, as it may have held a decision."""
        if self.damaged_lines:
            raise SnapshotError(
                f"{self.path} is damaged in line {self._first_damaged_line}, so a resume might "
                "repeat a command or lose a decision. Put back a copy of the file. Or delete it: "
                "the run then keeps the decisions in its snapshot, and names the later ones."
            )

    def flush(self, *, durable: bool = True) -> None:
        """Appends the events that the file lacks. If the file was deleted, that is all of them.

        Raises:
            OSError: The disk is full or gone, or the folder is lost. Nothing is forgotten.
        """
        if self._synced == len(self._content) and os.path.exists(self.path):
            return
        # A launch starts with a file of its own. So a line that a kill cut short is gone, and an
        # append of an earlier job that an outage has delayed goes to the old file.
        if not (self._written and self._append(durable)):
            atomic.write_bytes(self.path, bytes(self._content))
            durable = True
        self._written = len(self._content)
        if durable:
            self._synced = self._written

    def _append(self, durable: bool) -> bool:
        """Returns false instead if the file is gone, cut, or shared with a copy of the folder."""
        try:
            with open(self.path, "r+b") as file:
                status = os.fstat(file.fileno())
                if status.st_size < self._written or status.st_nlink > 1:
                    return False
                lease.require(self.path)
                file.seek(self._written)
                file.write(self._content[self._written :])
                file.flush()
                if durable:
                    os.fsync(file.fileno())
        except FileNotFoundError:
            return False
        return True

    def _read(self) -> None:
        try:
            content = files.read(self.path)
        except FileNotFoundError:
            return
        # A kill can cut the last line short. Nothing had acted on that event yet.
        content = content[: content.rfind(b"\n") + 1]
        for number, line in enumerate(content.splitlines(), 1):
            try:
                event = _decode(line)
                if event["event"] == "header":
                    subject = f"{self.path} is of format version"
                    require_known_format(subject, event["version"], VERSION)
                _check_types(event)
                self._apply(event)
                # A power cut can part a text's commands from the `saved` event after them.
                self._ends_within_a_text = event["event"] == "received" and bool(event["base"])
            except SnapshotError:
                raise
            except (ValueError, LookupError, TypeError, RecursionError, StopIteration):
                self.damaged_lines += 1
                self._first_damaged_line = self._first_damaged_line or number
        self._content += content
        self._synced = len(content)

    def _apply(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "header":
            self.run = event["run"]
            self.runs.add(self.run)
        elif kind == "start":
            if self.stop is not None and self._is_past_stop(self.stop, event):
                self.stop = None
            self.follows_crash = bool(self.starts) and not (self.end and self.end["over"])
            self.lineage = _lineage(event.get("lineage")) or self.lineage
            self.starts.append(event)
            self.end = None
        elif kind == "end":
            self.end = event
        elif kind == "received":
            self._received(event)
        elif kind == "saved":
            draft = self.drafts[event["base"]] = self.drafts.pop(event["base"], Draft())
            draft.last_save = [uid for uid in event["uids"] if uid in self.records]
            draft.digest = self._unreplaced = event["digest"]
            draft.saves += 1
        elif kind == "shown":
            self.revision, self._unreplaced = event["revision"], None
            self._ends_within_a_text = False
            self.answers_in_file = self.answers
            for record in self.waiting.values():
                record.first_revision = record.first_revision or self.revision
        elif kind == "started":
            self.records[event["uid"]].started = True
        elif kind == "answered":
            self._answered(event)
        elif kind == "rollback":
            self._rolled_back(event)
        elif kind == "settled" and self.rollback is not None:
            self.rollback = self.rollback._replace(is_settled=True)
        elif kind == "arrived":
            self.rollback = None
        elif kind == "diverged":
            self.nan_tries, self.nan_iteration = event["tries"], event["furthest"]
        elif kind == "cancelled":
            self.waiting.pop(event["uid"]).first_revision = None
            if self.rollback and self.rollback.uid == event["uid"] and self.rollback.is_settled:
                self.rollback = None  # The run stays rolled back, and commands no longer wait.
        elif kind == "restored":
            record = self.records.pop(event["uid"])
            self.records[record.uid] = self.waiting[record.uid] = record
        elif kind == "ordered":
            moved, order = set(event["uids"]), iter(event["uids"])
            uids = [next(order) if uid in moved else uid for uid in self.records]
            self.records = {uid: self.records[uid] for uid in uids}
            self.waiting = {uid: self.records[uid] for uid in uids if uid in self.waiting}

    def _rolled_back(self, event: dict[str, Any]) -> None:
        self.left_branches[self.lineage.branch if self.lineage else ""] = self.decisions
        self.decisions = [Decision(*decision) for decision in event["decisions"]]
        self.lineage = _lineage(event.get("lineage"))
        self.stop = self.rollback = None
        self.runs.add(event.get("parent") or self.run)
        if "uid" in event:
            target, left = Schedule(*event["target"]), _lineage(event["left"])
            self.rollback = Rollback(event["uid"], target, event["answer"], left)
            for uid in event["deferred"]:
                self.records[uid].deferred = True
        if "uid" not in event or not self.records[event["uid"]].command.is_automatic:
            self.nan_tries = self.nan_iteration = 0

    def _is_past_stop(self, stop: Decision, start: dict[str, Any]) -> bool:
        """Whether a launch is to train on, as the ``stop`` has been carried out in full."""
        if self.end is not None and not self.end.get("stop_holds"):
            return True
        if start["iteration"] == stop.iteration:
            return bool(start.get("after_stop"))
        return bool(start["iteration"] > stop.iteration)

    def _answered(self, event: dict[str, Any]) -> None:
        record, response = self.waiting.pop(event["uid"]), event["response"]
        record.command = command = record.command._replace(response=response)
        record.number = self.answers = self.answers + 1
        if response["status"] != SUCCESS or command.name not in (*DECISIONS, STOP):
            return
        body = event.get("decision", command.body)
        if body is False:
            return
        decision = Decision(
            record.uid, command.name, body, response["iteration"], response["epoch"]
        )
        if command.name == STOP:
            self.stop = decision
            return
        if left := event.get("overrides"):
            self.decisions = [
                old._replace(body=left.get(old.uid, old.body))
                for old in self.decisions
                if left.get(old.uid, True) is not None
            ]
        position = len(self.decisions)
        while position and self.decisions[position - 1].iteration > decision.iteration:
            position -= 1
        self.decisions.insert(position, decision)

    def _received(self, event: dict[str, Any]) -> None:
        uid, base = event["uid"], event["base"]
        command = Command(
            event["name"],
            event["body"],
            event["schedule"] and Schedule(*event["schedule"]),
            event["problem"],
            event["extra"],
            uid,
            response=event["response"],
        )
        self.records[uid] = record = CommandRecord(uid, command, base, event["fingerprint"])
        record.appended = event.get("appended", False)
        if command.response is None:
            self.waiting[uid] = record
        if base is not None:
            draft = self.drafts.setdefault(base, Draft())
            draft.typed.append(uid)
            draft.last_save.append(uid)


def _decode(line: bytes) -> Any:
    checksum = _CHECKSUM.search(line)
    if checksum is None:
        return json.loads(line)
    fields = line[: checksum.start()]
    if zlib.crc32(fields) != int(checksum[1]):
        raise ValueError("bad checksum")
    return json.loads(fields + b"}")


def _check_types(event: dict[str, Any]) -> None:
    """Refuses an event before any of it is applied."""
    for name in event.keys() & _FIELD_TYPES.keys():
        if type(event[name]) not in _FIELD_TYPES[name]:
            raise TypeError(name)
    if event.get("schedule") is not None and list(map(type, event["schedule"])) != [str, int]:
        raise TypeError("schedule")
    if event["event"] == "saved" and event["base"] is None:
        raise TypeError("base")
    if event["event"] == "start" and "iteration" not in event:
        raise TypeError("iteration")
    if event["event"] == "answered":
        response = {**event["response"]}
        if "status" not in response or type(response.get("iteration", 0)) is not int:
            raise TypeError("response")


def _lineage(fields: Any) -> Lineage | None:
    return Lineage(fields[0], tuple(map(tuple, fields[1]))) if fields else None
