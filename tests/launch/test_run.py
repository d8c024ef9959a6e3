"""``chainer-ext run``. ``test_faults.py`` has it around whole trainings."""

import os
import re
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from cluster.stand_in import PRELUDE, python
from cluster.trial import CHAINER_EXT, environment, processes, signal_all

import harness

ESCAPER = "subprocess.Popen(['sh', '-c', 'sleep 600 &'], start_new_session=True).wait()\n"


@pytest.fixture
def run(tmp_path):
    def start(command, *options, prefix=()):
        if isinstance(command, str):
            command = python(command)
        words = [*prefix, *CHAINER_EXT, "run", *options, "--", *command]
        return harness.Process(words, tmp_path, {**environment(tmp_path), "TMPDIR": temporary})

    # Not below tmp_path: jobs make sockets here, and a socket's path may have only 107 bytes.
    with tempfile.TemporaryDirectory() as temporary:
        yield start
        left = processes(tmp_path)
        signal_all(tmp_path, signal.SIGKILL)
        assert left == []
        assert list(Path(temporary).glob("chainer-ext-*")) == []


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", 137)])
def test_the_commands_status_is_passed_on(run, script, status):
    process = run(["sh", "-c", script])
    process.wait(status)
    assert process.output == ""


def test_input_and_options_after_the_command_reach_it(run):
    script = ["sh", "-c", 'cat; echo "$@"', "-", "--grace", "--"]
    process = run(script, prefix=["sh", "-c", 'echo typed | "$@"', "-"])
    process.wait(0)
    assert process.output == "typed\n--grace --\n"


@pytest.mark.parametrize(
    ("command", "options", "status", "message"),
    [
        (["no-such-program"], [], 127, "cannot start no-such-program: No such file"),
        (["./"], [], 126, "cannot start ./: Permission denied"),
        (["A=1", "true"], [], 127, "put `env` before it"),
        (["python train.py"], [], 127, "Leave out the quotes"),
        (["train.py"], [], 127, "Put `python` before it"),
        (["true"], ["--graze", "3"], 2, "usage: chainer-ext run"),
        ([], [], 2, "give a command"),
        (["true"], ["--grace", "nan"], 2, "'nan' is not a number of seconds"),
        (["true"], ["--hang-timeout", "0"], 2, "'0' is too short"),
        (["true"], ["--restarts", "1.5"], 2, "'1.5' is not a whole number"),
    ],
)
def test_a_bad_command_line_is_explained(run, command, options, status, message):
    process = run(command, *options)
    process.wait(status)
    assert message in process.output


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"])
def test_each_signal_becomes_one_save_and_no_restart(run, name):
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be under nohup.
    process = run("train(); sys.exit(1)", "--restarts", "3")
    signal.signal(signal.SIGHUP, earlier)
    process.wait_for("^training")
    os.killpg(process.popen.pid, getattr(signal, name))
    process.wait(75)
    assert re.findall("^got .*", process.output, re.MULTILINE) == ["got SIGUSR1"]


def test_under_nohup_a_hangup_is_ignored(run):
    process = run("train()", prefix=["nohup"])
    process.wait_for("^training")
    process.signal(signal.SIGHUP)
    process.signal(signal.SIGTERM)
    process.wait(75)
    assert "SIGTERM: the training is asked" in process.output


def test_a_signal_before_the_training_is_ready_is_kept_for_it(run, tmp_path):
    process = run("pause(); train()")
    process.wait_for("^waiting")
    process.signal(signal.SIGTERM)
    process.wait_for("as soon as it is ready")
    (tmp_path / "go").touch()
    process.wait(75)


def test_the_request_passes_a_shell_and_is_a_signal_that_the_training_handles(run):
    inner = shlex.join(python("train(numbers=[signal.SIGUSR2])"))
    process = run(["sh", "-c", f"{inner}; echo after"])
    process.wait_for("^training")
    process.signal(signal.SIGTERM)
    process.wait(75)
    assert process.output.endswith("got SIGUSR2\nafter\n")


def test_a_script_that_goes_on_to_its_next_training_is_asked_again(run):
    process = run("train(); train()")
    process.wait_for("^training")
    process.signal(signal.SIGTERM)
    process.wait(75)
    assert process.output.count("got SIGUSR1") == 2


def test_a_failed_save_is_not_reported_as_saved(run):
    process = run("train(save=lambda: sys.exit(4))", "--restarts", "1")
    process.wait_for("^training")
    process.signal(signal.SIGTERM)
    process.wait(4)


