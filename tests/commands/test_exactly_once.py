"""Shells, editors and the ChainerUI server write the file in their own ways, and at any moment."""

import errno
import json
import os
import random
import re
import shutil
import threading

import pytest
from commands.rig import Run, run_with
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from chainer_ext import CommandItem
from chainer_ext._fs import inodes
from chainer_ext._steering import executor, heartbeat, journal
from chainer_ext._steering.file import open_file, watcher


@pytest.fixture(params=["local", "network"])
def run(request, tmp_path, monkeypatch):
    """A run on this disk, and on one that shows no writers and cannot exchange two names."""
    if request.param == "network":
        monkeypatch.setattr(inodes, "_libc", None)
        monkeypatch.setattr(open_file, "SETTLE_SECONDS", 0.001)
    return Run(tmp_path)


@pytest.fixture(params=["write", "save"])
def save(request, run):
    return getattr(run, request.param)


def post(run, body, schedule=None):
    """As the ChainerUI server does, which takes anything but strict JSON for an empty list."""
    try:
        entries = run.entries()
    except ValueError:
        entries = []
    item = CommandItem(name="mark")
    item.set_request("OPEN", body, schedule)
    run.save([*entries, item.to_dict()])


def test_the_same_line_written_again_runs_read_again(run, save):
    run.at(5, save, "snapshot\n").at(6, save, "snapshot\n").at(7, run.append, "snapshot\n" * 2).go()
    assert [iteration for _, _, iteration in run.answers()] == [5, 6, 7, 7]


@pytest.mark.parametrize(
    "form",
    [
        lambda n: "".join(f"mark {i}\n" for i in n),
        lambda n: [{"name": "mark", "body": i} for i in n],
    ],
    ids=["lines", "json"],
)
def test_a_buffer_that_never_saw_our_rewrite_runs_only_what_is_added(run, save, form):
    for iteration, bodies in [(5, [1]), (8, [1, 2]), (9, [1, 2]), (12, [3, 1, 2, 1])]:
        run.at(iteration, save, form(bodies))
    assert run.go().marks == [1, 2, 3, 1]


def test_a_stale_buffer_neither_repeats_nor_cancels_what_came_since(run, save):
    buffer = []
    run.at(2, run.append, "mark 1 at iteration 6\n")
    run.at(4, lambda: buffer.append(run.file.read_text()))
    run.at(8, run.append, "mark 2\nmark 5 at epoch 3\n")
    run.at(10, lambda: save(buffer[0] + "mark 3\n"))
    run.at(12, lambda: save(buffer[0] + "mark 3\nmark 4\n"))
    assert run.go().marks == [1, 2, 3, 4, 5]
    assert len(run.answers()) == 5


@pytest.mark.parametrize("added", ["", "mark 2\n"])
@pytest.mark.parametrize("sender", ["shell", "server"])
def test_a_stale_buffer_keeps_the_very_next_schedule_that_was_sent(run, save, sender, added):
    buffer = []
    run.at(2, run.append, "mark 0\n").at(4, lambda: buffer.append(run.file.read_text()))
    if sender == "shell":
        run.at(6, run.append, "mark 1 at epoch 1\n")
    else:
        run.at(6, post, run, 1, {"key": "epoch", "value": 1})
    assert run.at(8, lambda: save(buffer[0] + added)).go().marks[-1] == 1


@pytest.mark.parametrize(("how", "first"), [("save", ""), ("write", "mark 1\n")])
def test_an_editor_takes_back_its_own_schedule_without_reloading(run, how, first):
    buffer, save = [], getattr(run, how)
    run.at(2, run.append, "mark 0\n").at(4, lambda: buffer.append(run.file.read_text() + first))
    run.at(6, lambda: save(buffer[0] + "stop at epoch 1\n"))
    assert run.at(8, lambda: save(buffer[0] + "stop at epoch 2\n")).go().iteration == 20


def test_the_response_is_in_the_file_before_the_next_iteration(run, save):
    run.at(5, save, "mark 1").at(6, lambda: run.marks.append(run.answers()))
    assert run.go().marks == [1, [("mark", "SUCCESS", 5)]]


