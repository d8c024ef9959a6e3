"""Rank 0's queue of commands: they come in from the file and the inbox, and responses go back.

The order of writes is what makes each command run once. A command is in the journal before the
text that held it is replaced, and its response is in the journal before the file shows it. A full
disk or a broken file raises no error here: what cannot be written is tried again later.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import time
from typing import Container

from chainer_ext._fs import atomic, lease
from chainer_ext._log import logger
from chainer_ext._steering.command import Command, Response
from chainer_ext._steering.file.open_file import WRITER_WAIT_SECONDS, FileVersion
from chainer_ext._steering.file.reconcile import Change, merge, note_rewrite, revision_id
from chainer_ext._steering.file.render import Renderer
from chainer_ext._steering.file.watcher import FileWatcher
from chainer_ext._steering.folder import Folder
from chainer_ext._steering.journal import CommandRecord, Journal
from chainer_ext._steering.parse import document


class CommandQueue:
    """The commands file, the inbox and the journal of one folder.

    Attributes:
        disk_problem: What keeps responses from being written.

    Raises:
        ValueError: The journal is of a newer format.
    """

    def __init__(self, folder: Folder, receivers: Container[str]) -> None:
        self.folder = folder
        with contextlib.suppress(OSError):
            atomic.unshare(folder.commands)
        self.watcher = FileWatcher(folder.commands, receivers)
        self.journal = Journal(folder.journal)
        self._receivers = receivers
        self._renderer = Renderer()
        self._outdated = False
        self._warned: object = None
        self.disk_problem: str | None = None

    def resume(self) -> None:
        """Continues with the commands and the journal that the last launch left.

        Raises:
            SnapshotError: The journal is damaged.
        """
        self.journal.require_whole()
        versions = self._first_versions()
        # First, or a line that came too late for the last rewrite would seem deleted from it.
        for version in versions:
            note_rewrite(self.journal, version.commands)
        for version in self.watcher.leftovers():
            # The file that a fresh start displaced is the earlier run's, and may still be there.
            listed = (c for c in version.commands if c.response or c.revision)
            if all(command.uid in self.journal.records for command in listed):
                self._merge(version)
        for version in versions:
            found = version.change is Change.SAVED
            self._merge(version._replace(change=Change.FOUND) if found else version)
        self._outdated |= bool(self.journal.waiting)
        self._clear_if_blank()

    def start_fresh(self) -> None:
        """Moves an earlier run's commands aside, and keeps those queued for this one."""
        old, self.journal = self.journal, Journal(self.folder.journal, read=False)
        for version in self.watcher.leftovers():
            merge(old, version.commands, version.change)
        self.watcher.close()
        versions = self._first_versions()
        queued = [v._replace(commands=_queued(v.commands, old)) for v in versions]
        posted = list(self.folder.posted())
        for _, command in posted:
            if command.uid not in old.records:
                old.receive(command)
        try:
            if old.listed():
                self._move_aside(old)
            for path in (old.path, *(path for path, _ in posted)):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)
            for version in queued:
                self._merge(version)
            if old.listed() and not self.journal.records:
                self.watcher.remove()
        except OSError as error:
            self._disk_failed(error)
            for version in queued if not self.journal.records else ():
                self._merge(version)
        self._clear_if_blank()

    def bring_back(self, run: str) -> bool:
        """Continues with a run whose commands a fresh start has moved aside, if this is one."""
        self.journal.require_whole()  # The damage may hide that this is the run's own journal.
        for path in glob.glob(glob.escape(self.folder.commands) + ".[0-9]*.journal"):
            journal = Journal(path)
            if journal.run == run:
                break
        else:
            return False
        journal.require_whole()
        self.start_fresh()
        queued, self.journal = self.journal.waiting.values(), journal
        for record in queued:
            self.receive(record.command)
        # The journal moves last, so after a kill the next launch finds it and does all this again.
        self._outdated = True
        self.write_file(now=True)
        journal.path, aside = self.folder.journal, path[: -len(".journal")]
        with contextlib.suppress(OSError):
            os.rename(path, journal.path)
            os.unlink(aside)
        logger.info("The resumed run's commands are brought back from %s.", aside)
        return True

    def receive(self, command: Command) -> None:
        """Takes in a command that did not come from the file."""
        self.journal.receive(command)
        self._outdated = True

    def read(self) -> None:
        """Takes in all that is new in the file and the inbox."""
        for version in self.watcher.versions(wait_for_writer=bool(self.journal.records)):
            self._merge(version)
        self._outdated |= self.watcher.is_shared() and bool(self.journal.listed())
        posted = list(self.folder.posted(self._receivers))
        for _, command in posted:
            if command.uid not in self.journal.records:
                self.receive(command)
        if self.flush():
            self.watcher.release()
            for path, _ in posted:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        # The command line touches the file, so its time stamp must not renew the warning.
        seen = self.watcher.current and self.watcher.current.seen
        state = self.watcher.problem and (self.watcher.problem, seen and seen[:2])
        if state and state != self._warned:
            logger.warning(
                "%s cannot be read: %s. It is left as it is, and is read again when it changes.",
                *(self.folder.commands, self.watcher.problem),
            )
        self._warned = state

    def answer(self, record: CommandRecord, response: Response, **details: object) -> None:
        """Records a response. It outlasts a kill at once, and a power cut after `flush`."""
        self.journal.add("answered", uid=record.uid, response=response, **details)
        self._outdated = True
        self.flush(durable=False)

    def flush(self, *, durable: bool = True) -> bool:
        """Writes the journal, and says whether the disk took it."""
        try:
            self.journal.flush(durable=durable)
        except OSError as error:
            self._disk_failed(error)
            return False
        return True

    def is_draft(self) -> bool:
        """Whether the file holds only what a user typed, and none of the entries that we write."""
        file = self.watcher.current
        return file is None or not (file.base or "").startswith(self.journal.run)

    def write_file(self, *, now: bool = False) -> None:
        """Rewrites the file if it is out of date, and if that is safe at the moment."""
        if not self._outdated or not self.watcher.fully_read or not self.flush():
            return
        if not now and not self.is_draft() and self.watcher.is_crowded():
            return
        records, revision = self.journal.listed(), self.journal.revision + 1
        base = revision_id(self.journal.run, revision)
        content = self._renderer.render(records, base) if records else b""
        try:
            if len(content) > document.MAX_BYTES:
                self._outdated = False
            elif not records or self.watcher.rewrite(content, base):
                self.journal.add("shown", revision=revision)
                self.journal.flush(durable=False)
                self._outdated, self.disk_problem = False, None
        except OSError as error:
            self._disk_failed(error)

    def _first_versions(self) -> list[FileVersion]:
        versions = list(self.watcher.versions())
        deadline = time.monotonic() + 2 * WRITER_WAIT_SECONDS
        while not (self.watcher.fully_read or self.watcher.problem or time.monotonic() > deadline):
            time.sleep(0.01)
            versions += self.watcher.versions()
        return versions

    def _merge(self, version: FileVersion) -> None:
        file = version.file
        if file is None and not os.path.exists(self.journal.path):
            # The whole folder was deleted. That is not a request to cancel commands.
            self._outdated |= bool(self.journal.records)
            return
        result = merge(
            self.journal,
            version.commands,
            version.change,
            base=file.base if file else None,
            digest=version.digest,
            after_pause=version.after_pause,
        )
        if file is not None:
            file.base = result.base
        self._outdated |= bool(version.commands or self.journal.waiting)
        if result.cancelled:
            logger.info("Cancelled, as no longer in the file: %s.", _names(result.cancelled))
        if result.repeated and version.change is Change.SAVED:
            logger.info("Saved again, and not run again: %s.", _names(result.repeated))

    def _clear_if_blank(self) -> None:
        if self.watcher.current and self.watcher.current.blank and self.watcher.fully_read:
            with contextlib.suppress(OSError):
                self.watcher.remove()

    def _move_aside(self, old: Journal) -> None:
        names = (f"{self.folder.commands}.{n}" for n in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        if self.watcher.current is not None and self.watcher.problem is not None:
            os.rename(self.folder.commands, aside)
        else:
            content = Renderer().render(old.listed(), revision_id(old.run, old.revision))
            atomic.write_bytes(aside, content)
        with contextlib.suppress(FileNotFoundError):
            os.rename(old.path, aside + ".journal")
        logger.warning("This run starts afresh: an earlier run's commands are moved to %s.", aside)

    def _disk_failed(self, error: OSError) -> None:
        if isinstance(error, lease.FolderLostError):
            return  # The run is about to stop, with this error.
        problem = f"responses cannot be written to {self.folder.directory}: {error.strerror}"
        if problem != self.disk_problem:
            logger.warning("Commands still run, but their %s. Trying again each second.", problem)
        self.disk_problem = problem


def _queued(commands: list[Command], old: Journal) -> list[Command]:
    """The commands that no earlier run has seen. The rest are added to its journal, ``old``."""
    used = any(command.response or command.uid in old.records for command in commands)
    queued = []
    for command in commands:
        # ChainerUI dates what it sends, and sends only to a run that has started.
        sent_to_it = used and command.uid is None and "created_at" in command.extra
        if command.uid in old.records:
            continue
        if command.response or command.revision or sent_to_it:
            old.receive(command)
        else:
            queued.append(command)
    return queued


def _names(records: list[CommandRecord]) -> str:
    more = f" and {len(records) - 3} more" if len(records) > 3 else ""
    return "; ".join(str(record.command) for record in records[:3]) + more
