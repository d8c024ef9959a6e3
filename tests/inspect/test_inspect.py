"""``chainer-ext ls``, ``verify`` and ``diff``, on the files of every front end and of Chainer."""

import json
import os
import random
import re
import shutil
import time
from pathlib import Path

import chainer
import numpy
import pytest
from cluster import damage
from cluster.trial import NEWEST, PREVIOUS
from commands.rig import Run

import chainer_ext
import harness
import job
import rig

SPOILERS = [damage.cut_short, damage.empty, damage.flip_weight, damage.huge_header]


@pytest.fixture
def ls(cli):
    def call(folder):
        status, output = cli("ls", folder, "--json")
        assert status == 0
        return {os.path.relpath(row["path"], folder): row for row in json.loads(output)}

    return call


def marked(rows):
    return [name for name, row in rows.items() if row["resume"]]


def train(out, interrupt_at=None):
    """Train with every extension attached, as far as the interruption if there is one."""
    trainer = job.build(out, epochs=2)
    trainer.extend(chainer_ext.CommandsExtension())
    trainer.extend(chainer_ext.Snapshotter(out / "history", "all"))
    trainer.extend(chainer_ext.Persist(out / f"model of {out.name}"))
    rig.launch(trainer, interrupt_at, tag="job", trigger=(6, "iteration"))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("inspect") / "a"
    out.mkdir()
    (out / "commands").write_text("snapshot at iteration 4\n")
    train(out, interrupt_at=13)
    return out