def test_deleting_a_waiting_entry_cancels_it(run, save):
    run.at(2, run.append, "stop at epoch 2\nmark 1 at epoch 3\n")
    run.at(9, lambda: save(run.entries()[1:])).go()
    assert (run.iteration, run.answers()) == (40, [("mark", "SUCCESS", 30)])


@pytest.mark.parametrize("text", ["", "[]", "# stop at epoch 2\n", "mark 1\n", None])
def test_emptying_replacing_or_removing_the_file_cancels_what_waits(run, save, text):
    run.at(2, save, "stop at epoch 2\n")
    run.at(9, run.file.unlink if text is None else lambda: save(text))
    assert run.go().iteration == 40


def test_deleting_a_line_from_a_stale_buffer_cancels_it(run, save):
    run.at(2, save, "mark 1\nstop at epoch 2\n").at(9, save, "mark 1\n# stop at epoch 2\nmark 2")
    assert (run.go().iteration, run.marks) == (40, [1, 2])


def test_editing_a_waiting_entry_replaces_it(run, save):
    run.at(2, run.append, "stop at epoch 2\n")
    run.at(9, lambda: save(run.file.read_text().replace('"value": 2', '"value": 3')))
    assert run.go().answers() == [("stop", "SUCCESS", 30)]


def test_the_server_overwriting_a_line_that_it_cannot_read_loses_nothing(run):
    run.at(2, post, run, 4, {"key": "epoch", "value": 1}).at(3, post, run, 1)
    run.at(5, run.append, "mark 2\n").at(5, post, run, 3)
    assert run.go().marks == [1, 2, 3, 4]


def test_writers_that_overwrite_each_other_within_one_long_iteration_are_heard(run, monkeypatch):
    def long_iteration():
        for _ in range(2):
            run.write("mark 1\n")
            harness.wait_until(lambda: "uid" in run.file.read_text())
        assert run.marks == []

    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    assert run.at(5, long_iteration).go().marks == [1, 1]


def test_a_writer_that_opened_the_file_before_our_rewrite_is_heard(run):
    run.write("# open\n")
    with run.file.open("ab", buffering=0) as file:
        for n in range(1, 4):
            run.at(5 * n, file.write, b"mark %d\n" % n)
        assert run.go().marks == [1, 2, 3]


@pytest.mark.parametrize("how", ["append", "write", "save"])
@pytest.mark.parametrize("step", [(inodes, "exchange"), (watcher.FileWatcher, "_write")])
def test_a_write_that_crosses_our_rewrite_is_heard(run, monkeypatch, how, step):
    real, crossed = getattr(*step), []

    def cross(*args):
        if not crossed:
            crossed.append(getattr(run, how)("mark 2\n"))
        real(*args)

    run.at(2, run.append, "mark 0\n").at(5, run.append, "mark 1\n")
    run.at(5, monkeypatch.setattr, *step, cross)
    assert run.go().marks == [0, 1, 2]


def test_a_line_that_crosses_a_rewrite_outlasts_a_kill_right_after_it(tmp_path, monkeypatch):
    def cross_and_copy(*args):
        monkeypatch.undo()
        run.append("mark 2\n")
        inodes.exchange(*args)
        shutil.copytree(run.out, tmp_path / "killed", ignore=shutil.ignore_patterns("*.tmp"))

    run = Run(tmp_path / "first")
    run.at(5, run.append, "mark 1\n").at(5, monkeypatch.setattr, inodes, "exchange", cross_and_copy)
    run.managed(trigger=None)
    assert Run(tmp_path / "killed").managed().marks == [1, 2]


def test_a_file_system_with_no_inode_numbers_runs_each_command_once(tmp_path, monkeypatch):
    monkeypatch.setattr(inodes, "_libc", None)
    monkeypatch.setattr(os.path, "sameopenfile", lambda *descriptors: True)
    run = Run(tmp_path)
    run.at(2, run.append, "mark 1\n").at(5, lambda: run.save(run.file.read_text() + "mark 2\n"))
    assert run.at(8, run.append, "mark 3\n").at(9, run.save, "mark 4\n").go().marks == [1, 2, 3, 4]


