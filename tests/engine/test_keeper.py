"""Under the trigger "auto", the state in memory reaches the folder when the training dies.

Each training here refreshes at every safe point, and is too short for a periodic save. The fault
harness has the cases with several ranks.
"""

import contextlib
import errno
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import venv
from pathlib import Path

import numpy
import psutil
import pytest
from cluster import saboteur

import chainer_ext
import harness
import rig
from chainer_ext._chainer import slow_extensions
from chainer_ext._engine import clocks
from chainer_ext._engine.rewinder import Rewinder
from chainer_ext._fs import inodes, lease, lock
from chainer_ext._npz import background
from chainer_ext._store import catalog, memory

ROOT = Path(chainer_ext.__file__).parents[1]


@pytest.fixture(autouse=True)
def refresh_always(monkeypatch):
    monkeypatch.setattr(clocks, "SHORTEST_SECONDS", 600)
    monkeypatch.setattr(clocks.RefreshTimer, "is_due", lambda timer: background.wait() is None)


def keepers(out, or_unknown=False):
    found = []
    for process in psutil.process_iter(["cmdline", "cwd"]):
        words = set(process.info["cmdline"] or ())
        # A process shows no words in the middle of an exec.
        is_unknown = or_unknown and not words and process.info["cwd"] == "/"
        with contextlib.suppress(psutil.NoSuchProcess):
            if {lock.KEEPER_MODULE, os.path.realpath(out)} <= words or (
                is_unknown and process.name().startswith(("sh", "python"))
            ):
                found.append(process)
    return found


def memory_files(pid="self"):
    """Return a process's paths to the shared memory, by the name "state" or "index"."""
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if (target := os.readlink(path)).startswith("/memfd:chainer_ext"):
                found[target.split()[1]] = path
    return found


def saved(out):
    """Wait for the keeper. Returns the iteration and the reason of each snapshot, newest first."""
    harness.wait_until(lambda: not keepers(out, or_unknown=True), "the keeper to end")
    return [(file.record.iteration, file.record.reason) for file in catalog.scan(str(out))]


def kill():
    signal.raise_signal(signal.SIGKILL)


def build(out):
    return rig.trainer(out, width=12_000)  # Wide enough to have arrays in the buffer.


def at(trainer, iteration, *actions):
    """Act after this iteration's update, when the state before it is whole in memory."""
    return rig.at(trainer, iteration, lambda: [action() for action in (background.wait, *actions)])


def killed(trainer, iteration, *first, **options):
    at(trainer, iteration, *first, kill)
    rig.dies_of(signal.SIGKILL, lambda: rig.managed(trainer, **options))


def with_manager(out, iteration, end):
    return rig.weights(rig.launch(at(build(out), iteration, end)))


def with_run(out, iteration, end):
    weights = numpy.zeros(20_000)
    numpy.random.seed(0)
    with chainer_ext.Run(out) as run:
        run.track(weights=weights)
        run.resume()
        while run.iteration < 16:
            weights += numpy.random.rand(weights.size)
            if run.iteration + 1 == iteration:
                background.wait()
                end()
            run.step()
    return weights.tobytes()


