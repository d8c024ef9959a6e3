"""Runs ``docs/examples/requeue.sbatch`` on a real one-node Slurm. It is not part of the tests.

    sudo apt-get install slurmctld slurmd slurm-client munge iproute2
    sudo /path/to/venv/bin/python tests/cluster/slurm_trial.py

The cluster lives in a temporary folder, and in network and process namespaces of its own, so it
meets no other Slurm and nothing outlasts it. The MPI is the one beside that Python.

One training with ``MultiprocessIterator`` workers reaches its time limit, is preempted and is
cancelled. It must save at once each time, and end with the unbroken run's weights. Then one task
of an array is requeued beside its sibling, and a job that hangs under ``srun`` is restarted.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[0] = str(TESTS)

import harness  # noqa: E402

SCRIPT = TESTS.parent / "docs/examples/requeue.sbatch"
TIME_LIMIT_AT, PREEMPTED_AT, CANCELLED_AT = 7, 16, 28
OPTIONS = {"iterator": "process", "style": "chainermn", "plugin": TESTS / "cluster/saboteur.py"}
PATIENCE = 300
CONFIGURATION = """
ClusterName=trial
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def call(*words, check=True):
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    assert not (check and done.returncode), f"{words} failed:\n{done.stderr}"
    return done.stdout.strip()


def wait_until(condition, what):
    harness.wait_until(lambda: condition() or time.sleep(0.3), what, PATIENCE)