def test_a_file_in_which_nothing_is_a_command_is_copied_before_a_rewrite(run):
    text = "runs = {};\nplot(runs);\n"
    run.write(text)
    assert run.at(5, run.append, "mark 1\n").go().marks == [1]
    assert [path.read_text() for path in run.out.glob("commands.unread-*")] == [text]


def test_powershell_may_append_utf16_to_the_file_that_the_run_wrote(run):
    run.at(2, run.append, "mark 1\n").at(5, run.append, "mark 2\r\n".encode("utf-16-le"))
    assert run.go().marks == [1, 2]


def test_letters_in_another_encoding_harm_only_the_command_that_has_them(tmp_path):
    run = run_with(tmp_path, "# 学習率を下げる\nmark 1\nmark '学習を止める'\n".encode("cp932"))
    assert run.marks == [1]
    assert "save it as UTF-8" in run.bodies()[1]["message"]


def test_half_a_line_is_not_run_while_its_writer_is_at_work(tmp_path):
    run = Run(tmp_path)
    run.write("mark 1\n")
    with run.file.open("rb") as file:
        if inodes.has_writer(file.fileno()) is None:
            pytest.skip("this file system does not show its writers")
    files = []
    run.at(4, lambda: files.append(run.file.open("ab", buffering=0)))
    run.at(5, lambda: files[0].write(b"stop")).at(8, lambda: files[0].write(b" at epoch 3\n"))
    assert run.at(9, lambda: files[0].close()).go().iteration == 30


@pytest.mark.parametrize("seed", range(2))
def test_a_crowd_of_writers_loses_and_repeats_nothing(run, seed):
    generator, sent, buffer = random.Random(seed), [], []

    def shell():
        run.append(f"mark {len(sent)}\n")

    def editor():
        if not buffer or generator.random() < 0.3:
            buffer[:] = [run.file.read_text()]
        buffer.append(f"\nmark {len(sent)}\n")
        run.save("".join(buffer))

    def write():
        generator.choice([shell, editor, lambda: post(run, len(sent))])()
        sent.append(len(sent))

    run.at(1, post, run, -1)
    for iteration in range(2, 30):
        run.at(iteration, write)
        if generator.random() < 0.5:
            run.at(iteration, lambda: (shell(), sent.append(len(sent))))
    assert sorted(run.go().marks) == [-1, *sent]
    assert len(run.answers()) == len(run.marks)


def test_a_broken_file_is_left_alone_and_warned_of_once_until_it_is_mended(run, caplog):
    broken = '[\n  {"name": "mark", "body": 2},\n  {"name'
    run.at(2, run.append, "mark 1 at epoch 1\n").at(5, run.write, broken)
    run.at(20, lambda: run.marks.append(run.file.read_text()))
    run.at(21, run.append, '": "stop"}]').go()
    assert (run.marks, run.iteration) == ([1, broken, 2], 21)
    assert caplog.text.count("cannot be read: line 3, column 4") == 1


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkdir, "a folder"),
        (os.mkfifo, "a pipe"),
        (lambda path: os.symlink(path, path), "symbolic links"),
        (lambda path: path.touch() or os.truncate(path, 2**24 + 1), "limit of 16 MiB"),
    ],
)
def test_something_else_in_the_files_place_is_refused_once(tmp_path, caplog, make, cause):
    run = Run(tmp_path)
    run.at(5, make, run.file).at(20, lambda: os.rename(run.file, tmp_path / "away"))
    assert run.at(25, run.write, "stop").go().iteration == 25
    assert caplog.text.count(cause) == 1


def test_commands_run_once_on_a_full_disk_and_are_answered_later(tmp_path, monkeypatch, caplog):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = Run(tmp_path)
    run.at(4, monkeypatch.setattr, journal.Journal, "flush", full)
    run.at(5, run.append, "mark 1\n").at(7, run.append, "mark 2\n").at(20, monkeypatch.undo).go()
    assert run.marks == [1, 2]
    assert run.answers() == [("mark", "SUCCESS", 5), ("mark", "SUCCESS", 7)]
    assert caplog.text.count("No space left") == 1