def with_hook(out, iteration, end):
    weights = numpy.zeros(20_000)
    numpy.random.seed(0)

    class Loop(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return {"loss": self.step}

        def step(self, model, x):
            model += x * numpy.random.rand(model.size)
            if x == iteration:
                background.wait()
                end()

    batches = {"train": [{"x": n + 1} for n in range(16)], "validation": []}
    loop = Loop({}, str(out), weights, batches, hook_freq=1, num_epochs=1)
    hook = chainer_ext.SnapshotHook(loop, out, {"weights": weights}, "auto", keep=2)
    loop.hooks += [chainer_ext.ExpandHook(["train/loss"], 1), hook]
    hook.resume()
    loop.iterate({"train": batches["train"]})
    return weights.tobytes()


each_loop = pytest.mark.parametrize("train", [with_manager, with_run, with_hook])


@each_loop
def test_a_relaunch_right_after_a_kill_waits_for_the_last_step(tmp_path, caplog, train):
    out = tmp_path / "out"
    rig.dies_of(signal.SIGKILL, lambda: train(out, 7, kill))
    with caplog.at_level("INFO", "chainer_ext"):
        assert train(out, None, None) == train(tmp_path / "unbroken", None, None)
    assert [line[-3:] for line in caplog.messages if line.startswith("Resumed")] == [" 6."]
    assert not (out / "earlier_runs").exists()


@each_loop
def test_an_exception_loses_only_the_step_that_it_cuts_short(tmp_path, train):
    out = tmp_path / "out"
    with pytest.raises(ZeroDivisionError):
        train(out, 7, rig.crash)
    assert not keepers(out) and not memory_files()
    assert saved(out) == [(6, "crash")]
    assert train(out, None, None) == train(tmp_path / "unbroken", None, None)


def test_a_run_that_ends_leaves_no_process_no_memory_and_no_further_file(tmp_path):
    seen = rig.Seen()
    rig.managed(at(build(tmp_path), 7, lambda: seen.extend([*keepers(tmp_path), *memory_files()])))
    assert len(seen) == 3
    assert not keepers(tmp_path) and not memory_files()
    assert saved(tmp_path) == [(16, "finished")]


def test_an_explicit_trigger_saves_only_when_it_says(tmp_path):
    def check():
        assert not keepers(tmp_path) and not memory_files()

    killed(build(tmp_path), 7, check, trigger=(5, "iteration"))
    assert saved(tmp_path) == [(5, "periodic")]


@pytest.mark.parametrize("how", ["copy", "checksum"])
def test_a_kill_inside_a_refresh_leaves_the_last_snapshot(tmp_path, how):
    rig.launch(build(tmp_path), until=3)
    trainer = at(build(tmp_path), 7, lambda: saboteur.die(None, how))
    rig.dies_of(signal.SIGKILL, lambda: rig.managed(trainer))
    assert saved(tmp_path) == [(3, "SIGTERM")]


@pytest.mark.parametrize(("name", "offset"), [("state", 999), ("index", 999), ("index", 14)])
def test_a_damaged_state_is_not_written(tmp_path, name, offset):
    def flip_a_bit():
        with open(memory_files()[name], "r+b") as file:
            (byte,) = os.pread(file.fileno(), 1, offset)
            os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)

    with pytest.raises(ZeroDivisionError):
        rig.managed(at(build(tmp_path), 7, flip_a_bit, rig.crash))
    assert saved(tmp_path) == []


def test_a_state_that_the_folder_has_is_not_written_again(tmp_path):
    trainer = build(tmp_path)
    trainer.extend(chainer_ext.CommandsExtension())
    trainer.extend(
        lambda _: trainer.updater.iteration == 6 and rig.send(tmp_path, "snapshot"),
        name="send",
        priority=999,
    )
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        updater = trainer.updater
        patch.setattr(clocks.RefreshTimer, "is_due", lambda timer: updater.iteration == 3)
        rig.managed(at(trainer, 7, rig.crash))
    assert {iteration for iteration, _ in saved(tmp_path)} == {6}


def test_another_background_save_is_followed_by_a_refresh(tmp_path, monkeypatch):
    trainer = build(tmp_path / "out")
    updater = trainer.updater
    monkeypatch.setattr(clocks.RefreshTimer, "is_due", lambda timer: updater.iteration == 1)

    def save(trainer):
        if updater.iteration == 4:
            background.submit({"other": numpy.ones(20_000)}, len)
        background.wait()

    trainer.extend(save)
    with pytest.raises(ZeroDivisionError):
        rig.managed(at(trainer, 7, rig.crash))
    assert saved(tmp_path / "out") == [(4, "crash")]


