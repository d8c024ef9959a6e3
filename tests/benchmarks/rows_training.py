"""The rows about Manager, CommandsExtension and the hooked loop, in running trainings."""

import functools
import json
import math
import random
import resource
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import chainer
import contenders as c
import measure
import numpy
import psutil
import workloads
from contenders import CHAINER, CHAINER_STORED, OURS, PLAIN
from measure import ratio, table

import chainer_ext
from chainer_ext._engine import clocks
from chainer_ext._npz import background
from chainer_ext._steering.command import Command
from chainer_ext._steering.file.reconcile import revision_id
from chainer_ext._steering.file.render import Renderer
from chainer_ext._steering.journal import Journal
from chainer_ext._store import catalog, memory

MANAGER, STOCK = "Manager", "extensions.snapshot"
SMALL, RESNET = "10 MB", "ResNet-50 with Adam"
# A square layer of this width makes 10 MB with Adam's two moments.
WIDTH = 912


def _ten_megabytes(setting):
    width = setting.scaled(WIDTH, 4)
    optimizer = chainer.optimizers.Adam().setup(chainer.links.Linear(width, width))
    for param in optimizer.target.params():
        param.grad = numpy.random.standard_normal(param.shape).astype("f4")
    optimizer.update()
    return optimizer


def costs(setting):
    if setting.rehearsal:
        clocks.SHORTEST_SECONDS, clocks.SHORTEST_REFRESH_SECONDS = 0.2, 0.01
    yield from _costs(setting, SMALL, _ten_megabytes(setting), 5)
    yield from _costs(setting, RESNET, workloads.resnet_with_adam(setting), 1)


def _costs(setting, state, optimizer, slow_rounds):
    """Yields what a user pays for one state: for each save, for a kill, and for a resume."""
    out, path = setting.folder / "out", setting.folder / "state"
    auto = _train_with_auto(optimizer, out)
    updater = workloads.trainer_for(optimizer, out, 1).updater
    arrays = {
        k: a for k, a in workloads.state_of(updater).items() if a.dtype.kind == "f" and a.ndim
    }
    others = {n: one for n, one in c.everyone(updater, arrays).items() if n not in (OURS, c.NUMPY)}
    floor = others.pop(PLAIN)
    others[STOCK] = others.pop(CHAINER)
    others[f"{STOCK}, uncompressed"] = others.pop(CHAINER_STORED)
    stock_file = setting.folder / "stock"

    def stock_snapshot():
        # As the extension saves: with no fsync. Its file is kept for the resume below.
        return measure.milliseconds(chainer.serializers.save_npz, str(stock_file), updater)

    turns = {
        name: c.pausing(one, path) if one.start else c.saving(one, path)
        for name, one in others.items()
    }
    turns[STOCK] = stock_snapshot
    turns[f"{STOCK}, uncompressed"] = c.saving(
        c.Contender(lambda path: chainer.serializers.save_npz(str(path), updater, False)), path
    )
    pauses = {MANAGER: auto.pauses, **setting.interleave(turns, 3, few={STOCK: slow_rounds})}
    yield {**table(f"{state}: pause for each save", "ms", pauses), "pays": [state, "pause"]}

    shortest = max(auto.size / clocks.BYTES_PER_SECOND, clocks.SHORTEST_SECONDS)
    lost = {
        name: [max(statistics.median(samples) / 1e3 / clocks.SHARE_OF_TIME, shortest) / 2]
        for name, samples in pauses.items()
    }
    lost[MANAGER] = [auto.work_lost]
    title = f"{state}: mean work lost to a kill, computed from the intervals"
    yield {
        **table(title, "s", lost, ratio("Manager, s", MANAGER, at_most=2.5)),
        "pays": [state, "kill"],
    }

    def resume(folder):
        trainer = workloads.trainer_for(optimizer, folder, 10)
        assert chainer_ext.Manager("bench", trainer).resume()

    manager = c.Contender(lambda folder: workloads.signal_to_saved(optimizer, folder), resume)
    loaders = {MANAGER: manager, **{n: one for n, one in others.items() if one.load}}
    loaders[STOCK] = c.Contender(stock_file.rename, others[STOCK].load)
    loaders[c.READINTO] = floor
    files = {name: setting.folder / f"{state} {name}" for name in loaders}
    turns = {name: c.loading(one, files[name], arrays) for name, one in loaders.items()}
    samples = setting.interleave(turns, 3, few={STOCK: slow_rounds})
    for file in files.values():
        measure.remove(file)
    against_floor = ratio("Manager / readinto", MANAGER, c.READINTO)
    title = f"{state}: resume from the page cache"
    yield {**table(title, "ms", samples, against_floor), "pays": [state, "resume"]}

    left = {MANAGER: [100 * (1 - auto.share_of_time)]}
    yield table(
        f"{state}: throughput with the trigger auto",
        "%",
        left,
        ratio("of that with no snapshots, %", MANAGER, at_least=99),
    )
    yield table(
        f"{state}: written to the disk with the trigger auto",
        "MB/s",
        # Rounded, as the disk takes whole blocks and the lease is written too.
        {MANAGER: [round(auto.bytes_a_second / 1e6, 1)]},
        ratio("MB a second", MANAGER, at_most=2),
    )
    yield table(
        f"{state}: extra memory with the trigger auto",
        "MiB",
        {MANAGER: [auto.extra_mib]},
        ratio("beyond one copy of the state, MiB", MANAGER, at_most=64),
    )

    def interrupted():
        took = workloads.signal_to_saved(optimizer, out)
        measure.remove(out)
        return took

    yield table(
        f"{state}: from SIGTERM to a durable snapshot",
        "ms",
        setting.interleave({MANAGER: interrupted, PLAIN: c.saving(floor, path)}, 3),
        ratio("Manager / plain write", MANAGER, PLAIN),
    )