@pytest.fixture
def out(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a")


def test_ls_tells_when_and_why_each_snapshot_was_taken(ls, out):
    os.utime(out / NEWEST, (0, 0))
    rows = ls(out)
    (start,) = (f"older/{path.name}" for path in out.glob("older/*.start-*"))
    assert [(n, r["iteration"], r["epoch"], r["ranks"], r["reason"]) for n, r in rows.items()] == [
        (NEWEST, 13, 1, 1, "SIGTERM"),
        (PREVIOUS, 12, 1, 1, "periodic"),
        ("snapshot_iter_4", 4, 0, 1, "command"),
        ("older/snapshot_iter_6.npz", 6, 0, 1, "periodic"),
        (start, 0, 0, 1, "start"),
    ]
    assert marked(rows) == [NEWEST]
    assert rows[NEWEST]["size"] == (out / NEWEST).stat().st_size
    assert 0 < time.time() - rows[NEWEST]["time"] < 3600


def test_the_manual_shows_what_the_commands_print(cli, out, monkeypatch):
    page = (Path(harness.__file__).parents[1] / "docs/inspecting.rst").read_text(encoding="utf-8")
    examples = re.findall(r"^   \$ chainer-ext (.*)\n((?:   [^$].*\n)*)", page, re.MULTILINE)
    assert [words.split()[0] for words, _ in examples] == ["ls", "verify", "diff", "export"]
    monkeypatch.chdir(out.parent)
    out.rename("result")

    def shapes(text):
        return [re.sub(r"\d[\d.e+-]*", "0", line).split() for line in text.splitlines()]

    for words, shown in examples:
        printed = shapes(cli(*words.split())[1])
        assert [line for line in shapes(shown) if line not in [*printed, ["..."]]] == []


@pytest.mark.parametrize("spoil", SPOILERS)
def test_damage_is_named_and_moves_the_mark_to_what_a_resume_takes(cli, ls, out, spoil):
    spoil(out / NEWEST, random.Random(0))
    rows = ls(out)
    assert marked(rows) == [PREVIOUS]
    assert "is damaged" in rows[NEWEST]["problem"]
    assert f"! {out / NEWEST} is damaged" in cli("ls", out)[1]
    for path in (out, out / NEWEST):
        status, output = cli("verify", path)
        assert (status, re.findall(r"^BAD  (\S+)", output, re.M)) == (1, [str(out / NEWEST)])
    status, output = cli("diff", out / PREVIOUS, out / NEWEST)
    assert (status, f"{NEWEST} is damaged" in output) == (2, True)
    trainer = job.build(out)
    chainer_ext.Manager("job", trainer).resume()
    assert trainer.updater.iteration == rows[PREVIOUS]["iteration"]


@pytest.mark.parametrize(
    ("spoil", "message", "verified"),
    [(damage.newer_format, "Upgrade chainer_ext", 1), (damage.model_file, "not a snapshot", 0)],
)
def test_nothing_is_marked_where_a_resume_would_refuse(cli, ls, out, spoil, message, verified):
    spoil(out / NEWEST, None)
    assert marked(ls(out)) == []
    assert re.search(f"{message}.*\nNo snapshot here can be resumed", cli("ls", out)[1])
    assert cli("verify", out)[0] == verified


def test_each_is_named_when_all_are_damaged(ls, out):
    shutil.rmtree(out / "older")
    for name in ls(out):
        damage.flip_weight(out / name, random.Random(0))
    assert ["bad CRC" in row["problem"] for row in ls(out).values()] == [True] * 3


def test_verify_searches_below_and_names_every_damaged_file(cli, out):
    status, output = cli("verify", out)
    assert status == 0
    assert len(re.findall("^ok ", output, re.M)) == len([*out.rglob("*.npz"), "snapshot_iter_4"])
    shutil.copy(out / NEWEST, out / "my_snapshot")
    (out / "snapshot_notes.txt").write_text("These are no arrays.")
    names = ["history/itr_1.npz", "model of a/init_state.npz", "my_snapshot", "snapshot_iter_4"]
    for name in names:
        damage.cut_short(out / name, random.Random(0))
    status, output = cli("verify", out, out / "missing")
    assert status == 1
    assert sorted(re.findall(rf"^BAD  {re.escape(str(out))}/(.*?)(?: is|:) ", output, re.M)) == (
        sorted([*names, "missing"])
    )


def test_a_folder_with_nothing_in_it_is_not_called_whole(cli, tmp_path):
    assert cli("ls", tmp_path) == (0, f"{tmp_path} holds no snapshot.\n")
    assert cli("ls", tmp_path, "--json") == (0, "[]\n")
    assert cli("ls", tmp_path / "missing")[0] == 1
    assert cli("verify", tmp_path)[0] == 1
    assert cli("diff", tmp_path, tmp_path)[0] == 2


def test_stock_chainers_files_are_listed_by_iteration(cli, ls, tmp_path):
    trainer = job.build(tmp_path, epochs=1)
    trainer.extend(chainer.training.extensions.snapshot(), trigger=(5, "iteration"))
    trainer.run()
    model = trainer.updater.get_optimizer("main").target
    chainer.serializers.save_npz(tmp_path / "model.npz", model)
    chainer_ext.save_npz(tmp_path / "ours.npz", model)
    rows = ls(tmp_path)
    assert [(name, row["kind"], row["iteration"], row["ranks"]) for name, row in rows.items()] == [
        ("snapshot_iter_10", "trainer", 10, None),
        ("snapshot_iter_5", "trainer", 5, None),
        ("model.npz", "arrays", None, None),
        ("ours.npz", "arrays", None, None),
    ]
    assert marked(rows) == ["snapshot_iter_10"]
    assert cli("verify", tmp_path)[1].endswith("4 whole, 0 not.\n")
    assert cli("diff", tmp_path / "model.npz", tmp_path / "ours.npz")[0] == 0
    assert (
        "updater/iteration: 10 against 5" in cli("diff", tmp_path, tmp_path / "snapshot_iter_5")[1]
    )


def test_a_snapshotters_mark_is_on_its_last_even_after_going_back(ls, tmp_path):
    snapshotter = chainer_ext.Snapshotter(tmp_path, "all")
    for itr in (9, 10, 2):
        snapshotter.save_itr_params(itr, {"itr": itr})
    assert marked(ls(tmp_path)) == [f"itr_{snapshotter.load(tmp_path)['itr']}.npz"]


def test_persists_states_and_checkpoints_are_listed_and_none_is_resumed(ls, out):
    chainer_ext.Checker(out / "model of a").set_checkpoint(snapshot={"w": numpy.ones(2)})
    chainer_ext.Checker(out / "model of a")(snapshot=1)
    rows = ls(out / "model of a")
    assert {"init_state.npz", "snapshot.npz", "checkpoints/snapshot.npz"} <= set(rows)
    assert marked(rows) == []


def test_a_resumed_run_holds_the_same_state_as_the_unbroken_one(cli, out, tmp_path):
    train(tmp_path / "b")
    status, output = cli("diff", out, tmp_path / "b", "--all")
    assert status == 1
    assert "  iteration: 13 against 20\n" in output
    assert "  extensions/LogReport/_log: 2 items against 4\n" in output
    train(out)
    for place in (".", "history"):
        status, output = cli("diff", out / place, tmp_path / "b" / place)
        assert status == 0, output
    assert (
        cli("diff", out / "model of a/final_state.npz", tmp_path / "b/model of b/final_state.npz")[
            0
        ]
        == 0
    )


@pytest.mark.parametrize(("draws", "status"), [((0, 0), 0), ((0, 1), 1), ((1, 1), 1)])
def test_an_unseeded_random_module_counts_only_once_it_is_used(cli, tmp_path, draws, status):
    for name, count in zip("ab", draws):
        run = Run(tmp_path / name, stop=(1, "iteration"))
        random.seed()
        random.choices("xy", k=count)
        run.managed()
    assert cli("diff", tmp_path / "a", tmp_path / "b")[0] == status


def test_a_hooked_loops_snapshots_are_listed_and_compared(cli, ls, tmp_path):
    class Loop(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return lambda model, x: numpy.add(model, x, out=model)

    for name, step in [("a", 1.0), ("b", 1.0), ("c", 1.5)]:
        weights, batches = numpy.zeros(2), [{"x": step}] * 3
        splits = {"train": batches, "validation": batches}
        loop = Loop({}, tmp_path / name, weights, splits, hook_freq=1, num_epochs=2)
        loop.hooks += [
            chainer_ext.ExpandHook(["train"], 1),
            chainer_ext.SnapshotHook(loop, tmp_path / name, {"w": weights}),
            chainer_ext.CommandsHook(loop, tmp_path / name),
        ]
        loop.iterate({"train": batches})
    rows = ls(tmp_path / "a")
    assert [(row["kind"], row["iteration"]) for row in rows.values()] == [
        ("loop", 6),
        ("loop", 3),
        ("loop", 0),
    ]
    assert marked(rows) == ["snapshot_step_6.npz"]
    status, output = cli("diff", tmp_path / "a", tmp_path / "b")
    assert status == 0, output
    assert (
        "w: 2 of 2 values differ, by at most 3\n" in cli("diff", tmp_path / "a", tmp_path / "c")[1]
    )


@pytest.fixture
def diff(cli, tmp_path):
    def call(first, second):
        numpy.savez(tmp_path / "a", **first)
        numpy.savez_compressed(tmp_path / "b", **second)
        status, output = cli("diff", tmp_path / "a.npz", tmp_path / "b.npz")
        lines = [line.strip() for line in output.splitlines()[1:]]
        assert status == bool(lines), output
        return lines

    return call


@pytest.mark.parametrize(
    ("first", "second", "how"),
    [
        ([1.0, numpy.nan], [1.0, numpy.nan], None),
        (numpy.eye(2, 3, 1), numpy.asfortranarray(numpy.eye(2, 3, 1)), None),
        (numpy.zeros((0, 2)), numpy.zeros((0, 2)), None),
        (None, None, None),
        ('[{"loss": 1, "elapsed_time": 1}]', '[{"loss": 1, "elapsed_time": 22}]', None),
        ([1.0, 2.0, 3.0], [1.0, 2.5, 2.75], "2 of 3 values differ, by at most 0.5"),
        ([0.0, 1.0], [-0.0, 1.0], "1 of 2 values differ, by at most 0"),
        ([1.0, 2.0], [1.0, numpy.nan], "1 of 2 values differ, some by NaN"),
        (numpy.uint8([0, 1]), numpy.uint8([2, 1]), "1 of 2 values differ, by at most 2"),
        ([1j, 0], [3 + 5j, 0], "1 of 2 values differ, by at most 5"),
        ([True, False], [True, True], "1 of 2 values differ"),
        (0.1, 0.2, "0.1 against 0.2"),
        ("adam", "sgd", "'adam' against 'sgd'"),
        (numpy.zeros(2), numpy.zeros(3), "shape (2,) against (3,)"),
        (numpy.zeros(2, "f"), numpy.zeros(2), "dtype float32 against float64"),
        (None, [1.0], "None in A only"),
        ({"a": 1}, {"a": 2}, "the pickles differ"),
    ],
)
def test_diff_says_how_arrays_differ(diff, first, second, how):
    assert diff({"w": first}, {"w": second}) == ([] if how is None else [f"w: {how}"])


def test_diff_sees_the_last_value_of_a_large_array_and_missing_keys(diff):
    first, second = numpy.zeros((2, (1 << 20) + 5), "f2")
    second[-1] = 0.25
    assert diff({"w": first, "x": 1}, {"w": second, "y": 1}) == [
        f"w: 1 of {first.size} values differ, by at most 0.25",
        "x: only in A",
        "y: only in B",
    ]


def test_a_rank_that_stores_no_array_is_compared_by_rank_0s(diff):
    own = "_chainer_ext/rank1/w"
    assert diff({"w": 1}, {"w": 1, own: 1}) == []
    assert diff({"w": 1}, {"w": 1, own: 2}) == [f"{own}: 1 against 2"]


def test_plain_values_in_params_are_compared(cli, tmp_path):
    for itr, params in enumerate([{"lr": 0.1, "net": ["a", 3]}, {"lr": 0.2, "net": ["a", 4]}]):
        chainer_ext.Snapshotter(tmp_path, "all").save_itr_params(itr, params)
    output = cli("diff", tmp_path / "itr_0.npz", tmp_path / "itr_1.npz")[1]
    assert "/lr: 0.1 against 0.2\n" in output
    assert "/net/1: 3 against 4\n" in output


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_looking_needs_no_chainer_runs_no_pickle_and_writes_nothing(out, tmp_path):
    numpy.savez(out / "trap.npz", w=numpy.array(Trap(tmp_path / "sprung")))
    before = {path: path.stat().st_mtime_ns for path in [out, *out.rglob("*")]}
    source = """
sys.modules["chainer"] = None
from chainer_ext.cli import main
for words in ["ls a", "verify a", "diff a a", "diff a/trap.npz a/trap.npz"]:
    assert main(words.split()) == 0, words
"""
    harness.start_script(tmp_path, source).wait(0)
    assert not (tmp_path / "sprung").exists()
    assert {path: path.stat().st_mtime_ns for path in [out, *out.rglob("*")]} == before


def test_an_npz_file_is_known_by_its_content(cli, ls, tmp_path):
    for name in ("net.model", "cut", "overwritten.bin"):
        chainer.serializers.save_npz(str(tmp_path / name), chainer.links.Linear(50, 50))
    shutil.make_archive(tmp_path / "backup", "tar", tmp_path, "net.model")
    shutil.make_archive(tmp_path / "backup", "zip", tmp_path, "net.model")
    (tmp_path / "empty").touch()
    os.truncate(tmp_path / "cut", 5000)
    with open(tmp_path / "overwritten.bin", "r+b") as file:
        file.write(bytes(100))
    assert list(ls(tmp_path)) == ["cut", "net.model", "overwritten.bin"]
    status, output = cli("verify", tmp_path)
    assert (status, output.splitlines()[-1]) == (1, "1 whole, 2 not.")


def test_ls_lists_garages_pickles_without_opening_them(ls, tmp_path):
    for name in ("itr_10.pkl", "params.pkl", "dataset.pkl"):
        (tmp_path / name).write_bytes(b"never read")
    assert [(name, row["kind"], row["iteration"]) for name, row in ls(tmp_path).items()] == [
        ("itr_10.pkl", "pickle", 10),
        ("params.pkl", "pickle", None),
    ]


def test_diff_leads_with_the_weights_and_sums_up_the_rest(cli, out):
    short, full = (cli("diff", out, out / PREVIOUS, *more)[1] for more in ([], ["--all"]))
    assert short.splitlines()[1].startswith("  updater/model:main/")
    assert re.search(r"^  optimizer state: \d+ differences", short, re.M)
    assert ("updater/optimizer:" in short, "updater/optimizer:" in full) == (False, True)
