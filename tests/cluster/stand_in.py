"""Trainings of a few lines on the real signal watch. With no Chainer, they start at once."""

import sys

PRELUDE = """
import os, signal, subprocess, sys, time
from chainer_ext._engine import launcher_events
from chainer_ext._engine import progress
from chainer_ext._engine import signals

class Alone:
    rank, size = 0, 1
    broadcast = staticmethod(lambda value: value)
    allgather = staticmethod(lambda value: [value])

def say(line):
    os.write(1, f"{line}\\n".encode())

def until(condition):
    while not condition():
        time.sleep(0.005)

def pause():
    say("waiting")
    until(lambda: os.path.exists("go"))

def train(save=lambda: None, numbers=signals.STOP_SIGNALS):
    with signals.SignalWatch(numbers) as watch:
        watch.ready(Alone)
        say("training")
        until(lambda: watch.received)
        say(f"got {signal.Signals(watch.received).name}")
        save()
        launcher_events.emit("interrupted")

def launches():
    with open("launches", "a") as file:
        file.write("x")
        return file.tell()
"""


def python(source):
    return [sys.executable, "-c", PRELUDE + source]
