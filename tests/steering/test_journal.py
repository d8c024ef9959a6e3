"""The journal's state is the same when read back, whatever a kill or the disk did to its file."""

import os
from pathlib import Path

import pytest

from chainer_ext import SnapshotError
from chainer_ext._steering.command import Command, Schedule
from chainer_ext._steering.journal import Journal


@pytest.fixture
def journal(tmp_path):
    journal = Journal(str(tmp_path / "commands.journal"))
    for body in range(3):
        journal.receive(Command("mark", body, Schedule("epoch", 2)))
    first, second, _ = journal.records
    journal.add("cancelled", uid=first)
    journal.add("answered", uid=second, response={"status": "SUCCESS", "iteration": 4})
    journal.flush()
    return journal


def listed(journal):
    return [record.command for record in journal.listed()]


def test_reading_it_back_gives_the_same_commands(journal):
    again = Journal(journal.path)
    assert (again.run, listed(again)) == (journal.run, listed(journal))
    assert [(c.body, bool(c.response)) for c in listed(again)] == [(1, True), (2, False)]


def test_a_line_cut_short_is_dropped_and_later_events_follow_cleanly(journal):
    with open(journal.path, "ab") as file:
        file.write(b'{"event": "answ')
    again = Journal(journal.path)
    again.receive(Command("stop"))
    again.flush()
    last = Journal(journal.path)
    assert (last.damaged_lines, [c.name for c in listed(last)]) == (0, ["mark", "mark", "stop"])


def test_no_damaged_byte_changes_a_command_unnoticed(journal):
    data = Path(journal.path).read_bytes()
    for index in range(0, len(data) - 1, 3):
        Path(journal.path).write_bytes(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
        again = Journal(journal.path)
        if again.damaged_lines:
            with pytest.raises(SnapshotError, match=f"line {len(data[: index + 1].splitlines())},"):
                again.require_whole()
        else:
            assert (again.run, listed(again)) == (journal.run, listed(journal))


def test_a_hard_linked_copy_does_not_change_with_the_journal(journal, tmp_path):
    os.link(journal.path, tmp_path / "copy")
    before = (tmp_path / "copy").read_bytes()
    journal.receive(Command("stop"))
    journal.flush()
    assert (tmp_path / "copy").read_bytes() == before
    assert listed(Journal(journal.path)) == listed(journal)


def test_a_deleted_journal_is_written_again_in_full(journal, tmp_path):
    (tmp_path / "commands.journal").unlink()
    journal.flush()
    assert listed(Journal(journal.path)) == listed(journal)
