"""Decides which commands in a version of the file are new, repeated or cancelled.

An editor may save a buffer that it loaded several rewrites ago, so the file cannot be taken at
face value. `merge` is the only way in to these rules. They use three terms:

revision
    The number of one of our rewrites. Every entry that we write carries it, and a ``uid``. So a
    saved text tells which rewrite its writer had loaded.
draft
    A text with no entry of ours, such as the result of ``echo stop > commands``.
base
    The revision or draft that a command was typed into. A typed command has no uid, so it is
    recognized by its content among the commands of the same base.

Which base a whole text has (the first row that fits):

==================================================================  ==============================
it has entries of ours                                              their revision
it shares no command with a recent draft                            a new draft
it only grew, is a leftover, or repeats a dated ChainerUI entry     that draft
the same commands: several, and saved before or other bytes         that draft
the same commands otherwise, as from ``echo`` or ``cp``             a new draft
other commands: several, or every removed one is still waiting      that draft
otherwise                                                           a new draft
==================================================================  ==============================

What becomes of each entry in it:

==================================================================  ==============================
a known uid, unedited                                               the same command
a known uid, but edited or copied                                   counts as typed
typed, and appended with ``>>``                                     new
typed, and in the last save of this base                            the same command
typed, and only in an earlier save of this revision; no decision    the same command
typed otherwise                                                     new
==================================================================  ==============================

Whether a waiting command that a whole text leaves out is cancelled:

==================================================================  ==============================
the text is ChainerUI's, with only dated new entries                no
a new draft; the command is scheduled, or the draft adds nothing    if it was in the file
a new draft otherwise                                               no
the command has another base                                        if that revision listed it
it has the same draft as base                                       yes
it was appended to this revision, and no appended one is present    no
it was typed into this revision, and the text adds nothing          if scheduled, or after a pause
it was typed into this revision, and the text adds something        if scheduled and edited
==================================================================  ==============================
"""

from __future__ import annotations

import enum
from collections import Counter, defaultdict, deque
from typing import Sequence

from chainer_ext._steering.command import DECISIONS, Command, new_uid
from chainer_ext._steering.journal import CommandRecord, Journal

_DRAFT = "draft-"
_DRAFTS_COMPARED = 8


class Change(enum.Enum):
    """How a version came about."""

    APPENDED = "only the commands after those already read are given"
    GROWN = "the whole text, which starts with what was already read"
    SAVED = "the whole text, written anew"
    FOUND = "the whole text, as found by a new launch or by status"
    LEFTOVER = "a replaced text, which a killed run had not finished reading"


class MergeResult:
    """What a merge did. ``base`` is to be passed along with what is appended to this text."""

    def __init__(self, base: str | None) -> None:
        self.base = base
        self.new: list[CommandRecord] = []
        self.repeated: list[CommandRecord] = []
        self.cancelled: list[CommandRecord] = []


def revision_id(run: str, revision: int) -> str:
    """The text of ``revision`` in an entry."""
    return f"{run}-{revision}"


def merge(
    journal: Journal,
    commands: Sequence[Command],
    change: Change,
    *,
    base: str | None = None,
    digest: str = "",
    after_pause: bool = False,
) -> MergeResult:
    """Brings the journal up to date with a version of the file.

    Args:
        journal: Gets the events.
        commands: The version's entries.
        change: How it came about.
        base: For `Change.APPENDED`, the base of the text that was appended to.
        digest: A hash of the version's bytes.
        after_pause: The text that it replaced had stood long enough for a person to see it.
    """
    if change is Change.FOUND:
        change = Change.GROWN if journal.is_last_read(digest) else Change.SAVED
    revision = _revision(journal, commands)
    entries = _identify(journal, commands)
    typed = [command for command in entries if command.uid is None]
    if change is not Change.APPENDED:
        if revision is not None:
            base = revision_id(journal.run, revision)
        else:
            base = _resembled_draft(journal, typed, change, digest)
        # A leftover may be a rewrite that a kill kept from ever taking the file's place.
        if change is not Change.LEFTOVER:
            note_rewrite(journal, commands)
    fresh = base is None
    result = MergeResult(base or (_DRAFT + new_uid() if typed else None))
    earlier = {} if change is Change.APPENDED else _typed_before(journal, base, change)
    present: list[CommandRecord] = []
    for command in entries:
        record = journal.records.get(command.uid or "")
        if command.uid is None:
            same = earlier.get(command.fingerprint())
            record = same.popleft() if same else None
            if record and record.command.response and not command.response:
                result.repeated.append(record)
        if record is None:
            appended = change is Change.APPENDED or "created_at" in command.extra
            record = journal.receive(command, None if command.uid else result.base, appended)
            result.new.append(record)
        if command.response is None or record.command.response:
            present.append(record)
    if change in (Change.SAVED, Change.GROWN):
        _restore_and_reorder(journal, present)
        # ChainerUI only ever adds, and takes a file that is not strict JSON for an empty one.
        from_server = revision is None and all("created_at" in c.extra for c in entries)
        if not (from_server and result.new):
            _cancel(journal, present, result, revision, fresh, after_pause)
        if result.base is not None:
            uids = [record.uid for record in present if record.base == result.base]
            if uids or result.base in journal.drafts:
                journal.add("saved", base=result.base, uids=uids, digest=digest)
    return result