class _Auto(NamedTuple):
    """What a training with the trigger "auto" pays, once its first saves are over."""

    pauses: list  # In ms, for each refresh or save but the first.
    size: int
    work_lost: float
    share_of_time: float
    bytes_a_second: float
    extra_mib: float


def _train_with_auto(optimizer, out, saves=4):
    """Trains until it has saved so many times, and sets what it paid against auto's intervals."""
    newest, copies, files, written = out / "trainer_snapshot.npz", [], set(), []
    clock = SimpleNamespace(step_ended=None, keeper_bytes=0)

    class Watched(memory.SharedMemory):
        def copy(self, arrays):
            copies.append(SimpleNamespace(began=time.perf_counter(), gaps=[], cost=0.0))
            copies[-1].is_save = False
            return super().copy(arrays)

        def publish(self, state):
            super().publish(state)
            copies[-1].torn = time.perf_counter() - copies[-1].began

    def step(iteration):
        began, others = time.perf_counter(), time.process_time() - time.thread_time()
        time.sleep(0.05)
        if copies:  # The last copy is charged the time between steps, and other threads' time.
            gap, last = began - clock.step_ended, copies[-1]
            last.gaps.append(gap)
            last.cost += gap + time.process_time() - time.thread_time() - others
        if not background.is_busy() and newest.exists() and newest.stat().st_mtime_ns not in files:
            files.add(newest.stat().st_mtime_ns)
            copies[-1].is_save = True
        if iteration == 0 or len(files) >= saves:
            written.append(psutil.Process().io_counters().write_bytes)
            clock.keeper_bytes = sum(it.memory_info().rss for it in psutil.Process().children())
        clock.step_ended = time.perf_counter()

    def train():
        updater = workloads.Updater(optimizer, step)
        trainer = chainer.training.Trainer(updater, lambda _: len(files) >= saves, str(out))
        with mock.patch.object(memory, "SharedMemory", Watched), chainer_ext.Manager("b", trainer):
            trainer.run()

    growth = measure.growth_of_peak(train)
    auto = catalog.examine(str(newest)).record.notes["auto"]
    measure.remove(out)
    del copies[0]  # It also gets the buffer's pages.
    idle = statistics.median(gap for copy in copies for gap in copy.gaps)
    for copy in copies:  # The loop takes this long between two steps with no snapshots too.
        copy.cost -= idle * len(copy.gaps)
    interval = auto["interval"]
    refresh_interval = min(auto["refresh_interval"], interval)
    save = statistics.median(copy.cost for copy in copies if copy.is_save)
    refresh = statistics.median([copy.cost for copy in copies if not copy.is_save] or [0])
    refreshes = math.ceil(interval / refresh_interval) - 1
    # A kill between the start of a copy and the end of its checksum finds only the last save.
    torn = statistics.median(copy.torn for copy in copies) / refresh_interval
    return _Auto(
        pauses=[copy.gaps[0] * 1e3 for copy in copies],
        size=auto["size"],
        work_lost=(1 - torn) * refresh_interval / 2 + torn * interval / 2,
        share_of_time=(save + refreshes * refresh) / interval,
        bytes_a_second=(written[-1] - written[0]) / saves / interval,
        extra_mib=growth + (clock.keeper_bytes - auto["size"]) / measure.MIB,
    )