@pytest.mark.slow
@pytest.mark.parametrize(("is_snapshot", "status"), [(True, 75), (False, 1)])
def test_a_time_limit_gives_75_only_if_the_run_was_saved(run, is_snapshot, status):
    manager = {"time_limit": 0.001, "is_snapshot": is_snapshot}
    process = run(harness.job_command(manager=manager))
    process.wait(status)
    assert "interrupted by the time limit" in process.output


def test_a_save_that_outlasts_the_grace_is_killed(run):
    process = run("train(save=pause)", "--grace", "0.2")
    process.wait_for("^training")
    process.signal(signal.SIGTERM)
    process.wait(137)
    assert "the grace of 0.2 s has run out" in process.output


def test_only_a_later_ctrl_c_kills(run):
    process = run("train(save=pause)")
    process.wait_for("^training")
    first = time.monotonic()
    process.signal(signal.SIGINT)
    process.wait_for("^waiting")
    harness.wait_until(lambda: process.signal(signal.SIGINT) or process.popen.poll())
    process.wait(137)
    assert time.monotonic() - first >= 1
    assert "Ctrl-C was pressed again" in process.output


def impatient(seconds):
    """Return a prefix under which the wrapper waits only this long for a training."""
    source = (
        "import sys; from chainer_ext import cli; from chainer_ext._launch import supervisor\n"
        f"supervisor._READY_TIMEOUT_SECONDS = {seconds}; sys.exit(cli.main(sys.argv[4:]))"
    )
    return [sys.executable, "-c", source]


def test_a_command_without_a_live_training_gets_the_signal_itself(run):
    crashed = shlex.join(python("launcher_events.emit('ready 10')"))
    process = run(["sh", "-c", f"{crashed}; echo waiting; sleep 600"], prefix=impatient(0.1))
    process.wait_for("^waiting")
    process.signal(signal.SIGTERM)
    process.wait(143)
    assert "no training is ready after 0.1 s, so the command is sent SIGTERM" in process.output


@pytest.mark.mpi
def test_ranks_without_a_training_get_the_signal_itself(run):
    ranks = python("from mpi4py import MPI; pause()")
    process = run([*harness.mpiexec(2), *ranks], prefix=impatient(0.1))
    process.wait_for("^waiting\nwaiting")
    process.signal(signal.SIGTERM)
    assert process.wait() not in (0, 75)
    assert "so the command is sent SIGTERM" in process.output


@pytest.mark.parametrize("shared", [False, True])
def test_rank_0_on_another_machine_is_asked_through_the_launcher(run, tmp_path, shared):
    source = (
        "launcher_events._machine = lambda: 'far'"
        if shared
        else "del os.environ[launcher_events.VARIABLE]"
    )
    launcher = tmp_path / "srun"
    launcher.write_text(f"#!{sys.executable}{PRELUDE}{source}\ntrain()\nsys.exit(9)")
    launcher.chmod(0o755)
    process = run([launcher], prefix=() if shared else impatient(0.1))
    process.wait_for("^training")
    process.signal(signal.SIGTERM)
    process.wait(75 if shared else 9)
    assert "got SIGUSR1" in process.output


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_pool_workers_outlive_a_signal_and_can_still_be_terminated(run, method):
    source = f"""
import multiprocessing
with signals.SignalWatch(), multiprocessing.get_context({method!r}).Pool(1) as pool:
    worker = pool.apply(os.getpid)
    for number in signals.STOP_SIGNALS:
        pool.apply_async(os.kill, (worker, number)).get(100)
    assert pool.apply(os.getpid) == worker
    pool.apply_async(time.sleep, (600,))
"""
    run(source).wait(0)


@pytest.mark.parametrize("status", [0, 1])
def test_a_process_that_left_the_session_does_not_outlive_the_job(run, tmp_path, status):
    run(f"{ESCAPER}sys.exit({status})").wait(status)
    assert processes(tmp_path) == []


@pytest.mark.parametrize("victim", ["wrapper", "group", "supervisor"])
def test_nothing_outlives_a_killed_wrapper(run, tmp_path, victim):
    process = run(f"{ESCAPER}say(f'pid 0 {{os.getpid()}}'); train()", "--restarts", "5")
    process.wait_for("^training")
    assert len(processes(tmp_path)) == 4
    pid = process.popen.pid
    victims = {"wrapper": pid, "group": -pid, "supervisor": psutil.Process(process.pid()).ppid()}
    os.kill(victims[victim], signal.SIGKILL)
    assert process.wait() in (-9, 137)
    harness.wait_until(lambda: not processes(tmp_path), "every process to end")


