"""The catalogue of faults. Each takes a ``Trial``, and ends by checking its final weights."""

import functools
import os
import re
import shutil
import signal
import time

import psutil
import pytest
from cluster import damage, saboteur
from cluster.trial import (
    CHAINER_EXT,
    NEWEST,
    PERIOD,
    PREVIOUS,
    environment,
    need_namespaces,
    processes,
    signal_all,
    whole_iterations,
)

import harness

CATALOGUE = {}
SEVERAL_RANKS = {
    "lost_host",
    "no_shared_folder",
    "unequal_shards",
    "kill_one_rank",
    "sigterm_with_256_mib",
}


def fault(*variants):
    def enter(function):
        for variant in variants:
            name = f"{function.__name__}.{getattr(variant, '__name__', variant)}"
            CATALOGUE[name] = functools.partial(function, how=variant)
        if not variants:
            CATALOGUE[function.__name__] = function
        return function

    return enter


def _kill_at_random(trial, kill, **changes):
    reached = trial.random.randint(1, 18)
    process = trial.start(delay=0.003, events=[[20, None, "hang"]], **changes)
    process.wait_for(rf"^iteration {reached}$")
    time.sleep(trial.random.uniform(0, 0.02))  # Picks the moment within an iteration or a save.
    kill(process)
    trial.end(process)
    trial.resume_after_crash(reached)


@fault()
def kill_one_rank(trial):
    _kill_at_random(trial, lambda process: process.signal(signal.SIGKILL, trial.rank()))


@fault()
def kill_all(trial):
    _kill_at_random(trial, lambda process: signal_all(trial.folder, signal.SIGKILL))


@fault()
def kill_wrapper(trial):
    trial.options["iterator"] = "process"
    _kill_at_random(trial, lambda process: process.signal(signal.SIGKILL), wrap=[])


@fault()
def kill_holder_of_workers(trial):
    trial.options["iterator"] = "process"
    _kill_at_random(trial, lambda process: process.signal(signal.SIGKILL, 0))


