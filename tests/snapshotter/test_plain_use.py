"""garage's interface, from a loop of the user's own."""

import errno
import os
import pickle
import random
import signal
import threading
import time

import joblib
import numpy
import pytest

import harness
from chainer_ext import SnapshotConfig, SnapshotError, Snapshotter, save_npz
from chainer_ext._npz import background
from chainer_ext._store import snapshot_store


def saved(folder, mode="all", gap=1, itrs=range(5), **options):
    snapshotter = Snapshotter(folder, mode, gap, **options)
    for itr in itrs:
        snapshotter.save_itr_params(itr, {"itr": itr, "w": numpy.full(500, itr)})
    return snapshotter


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[2000] ^= 1
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, 100)


@pytest.mark.parametrize(
    ("mode", "gap", "files", "last"),
    [
        ("all", 1, ["itr_0", "itr_1", "itr_2", "itr_3", "itr_4"], 4),
        ("last", 1, ["params"], 4),
        ("gap", 3, ["itr_0", "itr_3"], 3),
        ("gap_and_last", 3, ["itr_0", "itr_3", "params"], 4),
        ("gap_and_last", 2, ["itr_0", "itr_2", "itr_4", "params"], 4),
        ("gap_overwrite", 3, ["params"], 3),
    ],
)
@pytest.mark.parametrize("in_background", [False, True])
def test_each_mode_writes_its_files(tmp_path, mode, gap, files, last, in_background):
    snapshotter = saved(tmp_path, mode, gap, background=in_background)
    assert snapshotter.load(tmp_path)["itr"] == last
    assert names(tmp_path) == [f"{name}.npz" for name in files]
    if "params" in files:
        assert numpy.load(tmp_path / "params.npz")["w"][0] == last


def test_mode_none_writes_nothing(tmp_path):
    saved(tmp_path, "none")
    assert names(tmp_path) == []


def test_an_invalid_mode_is_refused_on_saving(tmp_path):
    snapshotter = Snapshotter(tmp_path, "sometimes")
    with pytest.raises(ValueError, match=r"^Invalid snapshot mode sometimes\. Use .*gap_and_last"):
        snapshotter.save_itr_params(0, {})


def test_the_config_is_a_named_tuple_of_the_read_only_properties(tmp_path):
    config = SnapshotConfig(snapshot_dir=str(tmp_path / "a/b"), snapshot_mode="gap", snapshot_gap=4)
    snapshotter = Snapshotter(*config)
    assert (tmp_path / "a/b").is_dir()
    assert config._fields == ("snapshot_dir", "snapshot_mode", "snapshot_gap")
    for name, value in config._asdict().items():
        assert getattr(snapshotter, name) == value
        with pytest.raises(AttributeError):
            setattr(snapshotter, name, value)


def test_the_default_folder_follows_the_working_directory(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        snapshotter = Snapshotter()
        assert snapshotter.snapshot_dir == str(tmp_path / name / "data/local/experiment")
        assert (snapshotter.snapshot_mode, snapshotter.snapshot_gap) == ("last", 1)
        assert os.path.isdir(snapshotter.snapshot_dir)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (("gap_overwrite", 1), {}, "snapshot_gap must be an integer of at least 2"),
        (("gap", 0), {}, "snapshot_gap"),
        (("gap_and_last", 1.5), {}, "snapshot_gap"),
        (("all",), {"keep_last": 0}, "keep_last"),
        (("all",), {"keep_last": True}, "keep_last"),
        (("all",), {"keep_best": "main/loss"}, "keep_best must be like"),
        (("all",), {"keep_best": ("loss", "lowest", 1)}, "'min' or 'max'"),
        (("all",), {"keep_best": ("loss", "min", 0)}, "at least 1"),
        (("all",), {"keep_best": (None, "min", 1)}, "metric must be a name"),
        (("last",), {"keep_last": 2}, "Use the mode 'all'"),
        (("all",), {"unit": "epochs"}, "unit"),
    ],
)
def test_a_bad_argument_is_refused_before_the_folder_is_made(tmp_path, arguments, options, words):
    with pytest.raises(ValueError, match=words):
        Snapshotter(tmp_path / "new", *arguments, **options)
    assert names(tmp_path) == []


def test_swapped_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="It comes first"):
        Snapshotter(tmp_path).save_itr_params({"a": 1}, 3)


def test_last_and_first_go_by_number_and_not_by_text_or_time(tmp_path):
    itrs = list(range(2, 12))
    snapshotter = saved(tmp_path, itrs=itrs)
    for seconds, itr in enumerate(random.Random(0).sample(itrs, len(itrs))):
        os.utime(tmp_path / f"itr_{itr}.npz", (seconds, seconds))
    assert snapshotter.load(tmp_path, "last")["itr"] == 11
    assert snapshotter.load(tmp_path, "first")["itr"] == 2


def test_first_is_the_first_although_params_exists(tmp_path):
    assert saved(tmp_path, "gap_and_last", 3).load(tmp_path, "first")["itr"] == 0