def long_log(setting):
    optimizer, out = _ten_megabytes(setting), setting.folder / "out"
    keys = ("main/loss", "main/accuracy", "validation/main/loss", "elapsed_time")

    def row(n):
        return {**{key: random.random() for key in keys}, "epoch": n // 100, "iteration": n}

    def pauses(rows):
        began, ended = [], []
        report = chainer.training.extensions.LogReport(trigger=lambda trainer: False)
        report.log.extend(map(row, range(rows)))

        def step(iteration):
            began.append(time.perf_counter())
            background.wait()  # Stands for the training between two snapshots.
            report.log.append(row(rows + iteration))
            ended.append(time.perf_counter())

        trainer = workloads.trainer_for(optimizer, out, 8, step)
        trainer.extend(report)
        with chainer_ext.Manager("bench", trainer, trigger=(1, "iteration")):
            trainer.run()
        measure.remove(out)
        # The first save of a launch also encodes the rows so far.
        return statistics.median(b - a for a, b in zip(ended[1:], began[2:])) * 1e3

    turns = {
        "100 rows": lambda: pauses(100),
        "100,000 rows": lambda: pauses(setting.scaled(100_000, 300)),
    }
    yield table(
        "10 MB and a long log: pause for a save",
        "ms",
        setting.interleave(turns, 3, few=dict.fromkeys(turns, 3)),
        ratio("100,000 rows / 100 rows", "100,000 rows", "100 rows", at_most=3),
    )


def status(setting):
    optimizer = chainer.optimizers.SGD().setup(chainer.links.Linear(1, 1))
    new, snapshots, commands = "a new run", "5,000 snapshots", "100,000 answered commands"

    def train(name, iterations):
        trainer = workloads.trainer_for(optimizer, setting.folder / name, iterations)
        trainer.extend(chainer_ext.CommandsExtension())
        with chainer_ext.Manager("bench", trainer) as manager:
            manager.resume()
            trainer.run()

    for name in (new, snapshots, commands):
        train(name, 1)
    content = (setting.folder / snapshots / "trainer_snapshot.npz").read_bytes()
    for number in range(setting.scaled(5000, 3)):
        (setting.folder / snapshots / f"snapshot_iter_{number}.npz").write_bytes(content)
    journal = Journal(str(setting.folder / commands / "commands.journal"))
    for number in range(setting.scaled(100_000, 3)):
        uid = journal.receive(Command("take_snapshot")).uid
        journal.add("answered", uid=uid, response=_answered(number)["response"])
    journal.add("shown", revision=journal.revision + 1)
    journal.flush()
    text = Renderer().render(journal.listed(), revision_id(journal.run, journal.revision))
    (setting.folder / commands / "commands").write_bytes(text)
    train(commands, 2)

    def processor_time(name):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "chainer_ext", "status", setting.folder / name]
        shown = subprocess.check_output(command, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert ("SUCCESS" in shown) == (name == commands)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1e3

    turns = {name: functools.partial(processor_time, name) for name in (new, snapshots, commands)}
    yield table(
        "chainer-ext status: processor time",
        "ms",
        setting.interleave(turns, 5),
        *(ratio(f"{name} / {new}", name, new, at_most=3) for name in (snapshots, commands)),
    )


def idle(setting, comm=None):
    steps, window = setting.scaled((3000, 100), (20, 5))
    optimizer = chainer.optimizers.SGD().setup(chainer.links.Linear(1, 1))
    out, root = setting.folder / "out", comm is None or comm.rank == 0

    def meet():
        # Every rank's trainer makes the folder, so none may run while rank 0 replaces it.
        if comm is not None:
            comm.Barrier()

    def microseconds(managed, steered=False):
        stamps = []
        if root:
            out.mkdir()
            (out / "commands").write_text(json.dumps([_answered(n) for n in range(10)]))
        meet()

        def step(iteration):
            if iteration % window == 0:
                background.wait()  # The snapshot of the run's start is no idle cost.
                stamps.append(time.perf_counter())

        trainer = workloads.trainer_for(optimizer, out, steps, step)
        if steered:
            trainer.extend(chainer_ext.CommandsExtension())
        if managed:
            with chainer_ext.Manager("bench", trainer, comm=comm):
                trainer.run()
        else:
            trainer.run()
        meet()
        if root:
            measure.remove(out)
        # The median leaves out the windows in which another process had the core.
        return statistics.median(b - a for a, b in zip(stamps, stamps[1:])) / window * 1e6

    empty, alone, both = "an empty iteration", "Manager adds", "Manager and CommandsExtension add"
    turns = {
        empty: lambda: microseconds(False),
        alone: lambda: microseconds(True) - microseconds(False),
        both: lambda: microseconds(True, True) - microseconds(False),
    }
    where, limit, share = ("alone", 10, 1.5) if comm is None else ("on two ranks", 20, None)
    yield table(
        f"Idle cost of an iteration, {where}",
        "\N{MICRO SIGN}s",
        setting.interleave(turns, 9),
        *(ratio(f"{name} / {empty}", name, empty, at_most=share) for name in (alone, both)),
        ratio(f"{both}, \N{MICRO SIGN}s", both, at_most=limit),
    )


def _answered(number):
    moment = f"2026-01-05T10:00:00.{number:06d}"
    request = {"created_at": moment, "status": "OPEN", "body": None, "schedule": None}
    response = {"executed_at": moment, "epoch": 0, "iteration": number, "elapsed_time": 1.0}
    response.update(status="SUCCESS", body=None)
    return {"name": "take_snapshot", "request": request, "response": response}


def hooked(setting):
    steps = setting.scaled(20_000, 20)

    class Loop(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return {"loss": lambda model, x: done.append(x)}

    done = []
    batches = {"train": [{"x": 0}] * steps, "validation": [{"x": 0}]}

    def microseconds():
        done.clear()
        hooks = [chainer_ext.ExpandHook(["train/loss"], 1)]
        loop = Loop({}, str(setting.folder), None, batches, hook_freq=1, num_epochs=1, hooks=hooks)
        took = measure.milliseconds(loop.iterate, batches)
        assert len(done) == steps
        return took * 1e3 / steps

    name = "a step that does nothing, driven by ExpandHook"
    yield table(
        "The hooked loop's own cost",
        "\N{MICRO SIGN}s",
        setting.interleave({name: microseconds}, 7),
        ratio("a step, \N{MICRO SIGN}s", name, at_most=20),
    )