@fault("write", *range(len(saboteur.COMMIT_CALLS) + 1))
def kill_in_commit(trial, how):
    at = trial.moment()
    final = trial.random.random() < 0.5
    at -= 0 if final else at % PERIOD
    blow = ["die_in_commit", how]
    if how == "write":
        blow = ["die_in_write", trial.random.randint(4096, 16384)]
    # A periodic save is written while the training goes on, so that waits for it.
    events = [[at, trial.rank(), "SIGTERM"] if final else [at + 1, None, "hang"]]
    trial.end(trial.start(wrap=[], sabotage=[[at, 0, *blow]], events=events))
    renamed = how != "write" and how >= len(saboteur.COMMIT_CALLS) - 1
    trial.resume(at if renamed else (at - 1) // PERIOD * PERIOD)


@fault()
def kill_and_restart(trial):
    process = trial.start(wrap=["--restarts", "1"], events=[[trial.moment(), 0, "wait"]])
    process.wait_for("^waiting")
    process.signal(signal.SIGKILL, trial.rank())
    process.wait_for("Restart 1 of 1")
    (trial.folder / "go").touch()
    assert "Resumed from" in trial.end(process, 0)
    trial.check()


@fault("sleep", "stop", "gil")
def rank_hangs(trial, how):
    rank = trial.rank()
    sabotage = [[trial.moment(), rank, "hang_once", how]]
    process = trial.start(wrap=["--hang-timeout", "4", "--restarts", "1"], sabotage=sabotage)
    output = trial.end(process, 0)
    assert f"Lagging: rank {rank} (" in output and "Resumed from" in output, output
    assert how == "stop" or "in hang_once" in output, output
    trial.check()


def _start_with_auto(trial, *sabotage, seconds_between_saves=600, **changes):
    """Start a job that refreshes its state in memory at every iteration."""
    trial.options["ballast"] = 8
    sabotage = [[0, None, "refresh_always", seconds_between_saves], *sabotage]
    return trial.start(manager={"exit_code": 75}, sabotage=sabotage, **changes)


@fault("kill", "raise")
def rank_dies_with_state_in_memory(trial, how):
    at, rank = trial.moment(), trial.rank()
    # Until rank 0 has waited for its writer, another rank's death might interrupt the checksum.
    process = _start_with_auto(trial, [at, None, "meet"], [at, rank, "die", how])
    trial.end(process)
    trial.resume(at - 1)


@fault()
def crashes_at_random(trial):
    """Five launches in a row die: at any moment, in any way, and between any saves."""
    draw, newest = trial.random, 0
    for _ in range(5):
        at = min(newest + draw.randint(2, 3), 19)
        how = draw.choice(["outside", "outside", "all", "raise", "raise", "copy", "checksum"])
        start = functools.partial(
            _start_with_auto, trial, seconds_between_saves=draw.choice([600, 0.01])
        )
        if how in ("outside", "all"):
            process = start(delay=0.003, events=[[min(at + 2, 20), None, "hang"]])
            process.wait_for(rf"^iteration {at}$")
            time.sleep(draw.uniform(0, 0.03))  # Picks the moment.
            if how == "all":
                signal_all(trial.folder, signal.SIGKILL)
            else:
                process.signal(signal.SIGKILL, trial.rank())
        elif how == "raise":
            process = start([at, None, "meet"], [at, trial.rank(), "die", how])
        else:
            process = start([at, 0, "die", how], events=[[at + 1, None, "hang"]])
        trial.end(process)
        earlier, newest = newest, max(whole_iterations(trial.out), default=0)
        assert newest >= earlier
        assert how != "raise" or newest == at - 1
        assert how not in ("copy", "checksum") or newest < at
    trial.resume(newest or None)


@fault()
def kill_all_with_state_in_memory(trial):
    process = _start_with_auto(trial, [trial.moment(), 0, "stall"], seconds_between_saves=0.01)
    process.wait_for("^waiting")
    saved = max(whole_iterations(trial.out), default=None)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # So that none sees another's death.
        signal_all(trial.folder, number)
    trial.end(process)
    trial.resume(saved)


@fault()
def sigterm_within_a_long_iteration(trial):
    """Open MPI kills its ranks before they reach a safe point. Elsewhere a scheduler does."""
    at = trial.moment()
    process = _start_with_auto(trial, [at, 0, "stall"])
    process.wait_for("^waiting")
    if trial.ranks and harness.is_open_mpi():
        process.signal(signal.SIGTERM)
    else:
        signal_all(trial.folder, signal.SIGTERM)
        process.signal(signal.SIGKILL, 0)
    process.wait()
    harness.wait_until(lambda: not processes(trial.folder), "every process to end")
    trial.resume(at - 1)


@fault("kill", "hang")
def restart_with_state_in_memory(trial, how):
    at = trial.moment()
    limit = ["--hang-timeout", "4"] if how == "hang" else []
    process = _start_with_auto(trial, [at, 0, "stall"], wrap=["--restarts", "1", *limit])
    process.wait_for("^waiting")
    if how == "kill":
        process.signal(signal.SIGKILL, trial.rank())
    process.wait_for("Restart 1 of 1")
    (trial.folder / "go").touch()
    assert re.search(rf"Resumed from \S+, at iteration {at - 1}\.", trial.end(process, 0))
    trial.check()


@fault()
def lost_host(trial):
    """The last rank is on a second host, whose daemon is killed.

    Open MPI's mpiexec then exits with status 0, and MPICH's hangs.
    """
    ssh = trial.folder / "ssh"
    ssh.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nshift\n'
        'exec unshare --uts sh -c "hostname far; $*"\n'
    )
    ssh.chmod(0o755)
    hosts = f"localhost:{trial.ranks - 1},10.9.9.2:1"
    flags = ["-launcher", "ssh", "-launcher-exec", ssh, "-hosts", hosts, "-localhost", "127.0.0.1"]
    if harness.is_open_mpi():
        flags = ["--prtemca", "plm_ssh_agent", ssh, "--host", hosts, "--mca", "pml", "ob1"]
    network = (
        "ip link set lo up && ip link add near type veth peer name far && ip link set far up && "
        'ip address add 10.9.9.1/24 dev near && ip link set near up && exec "$@"'
    )
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    prefix = [*need_namespaces("--net"), "sh", "-c", network, "-"]
    mpiexec, *rest = trial.command(events=[[trial.moment(), 0, "wait"]])
    limits = ["--restarts", "1", "--hang-timeout", "8"]
    words = [*prefix, *CHAINER_EXT, "run", *limits, "--", mpiexec, *flags, *rest]
    process = harness.Process(words, trial.folder, environment(trial.folder))
    process.wait_for("^waiting")
    psutil.Process(process.pid(trial.ranks - 1)).parent().kill()
    process.wait_for("Restart 1 of 1")
    assert ("did not end" if harness.is_open_mpi() else "no progress") in process.output
    (trial.folder / "go").touch()
    assert "Resumed from" in trial.end(process, 0)
    # The order in which MPI sums depends on which ranks share a host.
    trial.check(lambda command: [*prefix, command[0], *flags, *command[1:]])


