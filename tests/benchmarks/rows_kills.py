"""The rows in which real jobs are killed, in real time. As they mostly sleep, two run at once."""

import os
import random
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measure import ratio, table
from rows_training import MANAGER, RESNET, SMALL, WIDTH

import harness


class Step(NamedTuple):
    pid: float
    iteration: float
    began: float
    ended: float


class Job:
    """``killed_job.py`` in one folder."""

    def __init__(self, out, model, iterations, seconds, ranks=None):
        self.out, self._seconds, self._killed = out, seconds, {}
        script = [sys.executable, Path(__file__).with_name("killed_job.py")]
        words = [*harness.mpiexec(ranks, lockstep=False), *script, out, iterations, seconds, model]
        self.command = list(map(str, words))

    def start(self, *wrapper):
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        return subprocess.Popen([*map(str, wrapper), *self.command], **quiet)

    def steps(self):
        log = Path(f"{self.out}.steps")
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [Step(*map(float, line.split())) for line in lines]

    def wait_for_step(self, process):
        """Waits until a launch that has not been killed is training."""
        while not (steps := self.steps()) or steps[-1].pid in self._killed:
            assert process.poll() is None, "The job ended before its last kill."
            time.sleep(0.1)

    def kill(self, number, pid):
        self._killed[self.steps()[-1].pid] = time.monotonic()
        os.kill(pid, number)

    def pid(self, rank=0):
        return int(Path(f"{self.out}.pid{rank}").read_text())

    def losses(self):
        """Returns, for each kill, the seconds of work lost and the seconds until work went on."""
        steps = self.steps()
        breaks = [(last, first) for last, first in zip(steps, steps[1:]) if last.pid != first.pid]
        lost = [(last.iteration + 1 - first.iteration) * self._seconds for last, first in breaks]
        return lost, [first.began - self._killed[last.pid] for last, first in breaks]


def lost(setting):
    """Ends launches 10 to 30 seconds after their first step, in each way by turns."""
    count, earliest, latest = setting.scaled((10, 10, 30), (1, 0, 0))
    model = setting.scaled("resnet", 4)

    def measure(ranks):
        job = Job(setting.folder / f"on_{ranks}", model, 10**6, 0.1, ranks)
        draw, ways = random.Random(ranks or 1), [signal.SIGKILL, signal.SIGALRM]
        if ranks and harness.is_open_mpi():
            ways.append(signal.SIGTERM)
        for turn in range(count + 1):  # The last launch only shows where it has resumed.
            with job.start() as process:
                job.wait_for_step(process)
                time.sleep(draw.uniform(earliest, latest) if turn < count else 0)
                way = ways[turn % len(ways)] if turn < count else signal.SIGKILL
                rank = draw.randrange(ranks or 1)
                job.kill(way, process.pid if way == signal.SIGTERM else job.pid(rank))
        return job.losses()

    with ThreadPoolExecutor() as pool:
        results = dict(zip(["one rank", "two ranks"], pool.map(measure, [None, 2])))
    means = {name: [statistics.mean(work)] for name, (work, _) in results.items()}
    title = f"{RESNET}, killed or raising within 30 s of its launch"
    targets = (ratio(f"{name}, s", name, at_most=2.5) for name in means)
    yield table(f"{title}: mean work lost", "s", means, *targets)
    waits = {name: wait for name, (_, wait) in results.items()}
    yield table(f"{title}: from the death to the next iteration", "s", waits)


def kills(setting):
    """Eight minutes of training under ``run --restarts``, killed at four random moments."""
    iterations, count, seconds = setting.scaled((4800, 4, 0.1), (20, 1, 0.05))
    models = {SMALL: setting.scaled(WIDTH, 4), RESNET: setting.scaled("resnet", 8)}

    def measure(model):
        job = Job(setting.folder / f"killed_{model}", model, iterations, seconds)
        draw, began = random.Random(str(model)), time.monotonic()
        launcher = [sys.executable, "-m", "chainer_ext", "run", "--restarts", count, "--"]
        with job.start(*launcher) as process:
            for moment in sorted(draw.uniform(0, iterations * seconds) for _ in range(count)):
                time.sleep(max(began + moment - time.monotonic(), 0))
                job.wait_for_step(process)
                job.kill(signal.SIGKILL, job.pid())
        assert process.returncode == 0
        return job, time.monotonic() - began

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(measure, models.values()))
    for (state, model), (job, took) in zip(models.items(), results):
        unbroken = Job(setting.folder / f"unbroken_{model}", model, iterations, 0)
        assert unbroken.start().wait() == 0
        weights = {Path(f"{each.out}.weights").read_text() for each in (job, unbroken)}
        assert len(weights) == 1, "It did not end with the unbroken run's weights."
        # Each iteration counts once, for the time that it really took: a busy machine stretches it.
        useful = sum({step.iteration: step.ended - step.began for step in job.steps()}.values())
        title = f"{state}, killed about every 2 minutes, under run --restarts"
        target = 98 if state == SMALL else 95
        yield table(
            f"{title}: useful share of the time",
            "%",
            {MANAGER: [100 * useful / took]},
            ratio("ending with the unbroken weights, %", MANAGER, at_least=target),
        )
        each = dict(
            zip(["work trained again", "from the kill to the next iteration"], job.losses())
        )
        yield table(f"{title}: each kill", "s", each, *(ratio(f"{name}, s", name) for name in each))
