"""Background writes see the state as it was, land in order, and outlive the main thread."""

import signal
import subprocess
import sys
import threading
import weakref

import numpy
import pytest

import harness
from chainer_ext._npz import background, parallel
from chainer_ext._npz.writer import write_npz

PRELUDE = """
import atexit, os, sys, threading, numpy
from chainer_ext._npz import background
from chainer_ext._npz.writer import write_npz
state = {"a": numpy.arange(3_000_000)}
def save(copies):
    write_npz("f.npz", copies)
"""


@pytest.fixture(autouse=True)
def _released():
    yield
    background.release()


def run(folder, script):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stderr


def after(event, action):
    def write(copies):
        assert event.wait(60)
        return action(copies)

    return write


def test_the_write_sees_the_state_at_the_call_whatever_happens_later():
    large = numpy.arange(1_500_000.0).reshape(1000, 1500)
    state = {
        "small": numpy.arange(3),
        "large": large.copy(),
        "fortran": large.copy(order="F"),
        "strided": large.copy()[::2, ::-3],
        "dates": numpy.arange(20_000).astype(">M8[s]"),
        "scalar": numpy.asarray(2.5),
    }
    wanted = {key: array.copy() for key, array in state.items()}
    nested = numpy.asarray({"items": [1]})
    go = threading.Event()
    future = background.submit({**state, "nested": nested}, after(go, dict))
    for array in state.values():
        array[...] = numpy.zeros((), array.dtype)
    nested[()]["items"].append(2)
    assert not future.done()
    assert not future.cancel()
    go.set()
    copies = future.result()
    assert copies.pop("nested")[()] == {"items": [1]}
    assert list(copies) == list(wanted)
    for key, array in wanted.items():
        assert (copies[key].dtype, copies[key].tobytes()) == (array.dtype, array.tobytes())


def test_a_signal_handler_may_save_while_its_thread_is_copying(monkeypatch):
    for_each, futures = parallel.for_each, {}

    def save(value):
        state = {"a": numpy.full(100_000, value)}
        futures[value] = background.submit(state, lambda copies: set(copies["a"].tolist()))

    def signalled(*args):
        monkeypatch.undo()
        for_each(*args)
        signal.raise_signal(signal.SIGUSR2)

    monkeypatch.setattr(parallel, "for_each", signalled)
    usual = signal.signal(signal.SIGUSR2, lambda *_: save(2))
    try:
        save(1)
    finally:
        signal.signal(signal.SIGUSR2, usual)
    assert {value: future.result() for value, future in futures.items()} == {1: {1}, 2: {2}}


def test_the_buffer_is_reused_grows_when_it_must_and_is_freed_on_release():
    def buffer_for(items):
        state = {"a": numpy.ones(items)}
        return background.submit(state, lambda copies: weakref.ref(copies["a"].base)).result()

    first = buffer_for(100_000)
    assert buffer_for(100_100)() is first() is not None
    larger = buffer_for(1_000_000)
    harness.wait_until(lambda: first() is None, "the writer to let go of the first")
    assert larger() is not None
    background.release()
    harness.wait_until(lambda: larger() is None, "the writer to let go of the second")


@pytest.mark.parametrize("second", ["foreground", "background"])
def test_a_later_save_waits_and_lands_later(tmp_path, second):
    path, go, order = tmp_path / "f.npz", threading.Event(), []

    def save(copies):
        write_npz(path, copies)
        order.append(copies["a"][0])

    background.submit({"a": numpy.full(50_000, 1)}, after(go, save))
    later = {"a": numpy.full(50_000, 2)}
    thread = threading.Thread(
        target=lambda: save(later) if second == "foreground" else background.submit(later, save)
    )
    thread.start()
    thread.join(0.2)
    assert thread.is_alive()
    go.set()
    thread.join()
    background.wait()
    assert order == [1, 2]
    assert numpy.load(path)["a"][0] == 2


def test_an_error_stays_with_its_future_and_harms_no_later_write():
    failed = background.submit({}, lambda copies: 1 / 0)
    background.wait()
    assert background.submit({}, len).result() == 0
    with pytest.raises(ZeroDivisionError):
        failed.result()


def test_a_callback_may_save_again():
    go, results = threading.Event(), []
    future = background.submit({}, after(go, len))
    future.add_done_callback(lambda _: results.append(background.submit({}, len).result()))
    go.set()
    background.wait()
    assert results == [0]


@pytest.mark.parametrize(
    "script",
    [
        "background.submit(state, lambda c: (threading.main_thread().join(), save(c)))",
        "atexit.register(background.submit, state, save)",
    ],
    ids=["in-flight", "submitted-at-exit"],
)
def test_a_write_is_finished_at_interpreter_exit(tmp_path, script):
    assert run(tmp_path, script) == ""
    assert numpy.array_equal(numpy.load(tmp_path / "f.npz")["a"], numpy.arange(3_000_000))


def test_only_an_error_that_nobody_collected_is_logged_at_exit(tmp_path):
    stderr = run(
        tmp_path,
        """
background.submit(state, lambda c: write_npz("seen/f.npz", c)).exception()
background.submit(state, lambda c: write_npz("unseen/f.npz", c))
""",
    )
    assert stderr.count("A background save failed") == 1
    assert "'unseen/f.npz'" in stderr


def test_a_forked_child_neither_waits_for_the_parents_write_nor_spoils_it(tmp_path):
    run(
        tmp_path,
        """
go = threading.Event()
background.submit(state, lambda c: (go.wait(), save(c)))
if os.fork() == 0:
    background.submit({"a": -state["a"]}, lambda c: write_npz("child.npz", c))
    sys.exit()
assert os.wait()[1] == 0
go.set()
""",
    )
    assert numpy.load(tmp_path / "f.npz")["a"][-1] == 2_999_999
    assert numpy.load(tmp_path / "child.npz")["a"][-1] == -2_999_999
