"""Whatever fails or dies during a commit, the last good file stays."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
import threading
import time

import numpy
import pytest

from chainer_ext._fs import atomic
from chainer_ext._npz import direct
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.writer import write_npz

STEPS = [("fsync", 1), ("link", 1), ("replace", 1), ("replace", 2), ("fsync", 2)]

# Replaces `now` and keeps `before`, but stops dead ahead of one system call.
WRITER = """
import os, sys
from chainer_ext._fs import atomic

name, nth = sys.argv[1], int(sys.argv[2])
real, calls = getattr(os, name), []

def stall(*args):
    calls.append(args)
    if len(calls) == nth:
        print("stalled", flush=True)
        sys.stdin.read()
    return real(*args)

setattr(os, name, stall)
with atomic.commit("now", keep_previous="before") as file:
    file.write(b"new")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "now").write_bytes(b"old")
    (tmp_path / "before").write_bytes(b"older")
    return tmp_path


@pytest.fixture
def stalled(folder):
    processes = []

    def start(name, nth):
        command = [sys.executable, "-c", WRITER, name, str(nth)]
        processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert processes[-1].stdout.readline() == b"stalled\n"
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def held(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fail(monkeypatch, name, nth=1, code=errno.EIO, module=os):
    real, calls = getattr(module, name), []

    def faulty(*args):
        calls.append(args)
        if nth in (len(calls), None):
            paths = [arg for arg in args[:1] if isinstance(arg, str)]
            raise OSError(code, os.strerror(code), *paths)
        return real(*args)

    monkeypatch.setattr(module, name, faulty)
    return calls


def replace_now():
    with atomic.commit("now", keep_previous="before") as file:
        file.write(b"new")


def test_the_file_is_synced_before_any_name_changes_and_the_folder_after(folder, monkeypatch):
    seen, fsync = [], os.fsync

    def watch(descriptor):
        status = os.fstat(descriptor)
        what = "folder" if stat.S_ISDIR(status.st_mode) else status.st_size
        seen.append((what, held(folder)["now"], held(folder)["before"]))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watch)
    replace_now()
    assert seen == [(3, b"old", b"older"), ("folder", b"new", b"old")]
    atomic.write_bytes("now", b"quick", durable=False)
    assert len(seen) == 2
    assert held(folder) == {"now": b"quick", "before": b"old"}


@pytest.mark.parametrize(("name", "nth"), [step for step in STEPS if step[0] != "link"])
def test_a_failing_step_names_the_file_and_loses_nothing(folder, monkeypatch, name, nth):
    fail(monkeypatch, name, nth)
    with pytest.raises(OSError, match="Input/output") as caught:
        replace_now()
    assert caught.value.filename == "now"
    files = held(folder)
    assert sorted(files) == ["before", "now"]
    assert files["now"] == (b"new" if (name, nth) == ("fsync", 2) else b"old")
    assert b"old" in files.values()


@pytest.mark.parametrize(("name", "nth"), STEPS)
def test_a_kill_at_each_step_leaves_a_whole_file_and_the_rest_is_swept(folder, stalled, name, nth):
    process = stalled(name, nth)
    process.kill()
    process.wait()
    atomic.sweep(folder)
    files = held(folder)
    assert sorted(files) == ["before", "now"]
    assert (files["now"], files["before"]) in [
        (b"old", b"older"),
        (b"old", b"old"),
        (b"new", b"old"),
    ]
    last = files["now"]
    replace_now()
    assert held(folder) == {"now": b"new", "before": last}


@pytest.mark.parametrize("elsewhere", [False, True], ids=["this-host", "another-host"])
def test_a_live_writers_temporaries_are_never_swept(folder, stalled, monkeypatch, elsewhere):
    process = stalled("replace", 1)
    hidden = [path for path in folder.iterdir() if path.name.startswith(".")]
    assert len(hidden) == 2
    for path in hidden:
        assert "snapshot" not in path.name
        os.utime(path, (0, 0))
    if elsewhere:
        monkeypatch.setattr(atomic, "this_machine", lambda: "elsewhere")
    atomic.sweep(folder)
    process.communicate()
    assert process.returncode == 0
    assert held(folder) == {"now": b"new", "before": b"old"}


@pytest.mark.parametrize("locks", [True, False])
def test_another_hosts_temporary_goes_once_it_has_lain_still(folder, monkeypatch, locks):
    if not locks:
        fail(monkeypatch, "flock", None, errno.ENOLCK, fcntl)
    leftover, users = folder / ".chainer_ext-00000000-1-00000000.tmp", folder / ".notes.tmp"
    for path in (leftover, users):
        path.write_bytes(b"half")
    atomic.sweep(folder)
    assert leftover.exists()
    for path in (leftover, users):
        os.utime(path, (0, time.time() - 3600))
    atomic.sweep(folder)
    atomic.sweep(folder / "absent")
    replace_now()
    assert sorted(held(folder)) == [".notes.tmp", "before", "now"]


def test_an_interrupted_block_changes_nothing(folder):
    with pytest.raises(KeyboardInterrupt), atomic.commit("now", keep_previous="before") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert held(folder) == {"now": b"old", "before": b"older"}


@pytest.mark.parametrize("code", [errno.EPERM, errno.EXDEV], ids=["no-links", "other-disk"])
def test_the_previous_file_is_kept_where_it_cannot_be_linked(folder, monkeypatch, code):
    fail(monkeypatch, "link", code=code)
    replace_now()
    assert held(folder) == {"now": b"new", "before": b"old"}