def test_params_left_by_another_mode_is_not_last_for_being_there(tmp_path):
    saved(tmp_path, "last", itrs=[1])
    assert saved(tmp_path, "all", itrs=[2]).load(tmp_path)["itr"] == 2


@pytest.mark.parametrize("itr", [3, "3", "03", numpy.int64(3), numpy.uint8(3)])
def test_a_number_may_be_digits_or_numpys(tmp_path, itr):
    assert saved(tmp_path, itrs=numpy.arange(5)).load(str(tmp_path), itr)["itr"] == 3


def test_params_answers_to_its_own_number(tmp_path):
    assert saved(tmp_path, "last").load(tmp_path, 4)["itr"] == 4


@pytest.mark.parametrize("itr", ["latest", "", "-1", "1.0", 1.0, None, True, [1]])
def test_any_other_itr_is_a_value_error(tmp_path, itr):
    with pytest.raises(ValueError, match=r"^itr should be an integer or 'last' or 'first'$"):
        Snapshotter(tmp_path).load(tmp_path, itr)


def test_an_empty_folder_or_a_missing_iteration_is_not_found(tmp_path):
    for folder in tmp_path, tmp_path / "absent":
        for itr in "last", "first", 0:
            with pytest.raises(FileNotFoundError):
                Snapshotter(tmp_path).load(folder, itr)
    with pytest.raises(FileNotFoundError, match=r"iteration 7 \(the folder has itr_0.npz, itr_1"):
        saved(tmp_path).load(tmp_path, 7)


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short])
def test_a_damaged_file_is_passed_over_unless_asked_for_by_number(tmp_path, caplog, damage):
    snapshotter = saved(tmp_path, "gap_and_last", 1)
    for name in "params", "itr_4", "itr_0":
        damage(tmp_path / f"{name}.npz")
    assert snapshotter.load(tmp_path)["itr"] == 3
    assert "itr_4.npz is damaged" in caplog.text and "params.npz is damaged" in caplog.text
    assert snapshotter.load(tmp_path, "first")["itr"] == 1
    with pytest.raises(SnapshotError, match=r"itr_4\.npz is damaged"):
        snapshotter.load(tmp_path, 4)


def test_a_folder_of_only_damaged_files_is_an_error(tmp_path):
    snapshotter = saved(tmp_path, "last")
    flip_a_bit(tmp_path / "params.npz")
    with pytest.raises(SnapshotError, match="No whole snapshot is left"):
        snapshotter.load(tmp_path)


def test_a_foreign_file_under_our_name_is_passed_over_or_else_named(tmp_path):
    save_npz(tmp_path / "itr_9.npz", {"W": numpy.zeros(2)})
    for itr in "last", 9:
        with pytest.raises(SnapshotError, match=r"itr_9\.npz is not a snapshot"):
            Snapshotter(tmp_path).load(tmp_path, itr)
    assert saved(tmp_path).load(tmp_path)["itr"] == 4


def test_garages_own_files_load_only_with_allow_pickle(tmp_path):
    for itr in 9, 10:
        (tmp_path / f"itr_{itr}.pkl").write_bytes(pickle.dumps({"itr": itr}))
    joblib.dump({"itr": 2, "w": numpy.ones(3)}, tmp_path / "itr_2.pkl", compress=3)
    load = Snapshotter(tmp_path).load
    with pytest.raises(SnapshotError, match=r"itr_10\.pkl .*allow_pickle=True"):
        load(tmp_path)
    assert [load(tmp_path, i, allow_pickle=True)["itr"] for i in ("first", 9, "last")] == [2, 9, 10]
    (tmp_path / "params.pkl").write_bytes(pickle.dumps({"itr": 11}))
    assert load(tmp_path, allow_pickle=True)["itr"] == 11
    os.truncate(tmp_path / "params.pkl", 5)
    assert load(tmp_path, allow_pickle=True)["itr"] == 10
    assert saved(tmp_path, itrs=[12]).load(tmp_path)["itr"] == 12


def test_a_background_save_holds_the_values_of_its_moment(tmp_path, monkeypatch):
    go, write = threading.Event(), snapshot_store.write_npz
    monkeypatch.setattr(snapshot_store, "write_npz", lambda *a, **k: go.wait(60) and write(*a, **k))
    params = {"w": numpy.zeros(100_000), "log": [1]}
    snapshotter = Snapshotter(tmp_path, background=True)
    snapshotter.save_itr_params(0, params)
    assert names(tmp_path) == []
    params["w"] += 1
    params["log"].append(2)
    go.set()
    loaded = snapshotter.load(tmp_path)
    assert not loaded["w"].any() and loaded["log"] == [1]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_save_that_fails_prunes_nothing(tmp_path, monkeypatch, caplog, in_background):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    snapshotter = saved(tmp_path, keep_last=1, background=in_background)
    background.wait()
    monkeypatch.setattr(os, "fsync", full)
    if in_background:
        snapshotter.save_itr_params(5, {})
        background.wait()
        assert "itr_5.npz could not be saved" in caplog.text
    else:
        with pytest.raises(OSError, match=r"No space.*itr_5\.npz"):
            snapshotter.save_itr_params(5, {})
    assert names(tmp_path) == ["itr_4.npz"]


