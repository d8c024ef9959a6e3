"""The decision tables of ``reconcile``, with no file and no run."""

import pytest

from chainer_ext._steering.command import digest
from chainer_ext._steering.file.reconcile import Change, merge, revision_id
from chainer_ext._steering.file.render import Renderer
from chainer_ext._steering.journal import Journal
from chainer_ext._steering.parse import document


@pytest.fixture
def journal():
    return Journal("unused", read=False)


def save(journal, text, change=Change.SAVED, **options):
    """Returns the new commands and the cancelled ones."""
    data = text.encode()
    result = merge(journal, document.parse(data), change, digest=digest(data), **options)
    return [str(r.command) for r in result.new], [str(r.command) for r in result.cancelled]


def rewrite(journal):
    """Answers the unscheduled commands, and returns the file as the run would write it."""
    for record in list(journal.waiting.values()):
        if record.command.schedule is None:
            journal.add("answered", uid=record.uid, response={"status": "SUCCESS", "iteration": 0})
    journal.add("shown", revision=journal.revision + 1)
    return Renderer().render(journal.listed(), revision_id(journal.run, journal.revision)).decode()


@pytest.mark.parametrize(
    ("first", "second", "new", "cancelled"),
    [
        ("a", "a", ["a"], []),
        ("a\nb", "a\nb", ["a", "b"], []),
        ("a\nb", "# note\na\nb", [], []),
        ("a\nb", "a\nb\nc", ["c"], []),
        ("a at epoch 9", "b", ["b"], ["a at epoch 9"]),
        ("a\nb at epoch 9", "a", [], ["b at epoch 9"]),
        ("a at epoch 9", '{"name": "b", "created_at": "2031"}', ["b"], []),
    ],
)
def test_a_draft_saved_over_a_draft(journal, first, second, new, cancelled):
    save(journal, first)
    rewrite(journal)
    assert save(journal, second) == (new, cancelled)


def test_a_launch_that_finds_the_text_that_was_last_read_adds_nothing(journal):
    save(journal, "a")
    assert save(journal, "a", Change.FOUND) == ([], [])


def test_a_buffer_cancels_only_what_its_revision_listed(journal):
    save(journal, "a\nb at epoch 9")
    stale = rewrite(journal)
    save(journal, rewrite(journal) + "c at epoch 9")
    rewrite(journal)
    without_b = stale[: stale.index(',\n  {"name": "b"')] + "]"
    assert save(journal, without_b) == ([], ["b at epoch 9"])


def test_an_edited_entry_replaces_the_waiting_command(journal):
    save(journal, "a at epoch 9")
    edited = rewrite(journal).replace('"value": 9', '"value": 8')
    assert save(journal, edited) == (["a at epoch 8"], ["a at epoch 9"])


def test_an_appended_line_is_always_new(journal):
    save(journal, "a")
    rewrite(journal)
    base = revision_id(journal.run, journal.revision)
    assert [save(journal, "a", Change.APPENDED, base=base) for _ in "12"] == [(["a"], [])] * 2