def test_what_the_calling_script_started_before_exec_is_left_alone(run, tmp_path):
    script = '(while [ ! -e go ]; do sleep 0.01; done; touch done) & exec "$@"'
    run(["true"], prefix=["sh", "-c", script, "-"]).wait(0)
    assert processes(tmp_path)
    (tmp_path / "go").touch()
    harness.wait_until((tmp_path / "done").exists, "the script's own child to finish its work")
    harness.wait_until(lambda: not processes(tmp_path), "it to end")


@pytest.mark.parametrize(
    ("saves", "restarts", "launches", "status", "message"),
    [
        ("n", 9, 5, 0, "Restart 4 of 9"),
        ("n", 2, 3, 3, "no restart is left"),
        ("min(n, 2)", 9, 4, 3, "Giving up, as 2 restarts in a row saved nothing new"),
    ],
)
@pytest.mark.slow
def test_a_crashed_job_restarts_while_it_saves_something_new(
    run, tmp_path, saves, restarts, launches, status, message
):
    source = (
        f"n = launches(); launcher_events.emit(f'saved {{{saves}}} /a b/c')\nsys.exit(3 * (n < 5))"
    )
    process = run(source, "--restarts", str(restarts))
    process.wait(status)
    assert message in process.output
    assert (tmp_path / "launches").read_text() == "x" * launches


def test_saves_after_a_rollback_are_progress_at_any_iteration(run):
    source = """
n = launches()
if n == 2:
    launcher_events.emit("saved 85 /a/b")
    launcher_events.emit("went_back")
launcher_events.emit(f"saved {80 if n == 1 else n} /a/b")
sys.exit(3 * (n < 5))
"""
    process = run(source, "--restarts", "9")
    process.wait(0)
    assert "Restart 4 of 9" in process.output


@pytest.mark.parametrize(
    ("end", "status"), [("os._exit(0)", 1), ("1 / 0", 1), ("sys.exit()", 0), ("raise KeyError", 0)]
)
@pytest.mark.slow
def test_status_0_is_only_for_a_training_that_ended(run, end, status):
    source = f"""
import contextlib
with contextlib.suppress(KeyError), launcher_events.loop_running():
    {end}
"""
    process = run(["sh", "-c", shlex.join(python(source)) + "; true"], "--restarts", "1")
    process.wait(status)
    assert ("did not end" in process.output) == ("Restart 1" in process.output) == bool(status)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("time.sleep(600)", "not waiting for another rank"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "its process is stopped"),
        ("with progress.saving(): time.sleep(0.2); PyDLL(None).sleep(600)", "holds the GIL"),
    ],
)
@pytest.mark.slow
def test_a_hang_is_a_crash(run, how, reason):
    source = f"""
from ctypes import PyDLL
def stuck():
    time.sleep(0.3)
    {how}
with progress.reporting(Alone):
    stuck()
"""
    process = run(source, "--hang-timeout", "1")
    process.wait(137)
    assert re.search(rf"no progress for 1 s. Lagging: rank 0 \(.*{reason}", process.output)
    assert ("last seen at" if "STOP" in how else "in stuck") in process.output


@pytest.mark.long
def test_set_up_a_restore_a_save_and_a_suspension_are_no_hang(run, tmp_path):
    source = """
import numpy
from chainer_ext._npz.writer import write_npz
time.sleep(2.5)
with progress.reporting(Alone):
    with progress.excused():
        time.sleep(2.5)
    progress.steps += 1
    os.fsync = lambda descriptor: time.sleep(0.5)
    write_npz("model.npz", {"a": numpy.zeros(1)})
    say("waiting")
    until(lambda: setattr(progress, "steps", progress.steps + 1) or os.path.exists("go"))
time.sleep(2.5)
"""
    process = run(source, "--hang-timeout", "2")
    process.wait_for("^waiting")
    signal_all(tmp_path, signal.SIGSTOP)
    time.sleep(2.5)
    signal_all(tmp_path, signal.SIGCONT)
    (tmp_path / "go").touch()
    process.wait(0)


def test_a_job_that_exits_75_by_itself_is_not_restarted(run):
    process = run(["sh", "-c", "echo once; exit 75"], "--restarts", "3")
    process.wait(75)
    assert process.output == "once\n"


@pytest.mark.mpi
def test_open_mpi_without_the_wrapper_warns_once(run, tmp_path):
    source = (
        "from chainer_ext._mpi.ranks import find_ranks\n"
        "for _ in range(2):\n"
        "    with signals.SignalWatch() as watch:\n"
        "        watch.ready(find_ranks())"
    )
    command = [*harness.mpiexec(2), *python(source)]
    bare, wrapped = harness.Process(command, tmp_path), run(command)
    bare.wait(0)
    wrapped.wait(0)
    assert bare.output.count("Launch with `chainer-ext run") == harness.is_open_mpi()
    assert "Launch with" not in wrapped.output