def test_a_reader_follows_a_run_that_prunes_under_it(tmp_path):
    writer = saved(tmp_path, keep_last=2)
    thread = threading.Thread(
        target=lambda: [writer.save_itr_params(itr, {"itr": itr}) for itr in range(5, 80)]
    )
    thread.start()
    seen = []
    while thread.is_alive():
        seen.append(writer.load(tmp_path, "first")["itr"])
    thread.join()
    assert seen == sorted(seen) and writer.load(tmp_path, "first")["itr"] == 78


def test_a_reader_looks_again_when_all_that_it_listed_has_been_pruned(tmp_path, monkeypatch):
    writer, listdir = saved(tmp_path, keep_last=1), os.listdir

    def outdated(folder):
        monkeypatch.undo()
        names = listdir(folder)
        writer.save_itr_params(9, {"itr": 9})
        return names

    monkeypatch.setattr(os, "listdir", outdated)
    assert writer.load(tmp_path)["itr"] == 9


def test_plain_use_needs_no_chainer(tmp_path):
    source = """
sys.modules["chainer"] = None
import numpy
from chainer_ext import Snapshotter
snapshotter = Snapshotter("out", "all", keep_best=("loss", "min", 1))
snapshotter.save_itr_params(1, {"w": numpy.ones(2), "loss": 0.5, "f": lambda: 7})
assert snapshotter.load("out", allow_pickle=True)["f"]() == 7
assert "mpi4py" not in sys.modules
"""
    harness.start_script(tmp_path, source).wait(0)


SAVING_FOR_GOOD = """
import itertools, os, numpy
from chainer_ext import Snapshotter
for line in open("modes"):
    if (pid := os.fork()) == 0:
        mode, start = line.split()
        keep = {} if mode == "last" else {"keep_last": 1}
        snapshotter = Snapshotter("out", mode, **keep)
        for itr in itertools.count(int(start)):
            snapshotter.save_itr_params(itr, {"itr": itr, "w": numpy.full(1 << 19, itr)})
            os.write(1, f"saved {start} {itr} {os.getpid()}\\n".encode())
    os.waitpid(pid, 0)
    os.write(1, f"gone {pid}\\n".encode())
    while not os.path.exists(f"checked {pid}"):
        os.sched_yield()
"""


@pytest.mark.slow
def test_load_returns_a_whole_snapshot_after_each_of_20_kills_in_mid_save(tmp_path):
    starts = [100_000 * run for run in range(20)]
    modes = ["last", "all", "gap_and_last"]
    (tmp_path / "modes").write_text("".join(f"{modes[s % 3]} {s}\n" for s in starts))
    process, out = harness.start_script(tmp_path, SAVING_FOR_GOOD), tmp_path / "out"
    generator = random.Random(0)

    def stopped_in_mid_save(pid):
        time.sleep(generator.random() * 0.004)
        os.kill(pid, signal.SIGSTOP)
        with open(f"/proc/{pid}/stat") as stat:
            harness.wait_until(lambda: os.pread(stat.fileno(), 99, 0).split(b") ")[1][:1] == b"T")
        return list(out.glob(f".chainer_ext-*-{pid}-*")) or os.kill(pid, signal.SIGCONT)

    for start in starts:
        pid = int(process.wait_for(rf"^saved {start} \d+ (\d+)\n")[1])
        harness.wait_until(lambda: stopped_in_mid_save(pid))  # noqa: B023
        os.kill(pid, signal.SIGKILL)
        process.wait_for(rf"^gone {pid}\n")
        params = Snapshotter(out).load(out)
        assert params["itr"] >= int(process.output.splitlines()[-2].split()[2])
        assert params["w"].shape == (1 << 19,) and (params["w"] == params["itr"]).all()
        assert len(list(out.glob(".*"))) == 1, "Each run sweeps up after the one before."
        (tmp_path / f"checked {pid}").touch()
    process.wait(0)


@pytest.mark.mpi
def test_under_mpiexec_rank_0_alone_saves_and_waits_for_nobody(tmp_path):
    source = """
from mpi4py import MPI
from chainer_ext import Snapshotter
rank = MPI.COMM_WORLD.rank
Snapshotter(f"world{rank}").save_itr_params(0, rank)
Snapshotter(f"self{rank}", comm=MPI.COMM_SELF).save_itr_params(0, rank)
if rank == 0:
    Snapshotter("guarded", comm=MPI.COMM_WORLD).save_itr_params(0, rank)
"""
    process = harness.start_script(tmp_path, source, ranks=2)
    process.wait(0)
    folders = [path for path in sorted(tmp_path.iterdir()) if path.is_dir()]
    found = {path.name: Snapshotter(path).load(path) for path in folders}
    assert found == {"guarded": 0, "self0": 0, "self1": 1, "world0": 0}
    assert process.output.count("pass comm=MPI.COMM_SELF") == 1