@pytest.mark.parametrize("moment", ["restore", "next step"])
def test_the_state_that_a_rollback_abandons_never_comes_back(tmp_path, monkeypatch, moment):
    rig.launch(build(tmp_path), until=3)
    trainer, sent = build(tmp_path), rig.Seen()
    updater = trainer.updater
    trainer.extend(chainer_ext.CommandsExtension())

    def step(trainer):
        if sent:
            background.wait()
            kill()
        if updater.iteration == 9:
            sent.append(rig.send(tmp_path, "rollback"))
            if moment == "restore":
                # The snapshot that it sets aside would outrank the state in memory.
                monkeypatch.setattr(Rewinder, "set_aside", lambda *_: None)
                monkeypatch.setattr(Rewinder, "settle", lambda *_: kill())

    trainer.extend(step, priority=1000)
    rig.dies_of(signal.SIGKILL, lambda: rig.managed(trainer))
    assert (8, "crash") not in saved(tmp_path)
    again = build(tmp_path)
    again.extend(chainer_ext.CommandsExtension())
    first = rig.Seen()
    again.extend(lambda _: first.append(again.updater.iteration), name="note")
    assert rig.weights(rig.launch(again)) == rig.weights(rig.launch(build(tmp_path / "unbroken")))
    assert first[0] == 4


def test_a_kill_early_in_the_first_evaluation_loses_only_that_iteration(tmp_path, monkeypatch):
    monkeypatch.setattr(slow_extensions, "_SLOW_SECONDS", 600)
    monkeypatch.setattr(clocks.RefreshTimer, "is_due", lambda timer: False)

    def evaluate(trainer):
        descriptors = [os.open(memory_files()[name], os.O_RDONLY) for name in ("state", "index")]
        harness.wait_until(lambda: memory.read(*descriptors), seconds=20)
        kill()

    trainer = build(tmp_path)
    trainer.extend(evaluate, trigger=(7, "iteration"))
    rig.dies_of(signal.SIGKILL, lambda: rig.managed(trainer))
    assert saved(tmp_path) == [(6, "crash")]


def take_over(out):
    note = json.loads((out / lease.FILE_NAME).read_text())
    (out / lease.FILE_NAME).write_text(json.dumps({**note, "token": "another job's"}))


@pytest.mark.parametrize("loss", [take_over, shutil.rmtree])
@pytest.mark.parametrize("end", [kill, rig.crash])
def test_nothing_is_written_to_a_folder_that_is_lost(tmp_path, loss, end):
    out = tmp_path / "out"
    trainer = at(build(out), 7, lambda: loss(out), end)
    if end is kill:
        rig.dies_of(signal.SIGKILL, lambda: rig.managed(trainer))
    else:
        with pytest.raises(ZeroDivisionError):
            rig.managed(trainer)
    assert saved(out) == []
    assert out.exists() == (loss is take_over)


def test_refreshes_are_silent_while_the_folder_is_gone(tmp_path, caplog):
    out = tmp_path / "out"
    rig.managed(at(build(out), 7, lambda: shutil.rmtree(out)))
    assert not rig.warnings(caplog) and saved(out) == [(16, "finished")]


def test_the_keeper_leaves_the_lease_unchanged_for_another_machine_to_watch(tmp_path, monkeypatch):
    note = {"token": "the dead job's"}
    lease.create(str(tmp_path / lease.FILE_NAME), note)
    before = threading.enumerate()
    with lock.inherit(str(tmp_path), note["token"]):
        assert set(threading.enumerate()) <= set(before)
    assert not (tmp_path / lease.FILE_NAME).exists()


def test_a_forked_worker_neither_hides_the_death_nor_keeps_the_memory(tmp_path):
    (to_worker, from_test), (to_test, from_worker) = os.pipe(), os.pipe()

    def fork():
        if pid := os.fork():
            os.write(from_worker, str(pid).encode())
        else:
            os.close(from_test)
            os.read(to_worker, 1)
            os._exit(0)

    try:
        killed(build(tmp_path), 7, fork)
        assert saved(tmp_path) == [(6, "crash")]
        files = memory_files(int(os.read(to_test, 20)))
        assert [path.stat().st_blocks for path in files.values()] == [0, 0]
    finally:
        for descriptor in (to_worker, from_test, to_test, from_worker):
            os.close(descriptor)