def test_without_links_a_failed_rename_puts_the_old_file_back(folder, monkeypatch):
    fail(monkeypatch, "link", code=errno.EPERM)
    fail(monkeypatch, "replace", 2)
    with pytest.raises(OSError, match="now"):
        replace_now()
    assert held(folder) == {"now": b"old"}


def test_a_folder_that_cannot_be_synced_is_no_error(folder, monkeypatch):
    fail(monkeypatch, "fsync", 2, errno.EINVAL)
    replace_now()
    assert held(folder)["now"] == b"new"


@pytest.mark.parametrize(
    ("path", "kind"),
    [("absent/f", FileNotFoundError), (".", IsADirectoryError), ("now/f", NotADirectoryError)],
)
def test_a_bad_path_raises_the_usual_error_under_its_own_name(folder, path, kind):
    with pytest.raises(kind) as caught:
        atomic.write_bytes(path, b"")
    assert caught.value.filename == path


def test_the_mode_follows_the_umask_and_the_longest_name_works(folder):
    usual = os.umask(0o027)
    try:
        atomic.write_bytes("n" * 255, b"")
    finally:
        os.umask(usual)
    assert stat.S_IMODE(os.stat("n" * 255).st_mode) == 0o640


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_from_the_first_byte(folder, mode):
    os.chmod("now", mode)
    with atomic.commit("now") as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
    assert stat.S_IMODE(os.stat("now").st_mode) == mode


def test_a_symbolic_link_stays_and_its_target_is_replaced(folder):
    os.symlink("now", "latest")
    atomic.write_bytes("latest", b"new")
    assert os.readlink("latest") == "now"
    assert held(folder)["now"] == b"new"


def test_a_fifo_is_written_to_and_not_replaced(folder):
    os.mkfifo("fifo")
    state = {"a": numpy.arange(3_000_000)}
    producer = threading.Thread(target=write_npz, args=("fifo", state))
    producer.start()
    with Archive("fifo") as archive:
        assert numpy.array_equal(archive.read("a"), state["a"])
    producer.join()
    assert stat.S_ISFIFO(os.stat("fifo").st_mode)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(direct, "is_suitable", lambda descriptor: True)
    return {"a": numpy.arange(2_700_001), "b": numpy.arange(5)}


@pytest.mark.parametrize("nth", [1, 3, 6, 7], ids=["first", "middle", "last-blocks", "tail"])
def test_a_disk_that_fills_during_a_direct_write_loses_nothing(folder, monkeypatch, large, nth):
    fail(monkeypatch, "pwrite", nth, errno.ENOSPC)
    with pytest.raises(OSError, match=r"No space.*'now'"):
        write_npz("now", large, keep_previous="before")
    assert held(folder) == {"now": b"old", "before": b"older"}
    assert "chainer_ext-disk" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("trouble", ["refused", "short", "no-thread", "not-local"])
def test_a_large_file_is_whole_where_direct_writes_do_not_work(folder, monkeypatch, large, trouble):
    pwrite = os.pwrite
    if trouble == "refused":
        monkeypatch.setattr(fcntl, "fcntl", lambda *args: 0)
        fail(monkeypatch, "pwrite", 2, errno.EINVAL)
    elif trouble == "short":
        monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:1_000_001], at))
    elif trouble == "no-thread":
        monkeypatch.setattr(threading.Thread, "start", _refuse_threads)
    else:
        monkeypatch.setattr(direct, "is_suitable", lambda descriptor: False)
    write_npz("now", large)
    with Archive("now") as archive:
        assert all(numpy.array_equal(archive.read(key), large[key]) for key in large)


def test_a_direct_write_that_fails_just_as_the_block_ends_is_not_overlooked(folder, monkeypatch):
    ending = threading.Event()

    class Overtaken(direct.DirectSink):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            if name == "_error" and threading.current_thread() is threading.main_thread():
                if not self._full.empty() and armed:
                    ending.set()
                    self._thread.join()
            elif name == "_thread" and armed:
                ending.set()
            return value

    def pwrite(*args):
        assert ending.wait(60)
        raise OSError(errno.ENOSPC, "No space")

    armed = False
    monkeypatch.setattr(os, "pwrite", pwrite)
    with open("new", "wb") as file, pytest.raises(OSError, match="No space"):  # noqa: SIM117
        with Overtaken(file.fileno()) as sink:
            sink.write(bytes(direct._BUFFER_BYTES))
            armed = True


def _refuse_threads(thread):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("items", [200_000, 3_000_000], ids=["buffered", "direct"])
def test_a_real_limit_on_file_size_is_reported_and_loses_nothing(folder, items):
    script = f"""
import resource, numpy
from chainer_ext._npz.writer import write_npz
resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_001, 1_000_001))
write_npz("now", dict(a=numpy.ones({items})), keep_previous="before")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("File too large: 'now'\n")
    assert held(folder) == {"now": b"old", "before": b"older"}


def test_the_empty_temporary_of_a_process_that_nobody_has_collected_is_swept(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        temporary = tmp_path / f".chainer_ext-{atomic.this_machine()}-{process.pid}-00000000.tmp"
        temporary.touch()
        atomic.sweep(tmp_path)
        assert temporary.exists()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        atomic.sweep(tmp_path)
        assert not temporary.exists()