_BAD_DISKS = {
    "full": ("unmount", "No space left on device"),
    "read_only": ("unmount", "Read-only file system"),
    "failing_fsync": ("repair_fsync", "Input/output error"),
    "unplug": ("plug_in", r"result(/\S+)?'"),
}


def _own_mounts(how):
    return need_namespaces("--mount") if _BAD_DISKS[how][0] == "unmount" else []


@fault(*_BAD_DISKS)
def periodic_save_fails(trial, how):
    repair, message = _BAD_DISKS[how]
    at = trial.moment() // PERIOD * PERIOD
    sabotage = [[at, 0, how], [at + 1, 0, repair], [at + PERIOD + 1, 0, "stall"]]
    process = trial.start(prefix=_own_mounts(how), sabotage=sabotage)
    process.wait_for("^waiting")
    assert sorted(whole_iterations(trial.out)) == [at - PERIOD, at + PERIOD]
    (trial.folder / "go").touch()
    output = trial.end(process, 0)
    assert len(re.findall(rf"could not be saved \(.*{message}.*Training goes on", output)) == 1
    trial.check()


@fault(*_BAD_DISKS)
def final_save_fails(trial, how):
    at = trial.random.choice([trial.moment(), 20])
    events = [[at, trial.rank(), trial.signal_name()]] * (at < 20)
    process = trial.start([], _own_mounts(how), sabotage=[[at, 0, how]], events=events)
    output = trial.end(process)
    assert len(re.findall(rf"\[Errno \d+\] .*?{_BAD_DISKS[how][1]}", output)) >= (
        trial.ranks or 1
    ), output
    if how == "unplug":
        trial.out.unlink()
        (trial.folder / "unplugged").rename(trial.out)
    trial.resume((at - 1) // PERIOD * PERIOD)


@fault()
def folder_is_removed(trial):
    at = trial.moment()
    trial.interrupt(at, sabotage=[[trial.random.randint(1, at), 0, "remove_folder"]])
    trial.resume(at)


@fault(damage.cut_short, damage.empty, damage.flip_weight, damage.huge_header)
def newest_is_damaged(trial, how):
    trial.start_from_interrupted()
    how(trial.out / NEWEST, trial.random)
    output = trial.resume(9)
    assert re.search(rf"{NEWEST} is (damaged|empty|cut short)", output), output


@fault()
def bit_flips_anywhere(trial):
    trial.start_from_interrupted()
    damage.flip_bit(trial.out / NEWEST, trial.random)
    # Some bits of a zip file, such as a date's, mean nothing.
    output = trial.resume(9, 11)
    assert "at iteration 11" in output or "Using the newest whole snapshot" in output


def _refused_until_restored(trial, spoil, message):
    trial.start_from_interrupted()
    backup = shutil.copy(trial.out / NEWEST, trial.folder / "backup")
    spoil()
    trial.refuse(message)
    shutil.copy(backup, trial.out / NEWEST)
    trial.resume(11)


@fault()
def all_are_damaged(trial):
    def spoil():
        for name in (NEWEST, PREVIOUS):
            how = trial.random.choice([damage.cut_short, damage.empty, damage.flip_weight])
            how(trial.out / name, trial.random)

    _refused_until_restored(trial, spoil, "No whole snapshot is left")


@fault(damage.newer_format, damage.model_file)
def newest_is_foreign(trial, how):
    message = "Upgrade chainer_ext" if how is damage.newer_format else "not a snapshot of a trainer"
    _refused_until_restored(trial, lambda: how(trial.out / NEWEST, trial.random), message)


@fault()
def other_dataset_size(trial):
    trial.start_from_interrupted()
    size = trial.random.choice([72, 81, 160])
    trial.refuse(f"dataset size .* is 80 in the file and {size} here", examples=size)
    trial.resume(11)


@fault()
def other_world_size(trial):
    trial.start_from_interrupted()
    other = trial.random.choice([n for n in (1, 2, 3) if n != trial.ranks])
    trial.refuse(
        f"world size of {trial.ranks}, and this run has {other}.*reshard=True", ranks=other
    )
    trial.resume(11)


@fault("raise", "exit")
def one_rank_ends(trial, how):
    at = trial.moment()
    output = trial.end(trial.start(events=[[at, trial.rank(), how]]))
    assert how == "exit" or "the job's own bug" in output, output
    trial.resume_after_crash(at)


@fault()
def signal_in_set_up(trial):
    process = trial.start(wrap=[], sabotage=[[0, 0, "stall"], [1, 0, "await_signal"]])
    process.wait_for("^waiting")
    process.signal(getattr(signal, trial.signal_name()))
    process.wait_for("as soon as it is ready")
    (trial.folder / "go").touch()
    trial.end(process, 75)
    trial.resume(0, 1)


@fault()
def signal_in_resume(trial):
    trial.start_from_interrupted()
    sabotage = [[0, trial.rank(), "signal_in_resume", trial.signal_name()]]
    trial.end(trial.start(sabotage=sabotage), 75)
    trial.resume(11)


@fault()
def signal_in_evaluation(trial):
    sabotage = [[0, trial.rank(), "signal_in_evaluation", trial.signal_name()]]
    trial.end(trial.start(sabotage=sabotage), 75)
    trial.resume(10)


@fault("SIGKILL", "SIGTERM")
def long_evaluation_is_cut_off(trial, how):
    manager = {"exit_code": 75, "trigger": [4, "iteration"]}
    sabotage = [[0, None, "stall_in_evaluation"]]
    process = trial.start(wrap=["--grace", "0.2"], sabotage=sabotage, manager=manager)
    process.wait_for("^waiting")
    harness.wait_until(lambda: 9 in whole_iterations(trial.out), "the snapshot")
    process.signal(getattr(signal, how), trial.rank() if how == "SIGKILL" else None)
    trial.end(process)
    trial.resume(9)


@fault()
def disk_is_lost(trial):
    manager = {"exit_code": 75, "trigger": [PERIOD, "iteration"], "mirror": "mirror"}
    at = trial.moment()
    trial.interrupt(at, manager=manager)
    shutil.rmtree(trial.out)
    trial.resume(at, manager=manager)


@fault("periodic", "final")
def signal_in_save(trial, how):
    at = trial.moment() // PERIOD * PERIOD
    sabotage = [[at, 0, "signal_in_save", "SIGTERM"], [at + 1, 0, "stall"]]
    (trial.folder / "go").touch()  # So the stall is only for the save in flight.
    events = [[at, trial.rank(), trial.signal_name()]] * (how == "final")
    trial.end(trial.start(sabotage=sabotage, events=events), 75)
    trial.resume(at + (how == "periodic"))


def _signal_while_waiting(trial, send, wrap):
    at = trial.moment()
    process = trial.start(wrap=wrap, sabotage=[[at, 0, "slow_disk"], [at, 0, "await_signal"]])
    process.wait_for("^waiting")
    send(process)
    assert "Traceback" not in trial.end(process, 75)
    trial.resume(at)


@fault()
def sigterm_to_wrapper(trial):
    _signal_while_waiting(trial, lambda process: process.signal(signal.SIGTERM), [])


@fault()
def sigterm_with_256_mib(trial):
    trial.options.update(ballast=256, manager={"exit_code": 75, "trigger": None})
    at = trial.moment()
    process = trial.start(wrap=[], sabotage=[[at, 0, "await_signal"]])
    process.wait_for("^waiting")
    process.signal(signal.SIGTERM)
    trial.end(process, 75)
    assert (trial.out / NEWEST).stat().st_size > 256 << 20
    trial.resume(at)
    shutil.rmtree(trial.out)


@fault()
def two_signals_at_once(trial):
    def send(process):
        for rank in (trial.rank(), None):
            process.signal(getattr(signal, trial.signal_name()), rank)

    _signal_while_waiting(trial, send, [])


@fault()
def ctrl_c_with_workers(trial):
    trial.options["iterator"] = "process"
    wrap = [] if trial.ranks and harness.is_open_mpi() else None
    _signal_while_waiting(trial, lambda process: os.killpg(process.popen.pid, signal.SIGINT), wrap)


@fault()
def sigterm_to_every_process(trial):
    def send(process):
        assert len(processes(trial.folder)) >= 2 + 3 * (trial.ranks or 1)
        signal_all(trial.folder, signal.SIGTERM)

    trial.options["iterator"] = "process"
    _signal_while_waiting(trial, send, [])


@fault()
def manager_in_a_thread(trial):
    at = trial.moment()
    source = (
        "import threading, job\n"
        f"sys.argv[1:] = [{trial.command(events=[[at, trial.rank(), 'SIGTERM']])[-1]!r}]\n"
        "if 'chainermn' in sys.argv[1]: import mpi4py.MPI\n"
        "thread = threading.Thread(target=job.main); thread.start(); thread.join()"
    )
    process = harness.start_script(trial.folder, source, trial.ranks, environment(trial.folder))
    assert "signals to the main thread only" in trial.end(process)
    trial.resume_after_crash(at)


@fault()
def second_job(trial):
    first = trial.start(sabotage=[[trial.moment(), None, "stall"]])
    first.wait_for("^waiting")
    second = trial.start()
    assert second.wait() not in (0, 75)
    assert f"is in use by process {first.pid(0)} on {os.uname().nodename}" in second.output
    (trial.folder / "go").touch()
    trial.end(first, 0)
    trial.check()


@fault()
def no_locks(trial):
    trial.start_from_interrupted()
    assert trial.resume(11, sabotage=[[0, 0, "no_locks"]]).count("cannot be locked") == 1


@fault()
def lock_of_one_machine(trial):
    trial.end(trial.start(sabotage=[[0, 0, "other_machine"]], events=[[7, 0, "SIGKILL"]]))
    assert trial.resume(3, 6).count("on elsewhere") == 1


@fault()
def no_truncate(trial):
    trial.start_from_interrupted()
    with (trial.out / "commands.journal").open("a") as file:
        file.write('{"event": "cut sh')
    trial.resume(11, sabotage=[[0, 0, "no_truncate"]])
    assert "cut sh" not in (trial.out / "commands.journal").read_text()


@fault()
def no_shared_folder(trial):
    at, trial.out = trial.moment(), trial.folder / "result0"
    trial.interrupt(at, out="result{rank}")
    assert trial.resume(at, out="result{rank}").count("pass comm=False") == 1
    assert not list(trial.folder.glob("result[1-9]/*.npz"))


@fault()
def unequal_shards(trial):
    # Without a Manager, ranks whose last epochs end at different iterations would hang.
    trial.options.update(uneven=trial.random.choice([1, 5]), sabotage=[[0, None, "stop_at", 20]])
    at = trial.moment()
    trial.interrupt(at)
    trial.resume(at)


@fault("frozen", "unfrozen")
def layer_between_runs(trial, how):
    at, frozen = trial.moment(), how == "frozen"
    trial.interrupt(at, frozen=not frozen)
    trial.options.update(frozen=not frozen, sabotage=[[at, None, "freeze", frozen]])
    trial.resume(at, frozen=frozen, sabotage=[])