def test_a_loaders_workers_do_not_keep_the_state_from_being_written(tmp_path):
    def build_with_workers(out):
        trainer = build(out)
        loader = chainer_ext.SeededIterator(rig.examples(), 4, n_processes=1)
        trainer.updater.get_iterator("main").finalize()
        trainer.updater._iterators["main"] = loader
        return trainer

    out = tmp_path / "out"
    rig.dies_of(signal.SIGKILL, lambda: rig.managed(at(build_with_workers(out), 7, kill)))
    assert saved(out) == [(6, "crash")]
    resumed, unbroken = (rig.launch(build_with_workers(f)) for f in (out, tmp_path / "unbroken"))
    assert rig.weights(resumed) == rig.weights(unbroken)


def refuse(*args, **kwargs):
    raise OSError(errno.EPERM, "not here")


@pytest.mark.parametrize(
    "take_away",
    [
        lambda patch: patch.setattr(inodes, "_libc", None),
        lambda patch: patch.setattr("mmap.mmap", refuse),
        lambda patch: patch.setattr(subprocess, "Popen", refuse),
    ],
    ids=["no memfd", "no mapping", "no process"],
)
def test_without_shared_memory_the_run_goes_on_with_its_saves(
    tmp_path, monkeypatch, caplog, take_away
):
    gc.collect()  # An earlier test's error may still hold its run's buffer.
    trainer = build(tmp_path)
    updater = trainer.updater
    monkeypatch.setattr(clocks.AutoTimer, "is_due", lambda timer: updater.iteration == 4)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        take_away(patch)
        rig.managed(at(trainer, 7, rig.crash))
    assert saved(tmp_path) == [(4, "periodic")]
    assert not rig.warnings(caplog) and not memory_files()


def test_persists_results_go_back_to_the_state_in_memory(tmp_path):
    def start(name):
        trainer = build(tmp_path / name)
        persist = chainer_ext.Persist(tmp_path / name / "model")
        persist.track_best("main/loss", "min", keep=2)
        trainer.extend(persist, trigger=(1, "iteration"))
        return trainer

    def results(name):
        paths = sorted((tmp_path / name / "model/checkpoints").glob("*.npz"))
        return {path.name: harness.read_npz(path)["predictor/0/W"].tobytes() for path in paths}

    trainer = start("out")
    # It dies when Persist has seen one iteration more than the state in memory has.
    trainer.extend(
        lambda _: [background.wait(), kill()],
        trigger=lambda trainer: trainer.updater.iteration == 4,
        priority=-999,
    )
    rig.dies_of(signal.SIGKILL, lambda: rig.managed(trainer))
    assert saved(tmp_path / "out") == [(3, "crash")]
    assert catalog.scan(str(tmp_path / "out"))[0].record.notes["results"]
    rig.launch(start("out"))
    rig.launch(start("unbroken"))
    assert results("out") == results("unbroken") != {}


def test_the_keeper_imports_neither_itself_nor_chainer(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", lock.KEEPER_MODULE, tmp_path, "token"]
    process = harness.Process(command, tmp_path)
    process.wait(1)
    imported = {line.split("|")[-1].strip() for line in process.output.splitlines()}
    assert "chainer_ext._store.memory" in imported
    assert not imported & {lock.KEEPER_MODULE, "chainer", "mpi4py"}


def test_the_keeper_finds_modules_that_only_the_scripts_own_path_has(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "lib").symlink_to(ROOT)
    source = f"""
import os, sys
sys.path += ["lib", *{[folder for folder in sys.path if "-packages" in folder]!r}]
from chainer_ext._engine.keeper import Keeper
from chainer_ext._store.record import Record
from chainer_ext._store.snapshot_store import SaveOptions, SnapshotStore, wait_for_writer
os.chdir("bare")
store = SnapshotStore("out")
with store.locked():
    keeper = Keeper.start("out")
    options = SaveOptions("trainer_snapshot.npz", True, memory=keeper.memory, on_held=int)
    store.save({{}}, Record("run", 5), options)
    wait_for_writer()
    os._exit(9)
"""
    harness.Process([tmp_path / "bare/bin/python", "-c", source], tmp_path).wait(9)
    assert saved(tmp_path / "bare/out") == [(5, "crash")]