def test_a_link_stays_a_link_and_the_mode_is_kept(tmp_path):
    run, target = Run(tmp_path / "out"), tmp_path / "plan"
    target.write_text("mark 1\n")
    target.chmod(0o660)
    run.file.symlink_to(target)
    assert run.at(5, run.append, "mark 2\n").go().marks == [1, 2]
    assert run.file.is_symlink()
    assert (len(json.loads(target.read_text())), target.stat().st_mode & 0o777) == (2, 0o660)


def test_an_unchanged_file_costs_one_stat_an_iteration(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 3600)  # Holds off the work of once a second.
    run, calls = Run(tmp_path), []
    run.write("mark 1\n" * 50 + "stop at epoch 9\n")

    def spy(name, real):
        def call(*args, **kwargs):
            if threading.current_thread() is threading.main_thread():
                calls.append((name, args))
            return real(*args, **kwargs)

        return call

    def count():
        for name in ("stat", "fstat", "open", "pread", "listdir"):
            monkeypatch.setattr(os, name, spy(name, getattr(os, name)))

    run.at(10, count).at(30, monkeypatch.undo).go()
    assert calls == [("stat", (str(run.file),))] * 20


def test_an_idle_run_asks_the_other_ranks_for_nothing(tmp_path, monkeypatch):
    def poll(steering, real=executor.Steering.poll):
        requests[run.iteration] = real(steering)
        return requests[run.iteration]

    def wait_for_beats():
        path, times = tmp_path / ".commands.heartbeat", set()
        harness.wait_until(lambda: times.add(path.read_text()) or len(times) > 3)

    run, requests = Run(tmp_path), {}
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(executor.Steering, "poll", poll)
    run.at(10, wait_for_beats).at(20, run.append, "mark 1\n").go()
    assert [requests[iteration] for iteration in range(5, 21)] == [False] * 15 + [True]


def test_a_finished_run_leaves_no_stray_files(tmp_path):
    run_with(tmp_path, "mark 1")
    hidden = [".chainer_ext.lock", ".chainerui_commands", ".commands.heartbeat"]
    assert sorted(os.listdir(tmp_path)) == [*hidden, "commands", "commands.journal"]


WORDS = [
    *re.findall(r"\w+", "stop snapshot set until mark at epoch iteration lr main null NaN 1e999"),
    *".=,:#[]{}\"'“\\\0\ufeff03２²٣",
    *("//", "/*", "*/", "```", "\\ud800", "-1", "0.5"),
]
KEYS = "name request response body schedule key value uid revision created_at status hyperparam"
TEXT = st.lists(st.sampled_from([*WORDS, " ", "\n", "9" * 5000]), max_size=12)
VALUES = st.recursive(
    st.one_of(st.none(), st.integers(), st.floats(), st.sampled_from([*WORDS, "\ud800", "0" * 16])),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from([*KEYS.split(), "lr", "target", "epoch"]), inner, max_size=4
        )
    ),
    max_leaves=8,
)
ENTRIES = st.fixed_dictionaries(
    {"name": st.sampled_from(["set", "until", "mark"])},
    optional=dict.fromkeys(["body", "schedule", "request", "response", "uid", "revision"], VALUES),
)
CONTENTS = st.one_of(
    st.binary(max_size=40),
    st.builds(str.encode, TEXT.map("".join), st.sampled_from(["utf-8", "utf-16"])),
    TEXT.map(" ".join),
    VALUES.map(json.dumps),
    st.lists(ENTRIES, max_size=3).map(json.dumps),
)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["write", "append", "save"]), CONTENTS), max_size=6))
def test_no_bytes_in_the_file_crash_or_hang_a_training(tmp_path_factory, writes):
    run = Run(tmp_path_factory.mktemp("bytes"))
    run.extension.add_receiver("stop", lambda trainer, body: None)
    run.extension.add_receiver("set_length", lambda trainer, body: None)
    for iteration, (how, content) in enumerate(writes, 1):
        run.at(iteration, getattr(run, how), content)
    run.at(20, run.save, "mark 'last'").go()
    assert (run.iteration, run.marks[-1]) == (40, "last")
    json.loads(run.file.read_bytes().decode("ascii"), parse_constant=pytest.fail)