def note_rewrite(journal: Journal, commands: Sequence[Command]) -> None:
    """Records the rewrite that these entries are from, if a kill kept the run from doing so."""
    revision = _revision(journal, commands)
    if revision is not None and revision > journal.revision:
        journal.add("shown", revision=revision)


def _revision(journal: Journal, commands: Sequence[Command]) -> int | None:
    stamps = (text.partition("-") for text in {command.revision or "" for command in commands})
    own = [n for run, _, n in stamps if run == journal.run and n.isdecimal() and len(n) < 12]
    return max(map(int, own), default=None)


def _identify(journal: Journal, commands: Sequence[Command]) -> list[Command]:
    """Takes the uid off entries that were edited or copied: they are commands of their own."""
    seen = {command.uid for command in commands if command.response}
    entries = []
    for command in commands:
        if command.uid is not None and command.response is None:
            record = journal.records.get(command.uid)
            if command.uid in seen or (record and _asks(record.command) != _asks(command)):
                extra = {k: v for k, v in command.extra.items() if k != "created_at"}
                command = command._replace(uid=None, extra=extra)
            seen.add(command.uid)
        entries.append(command)
    return entries


def _asks(command: Command) -> tuple[object, ...]:
    return command.name, command.body, command.schedule, command.problem


def _resembled_draft(
    journal: Journal, typed: list[Command], change: Change, digest: str
) -> str | None:
    """The draft that an editor is saving again, or ``None`` for a text written from scratch."""
    now: Counter[str | None] = Counter(command.fingerprint() for command in typed)
    bases = [base for base in journal.drafts if base.startswith(_DRAFT)]
    # A left-over text may be any save of any draft.
    leftovers = change is Change.LEFTOVER
    best, most = None, 0
    before: Counter[str | None] = Counter()
    for base in bases if leftovers else bases[-_DRAFTS_COMPARED:]:
        draft = journal.drafts[base]
        uids = draft.typed if leftovers else draft.last_save
        saved = Counter(journal.records[uid].fingerprint for uid in uids)
        shared = sum((saved & now).values())
        if shared >= max(most, 1):
            best, most, before = base, shared, saved
    if best is None or change is not Change.SAVED:
        return best
    if any("created_at" in c.extra and c.fingerprint() in before for c in typed):
        return best
    draft = journal.drafts[best]
    if now == before:
        # `echo snapshot > commands` and `cp plan commands` mean it each time; an editor shows
        # itself by having saved before, or by changing a comment.
        return best if len(typed) > 1 and (draft.saves > 1 or draft.digest != digest) else None
    if len(typed) > 1:
        return best
    removed = (uid for uid in draft.last_save if journal.records[uid].fingerprint not in now)
    return best if all(uid in journal.waiting for uid in removed) else None


def _typed_before(
    journal: Journal, base: str | None, change: Change
) -> dict[str, deque[CommandRecord]]:
    """By fingerprint, the commands that a text on this base may be repeating."""
    found: dict[str, deque[CommandRecord]] = defaultdict(deque)
    if base is None or base not in journal.drafts:
        return found
    draft = journal.drafts[base]
    last = set(draft.last_save)
    for uid in sorted(draft.typed, key=lambda uid: uid not in last):
        record = journal.records[uid]
        # A line typed again after a save without it is meant again: lr=0.1, 0.01, 0.1. But many
        # writers may share a revision, so there only what is harmless to repeat counts so.
        again = base.startswith(_DRAFT) or record.command.name in DECISIONS
        if uid in last or change is Change.LEFTOVER or not again:
            found[record.fingerprint or ""].append(record)
    return found


def _restore_and_reorder(journal: Journal, present: list[CommandRecord]) -> None:
    """Restores cancelled commands that are in the text again, and adopts the text's order."""
    order = list(dict.fromkeys(r.uid for r in present if not r.command.response))
    for uid in order:
        if uid not in journal.waiting:
            journal.add("restored", uid=uid)
    listed = set(order)
    if order != [uid for uid in journal.waiting if uid in listed]:
        journal.add("ordered", uids=order)


def _cancel(
    journal: Journal,
    present: list[CommandRecord],
    result: MergeResult,
    revision: int | None,
    fresh: bool,
    after_pause: bool,
) -> None:
    """Cancels the waiting commands that the text's writer saw and left out."""
    uids = {record.uid for record in present}
    new_names = {record.command.name for record in result.new}
    siblings = {r.first_revision for r in present if r.base == result.base} - {None}
    new = {record.uid for record in result.new}
    saw_appended = any(r.appended and r.base == result.base and r.uid not in new for r in present)
    for record in list(journal.waiting.values()):
        scheduled = record.command.schedule is not None
        if record.uid in uids:
            continue
        if fresh:
            # A second `echo ... > commands` does not take back a first that is about to run.
            meant = scheduled or not result.new
            seen = meant and (
                record.first_revision is not None or (record.base is not None and scheduled)
            )
        elif record.base != result.base:
            seen = revision is not None and (record.first_revision or revision + 1) <= revision
        elif revision is None:
            seen = True
        elif record.appended and not saw_appended:
            seen = False
        else:
            # Typed into the same revision, by this writer or by another: look for signs.
            edited = record.command.name in new_names or record.first_revision in siblings
            seen = (not result.new and after_pause) or (scheduled and (edited or not result.new))
        if seen:
            journal.add("cancelled", uid=record.uid)
            result.cancelled.append(record)