def start_cluster(folder):
    call("ip", "link", "set", "lo", "up")
    # Without an address other than 127.0.0.1, getaddrinfo says that there is no IPv4.
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    host = os.uname().nodename.partition(".")[0]
    (folder / "hosts").write_text(f"127.0.0.1 localhost {host} {os.uname().nodename}\n")
    call("mount", "--bind", folder / "hosts", "/etc/hosts")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    call("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    flags = [f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items()]
    daemons = [harness.Process(["munged", "--foreground", "--force", *flags], folder)]
    wait_until((folder / "munge.socket").exists, "munged")
    daemons += [harness.Process([name, "-D"], folder) for name in ("slurmctld", "slurmd")]

    def is_up():
        for daemon in daemons:
            assert daemon.popen.poll() is None, daemon.output
        return call("sinfo", "--noheader", "--format=%T", check=False) == "idle"

    wait_until(is_up, "the node")


class Job:
    @classmethod
    def submit(cls, *flags):
        return cls(call("sbatch", "--parsable", *flags, SCRIPT))

    def __init__(self, number):
        self.id = number
        self._log = Path(f"slurm-{self.id}.out")

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", call("scontrol", "show", "job", self.id))[1]

    def wait_for(self, state):
        def reached():
            now = self.field("JobState")
            assert now in (state, "PENDING", "RUNNING", "COMPLETING"), f"{now}:\n{self.output}"
            return now == state

        wait_until(reached, state)

    def wait_for_pause(self, iteration):
        def paused():
            assert self.field("JobState") in ("PENDING", "RUNNING"), self.output
            return re.search(rf"^iteration {iteration}\n(.*\n)*waiting\n", self.output, re.M)

        wait_until(paused, f"iteration {iteration}")

    def restart(self):
        self.wait_for("PENDING")
        # It would wait 2 minutes. A start at once can fail with "Job credential revoked".
        call("scontrol", "update", f"JobId={self.id}", "StartTime=now+3")


def require_saved(iteration, event):
    newest = json.loads(call("chainer-ext", "ls", "result", "--json"))[0]
    assert (newest["resume"], newest["iteration"]) == (True, iteration), newest
    print(f"{event}: saved at iteration {iteration} ({newest['reason']}).", flush=True)


def write_script(folder, options):
    """Enter ``folder``, and write the ``train.py`` that runs ``job.py`` there."""
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    Path("train.py").write_text(
        "import os, runpy, sys\n"
        "task = os.environ.get('SLURM_ARRAY_TASK_ID', '')\n"
        f"sys.argv[1:] = [{json.dumps(options, default=str)!r}.replace('TASK', task)]\n"
        f"runpy.run_path({str(harness.JOB)!r}, run_name='__main__')\n"
    )


def array_trial(folder):
    pause = [[5, 0, "await_signal"]]
    write_script(folder, {"out": "resultTASK", "plugin": OPTIONS["plugin"], "sabotage": pause})
    array = Job.submit("--array=0-1", "--ntasks=1").id
    sibling, task = Job(f"{array}_0"), Job(f"{array}_1")
    sibling.wait_for_pause(5)
    task.wait_for_pause(5)
    assert task.field("JobId") == array  # The one task whose id also names the whole array.
    call("scancel", "--batch", "--signal=USR1", task.id)
    task.restart()
    task.wait_for("COMPLETED")
    assert (task.field("Restarts"), "Resumed from" in task.output) == ("1", True)
    assert (sibling.field("JobState"), sibling.field("Restarts")) == ("RUNNING", "0")
    call("scancel", sibling.id)
    sibling.wait_for("CANCELLED")
    print("One task of an array was requeued, and its sibling ran on.", flush=True)


def hang_trial(folder):
    hang = [[8, 1, "hang_once", "sleep"]]
    manager = {"trigger": [3, "iteration"]}
    write_script(folder, {**OPTIONS, "sabotage": hang, "manager": manager})
    srun = f"srun --mpi={'pmix' if harness.is_open_mpi() else 'pmi2'} --kill-on-bad-exit=1"
    line = f"chainer-ext run --hang-timeout 10 --restarts 1 -- {srun} python train.py"
    job = Job(call("sbatch", "--parsable", "--ntasks=2", f"--wrap={line}"))
    job.wait_for("COMPLETED")
    assert "Lagging: rank 1 (" in job.output and "Resumed from" in job.output, job.output
    harness.assert_identical(harness.finals(folder), harness.finals(folder.parent / "unbroken"))
    print("A job that hung under srun was restarted, and ended exactly.")


def trial(folder):
    harness.run_job(folder / "unbroken", 2, manager=None, **OPTIONS)
    pauses = [
        [at, 0, action]
        for at in (TIME_LIMIT_AT, PREEMPTED_AT, CANCELLED_AT)
        for action in ("slow_disk", "await_signal")
    ]
    write_script(folder, {**OPTIONS, "commands": True, "sabotage": pauses})
    print(call("sinfo", "--version"), "with", "Open MPI" if harness.is_open_mpi() else "MPICH")

    job = Job.submit("--time=4")  # So the script's signal is due after one or two minutes.
    job.wait_for_pause(TIME_LIMIT_AT)
    job.restart()
    require_saved(TIME_LIMIT_AT, "Time limit")

    job.wait_for_pause(PREEMPTED_AT)
    call("scontrol", "requeue", job.id)  # As a preemption does: SIGTERM to every process.
    job.restart()
    require_saved(PREEMPTED_AT, "Preemption")

    job.wait_for_pause(CANCELLED_AT)
    call("scancel", job.id)
    job.wait_for("CANCELLED")
    require_saved(CANCELLED_AT, "scancel")

    again = Job.submit()
    again.wait_for("COMPLETED")
    assert (job.field("JobState"), job.field("Restarts")) == ("CANCELLED", "2")
    trained = re.findall(r"^iteration (\d+)$", job.output + again.output, re.MULTILINE)
    assert list(map(int, trained)) == list(range(1, 41)), trained
    harness.assert_identical(harness.finals(folder), harness.finals(folder / "unbroken"))
    print("Each iteration ran once, and the weights are the unbroken run's.")


def main():
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
    needed = ["chainer-ext", "mpiexec", "slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare"]
    missing = [name for name in needed if not shutil.which(name)]
    if missing or os.geteuid():
        sys.exit(f"This needs {', '.join(missing) or 'root'}.\n\n{__doc__}")
    if os.getppid() != 1 or sys.argv[1:] != ["--inside"]:
        flags = ["--net", "--pid", "--mount-proc", "--kill-child"]
        shell = ["bash", "-c", '"$@"; exit', "-"]  # As process 1, it reaps what Slurm orphans.
        os.execvp("unshare", ["unshare", *flags, *shell, sys.executable, __file__, "--inside"])
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    folder = Path(tempfile.mkdtemp(prefix="slurm-trial-"))
    folder.chmod(0o755)
    for name in ("state", "spool"):
        (folder / "cluster" / name).mkdir(parents=True)
    print(f"Working in {folder}, which stays if the trial fails.", flush=True)
    start_cluster(folder / "cluster")
    trial(folder)
    array_trial(folder / "array")
    hang_trial(folder / "hang")
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
