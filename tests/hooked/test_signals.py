"""Signals and exceptions, with real signals to this process."""

import functools
import signal
import sys
import threading

import pytest
from hooked.rig import Loop, Recorder, crash, evaluate, hook, lists, send

import rig
from chainer_ext import IntervalHook, ShutdownRequest

SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


def with_listeners(loop):
    """Put hooks everywhere, some of them twice, behind others that fail. Returns the former."""
    top, child, grandchild, epoch, epoch_child, both = listeners = [Recorder() for _ in range(6)]
    fails, exits = hook(at_exception=lambda _: crash()), hook(at_exception=lambda _: sys.exit(3))
    loop.hooks += [fails, top, both, IntervalHook([exits, child, IntervalHook([grandchild], 9)], 9)]
    loop.epoch_hooks += [evaluate(), epoch, both, IntervalHook([epoch_child, both, child], 9)]
    return listeners


@pytest.mark.parametrize("action", [list, send, crash])
def test_handlers_are_held_only_during_iterate(action):
    before, during = handlers(), []
    loop = Loop()
    assert handlers() == before
    loop.actions = {0: lambda: during.extend(handlers()), 1: action}
    if action is list:
        loop.iterate(lists())
    else:
        with pytest.raises((SystemExit, ZeroDivisionError)):
            loop.iterate(lists())
    assert handlers() == before
    assert len(during) == 3 and not set(during) & set(before)


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize(("at", "step"), [(1, 2), (3, 3)], ids=["training", "evaluation"])
def test_a_signal_lets_the_step_finish_and_tells_each_hook_once(caplog, number, at, step):
    loop, seen = Loop(), []
    listeners = with_listeners(loop)
    loop.hooks.append(hook(at_exception=lambda _: seen.append(loop.get_global_step())))
    loop.actions[at] = lambda: (send(number), send(number))
    with pytest.raises(SystemExit) as raised:
        loop.iterate(lists(3, 3))
    assert raised.value.code == 0
    assert (len(loop.ran), seen) == (at + 1, [step])
    for listener in listeners:
        assert [type(exception) for exception in listener.exceptions] == [ShutdownRequest]
    assert str(listeners[0].exceptions[0]) == number.name
    assert "ZeroDivisionError: in mid-step" in caplog.text


def test_exit_code_comes_from_the_config():
    loop = Loop({"exit_code": 75})
    loop.actions[0] = send
    with pytest.raises(SystemExit) as raised:
        loop.iterate(lists())
    assert raised.value.code == 75


@pytest.mark.parametrize("config", [{}, {"num_steps": 1}, {"test_mode": True}])
def test_a_signal_in_the_very_last_callback_is_not_lost(config):
    loop, recorder = Loop(config, num_epochs=1), Recorder()
    loop.epoch_hooks += [hook(after_epoch=lambda epoch: send()), recorder]
    with pytest.raises(SystemExit):
        loop.iterate({"train": lists()["train"]})
    assert len(recorder.exceptions) == 1


def test_a_signal_is_heeded_between_steps_that_hook_freq_skips():
    loop = Loop(hook_freq=100)
    loop.actions[0] = send
    with pytest.raises(SystemExit):
        loop.iterate(lists(50))
    assert loop.get_global_step() == 1


@pytest.mark.parametrize("at", [1, 3], ids=["training", "evaluation"])
def test_an_exception_reaches_each_hook_once_and_is_raised_again(at):
    loop = Loop()
    listeners = with_listeners(loop)
    loop.actions[at] = crash
    with pytest.raises(ZeroDivisionError) as raised:
        loop.iterate(lists(3, 3))
    assert [listener.exceptions for listener in listeners] == [[raised.value]] * 6
    assert vars(raised.value) == {}


def test_a_loop_inside_a_step_finishes_with_that_step():
    outer, inner, recorder = Loop(), Loop(), Recorder()
    outer.hooks.append(recorder)
    outer.actions[1] = functools.partial(inner.iterate, lists())
    inner.actions[1] = send
    with pytest.raises(SystemExit):
        outer.iterate(lists())
    assert (inner.get_global_step(), outer.get_global_step()) == (6, 2)
    assert len(recorder.exceptions) == 1


def test_a_loop_in_another_thread_runs_and_says_that_it_gets_no_signals(caplog):
    loop = Loop()
    thread = threading.Thread(target=loop.iterate, args=[lists()])
    thread.start()
    thread.join()
    assert loop.get_global_step() == 6
    assert "main thread" in rig.warnings(caplog)[0]
