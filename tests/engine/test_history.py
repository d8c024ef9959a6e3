"""Going back holds at once and for everything, and a good run is not deleted."""

import os
import shutil
import signal

import chainer
import numpy
import pytest
from chainer.training import extensions, triggers

import chainer_ext
import harness
import rig
from chainer_ext._state import origin

ON_NAN = ["rollback", "set lr*=0.5"]


def steered(out, length=16, **options):
    trainer = rig.trainer(out, length=length)
    trainer.extend(chainer_ext.CommandsExtension(**options))
    return trainer


def resumed_at(trainer, **options):
    with chainer_ext.Manager("test", trainer, **options) as manager:
        manager.resume()
    return trainer.updater.iteration


@pytest.mark.parametrize("loses_disk", [False, True])
def test_a_resume_from_a_file_holds_from_the_moment_that_it_returns(tmp_path, loses_disk):
    out, mirror = tmp_path / "out", tmp_path / "mirror"
    rig.launch(steered(out), trigger=(4, "iteration"), mirror=mirror)

    def go_back_and_die():
        with chainer_ext.Manager("test", steered(out), mirror=mirror) as manager:
            manager.resume(rig.snapshots(out)[4])
            rig.interrupt(signal.SIGKILL)

    rig.dies_of(signal.SIGKILL, go_back_and_die)
    if loses_disk:
        shutil.rmtree(out)
    assert resumed_at(steered(out), mirror=mirror) == 4


def test_a_snapshotters_step_back_holds_from_the_moment_that_it_returns(tmp_path):
    def start():
        trainer = rig.trainer(tmp_path)
        snapshotter = chainer_ext.Snapshotter(tmp_path / "series", "gap", 4, unit="iteration")
        trainer.extend(snapshotter)
        return trainer, snapshotter

    start()[0].run()
    trainer, snapshotter = start()
    snapshotter.restore(trainer, 8)
    trainer, snapshotter = start()
    snapshotter.restore(trainer)
    assert trainer.updater.iteration == 8


def test_last_is_the_present_runs_and_the_longer_run_is_set_aside(tmp_path):
    for name, saves in (("long", 6), ("short", 2)):
        snapshotter = chainer_ext.Snapshotter(tmp_path, "all")
        for itr in range(saves):
            snapshotter.save_itr_params(itr, {"name": name})
    assert snapshotter.load(tmp_path)["name"] == "short"
    assert snapshotter.load(tmp_path / "earlier_runs/1")["name"] == "long"


def test_params_that_are_not_finite_leave_the_last_finite_ones(tmp_path):
    snapshotter, link = chainer_ext.Snapshotter(tmp_path), chainer.links.Linear(2, 2)
    for itr, value in enumerate([1.0, 2.0, numpy.nan, numpy.inf]):
        link.W.array[:] = value
        snapshotter.save_itr_params(itr, {"link": link})
    assert 2.0 in [harness.read_npz(path)["link/W"][0, 0] for path in tmp_path.rglob("*.npz")]


def with_best_models(out):
    """The lowest score is at iteration 3, unless the rate is wrong at iteration 9."""
    trainer = steered(out)

    def score(trainer):
        n = trainer.updater.iteration
        chainer.report({"score": -1 if n == 9 and rig.optimizer(trainer).lr > 1 else abs(n - 3)})

    trainer.extend(score, priority=chainer.training.PRIORITY_WRITER)
    best = extensions.snapshot_object(rig.model_of(trainer), "best.npz")
    trainer.extend(best, trigger=triggers.MinValueTrigger("score", (1, "iteration")))
    persist = chainer_ext.Persist(out / "model")
    persist.track_best("score", "min")
    trainer.extend(persist)
    return trainer


@pytest.mark.parametrize("mishap", ["rollback", "resume from a file", "lost disk"])
def test_the_best_models_are_those_of_the_history_that_remains(tmp_path, mishap):
    def best_of(out):
        ranked = chainer_ext.Checker(out / "model").checkpoints["score_1"]
        return ranked["iterations"], harness.read_npz(out / "best.npz")["predictor/0/W"].tobytes()

    out, options = tmp_path / "out", {"trigger": (6, "iteration"), "mirror": tmp_path / "mirror"}
    if mishap != "lost disk":
        rig.send(out, "set lr=2 at iteration 7")
    rig.launch(with_best_models(out), until=11, **options)
    if mishap == "rollback":
        rig.send(out, "rollback to iteration 6")
    elif mishap == "lost disk":
        shutil.rmtree(out)
    else:
        options["prepare"] = lambda manager: manager.resume(rig.snapshots(out)[6])
    rig.launch(with_best_models(out), **options)
    rig.launch(with_best_models(tmp_path / "unbroken"))
    assert best_of(out) == best_of(tmp_path / "unbroken")
    assert best_of(out)[0] == 3


def saving_by_itself(out, path, save):
    """Return a trainer that saves its model at iterations 3 and 8, unless its rate is the first."""
    trainer = steered(out)
    model, optimizer = rig.model_of(trainer), rig.optimizer(trainer)

    def keep_best(trainer):
        if trainer.updater.iteration == (3 if optimizer.lr == 0.1 else 8):
            save(str(path), model)

    trainer.extend(keep_best)
    return trainer


def saving_and(move):
    def save(path, model):
        chainer.serializers.save_npz(f"{path}.last", model)
        move(f"{path}.last", path)

    return save


@pytest.mark.parametrize(
    "save",
    [
        chainer.serializers.save_npz,
        chainer_ext.save_npz,
        saving_and(lambda *paths: os.replace(*paths)),
        *map(saving_and, [shutil.move, shutil.copy]),
    ],
)
@pytest.mark.parametrize("name", ["result/best.model", "best.npz"])
def test_a_model_that_the_script_saves_goes_back_too(tmp_path, monkeypatch, save, name):
    monkeypatch.chdir(tmp_path)
    rig.send("result", "set lr=0.2 at iteration 7")
    rig.launch(saving_by_itself("result", name, save), until=10, trigger=(2, "iteration"))
    rig.send("result", "rollback to iteration 6")
    rig.launch(saving_by_itself("result", name, save))
    best = rig.model()
    chainer.serializers.load_npz(name, best)
    assert rig.weights(best) == rig.weights(rig.launch(rig.trainer("three", length=3)))


@pytest.mark.mpi
def test_a_model_that_another_rank_saves_goes_back_too(tmp_path):
    source = """
import numpy, chainer_ext
from mpi4py import MPI

rank, rounds = MPI.COMM_WORLD.rank, []
with chainer_ext.Run("result", trigger=(1, "iteration")) as run:
    run.resume()
    while run.iteration < 6:
        rounds.append(run.iteration)
        if len(rounds) in (1, 4):
            chainer_ext.save_npz(f"result/best{'AB'[rank]}.npz", {"n": numpy.array(len(rounds))})
        run.step()
"""
    rig.send(tmp_path / "result", "rollback to iteration 2 at iteration 5")
    harness.start_script(tmp_path, source, 2).wait(0)
    assert [harness.read_npz(tmp_path / f"result/best{it}.npz")["n"] for it in "AB"] == [1, 1]


def test_a_model_whose_folder_is_renamed_comes_back_from_the_mirror(tmp_path):
    def save(path, model):
        (tmp_path / "out/new").mkdir()
        chainer.serializers.save_npz(tmp_path / "out/new/m.npz", model)
        os.rename(tmp_path / "out/new", path)

    for until in (5, None):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        trainer = saving_by_itself(tmp_path / "out", tmp_path / "out/best", save)
        rig.launch(trainer, until, mirror=tmp_path / "mirror")
    assert (tmp_path / "out/best/m.npz").is_file()


def test_a_best_model_survives_being_overwritten_in_place_between_launches(tmp_path):
    best, versions = tmp_path / "best.npz", set()
    rig.launch(saving_by_itself(tmp_path, best, chainer.serializers.save_npz), until=5)
    expected = best.read_bytes()
    for text in (b"untrained", b"another"):
        best.write_bytes(text)
        versions.add(text)
        rig.launch(saving_by_itself(tmp_path, best, chainer.serializers.save_npz))
        assert best.read_bytes() == expected
    assert {it.read_bytes() for it in tmp_path.glob(".*/replaced/best.npz.*")} == versions


def test_a_rollback_brings_back_the_file_that_the_run_began_with(tmp_path):
    model = tmp_path / "model.npz"
    numpy.savez(model, pretrained=1)
    pretrained = model.read_bytes()
    rig.launch(saving_by_itself(tmp_path, model, chainer.serializers.save_npz), until=5)
    assert model.read_bytes() != pretrained
    rig.send(tmp_path, "rollback to iteration 1")
    rig.launch(saving_by_itself(tmp_path, model, chainer.serializers.save_npz), until=2)
    assert model.read_bytes() == pretrained


def test_a_script_that_deletes_its_old_checkpoints_finds_them_after_a_crash(tmp_path, monkeypatch):
    def build():
        def rotate(trainer):
            n = trainer.updater.iteration
            chainer.serializers.save_npz(f"ep{n}.model", rig.model_of(trainer))
            if n > 3:
                os.remove(f"ep{n - 3}.model")

        trainer = rig.trainer("result")
        trainer.extend(rotate)
        return trainer

    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZeroDivisionError):
        rig.launch(rig.at(build(), 7, rig.crash), trigger=(5, "iteration"))
    rig.launch(build())
    assert sorted(it.name for it in tmp_path.glob("ep*")) == [f"ep{n}.model" for n in (14, 15, 16)]


def test_a_run_that_starts_from_anothers_snapshot_leaves_its_models_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rig.send("first", "snapshot at iteration 5", "set lr=0.2 at iteration 7")
    rig.launch(saving_by_itself("first", "best.npz", chainer.serializers.save_npz))
    best = (tmp_path / "best.npz").read_bytes()
    rig.launch(steered("second"), prepare=lambda manager: manager.resume("first/snapshot_iter_5"))
    assert (tmp_path / "best.npz").read_bytes() == best


def test_a_rollback_names_an_npz_file_that_it_cannot_take_back(tmp_path, caplog):
    trainer = rig.at(steered(tmp_path), 8, lambda: numpy.savez(tmp_path / "own.npz"))
    rig.send(tmp_path, "rollback to iteration 1 at iteration 10")
    rig.launch(trainer)
    (warning,) = (line for line in rig.warnings(caplog) if "does not go back" in line)
    assert "own.npz" in warning


def test_a_run_goes_back_to_its_start_whatever_it_has_saved_since(tmp_path):
    rig.send(tmp_path / "a", "set lr=3 at iteration 1", "rollback to iteration 0 at iteration 15")
    back = rig.launch(steered(tmp_path / "a"), trigger=(1, "iteration"), keep=2)
    assert rig.weights(back) == rig.weights(rig.launch(steered(tmp_path / "b")))


def test_a_run_goes_back_to_its_start_after_losing_its_disk_twice(tmp_path):
    options = {"trigger": (2, "iteration"), "mirror": tmp_path / "mirror"}
    for until in (9, 14):
        rig.launch(steered(tmp_path / "a"), until, **options)
        shutil.rmtree(tmp_path / "a")
    rig.send(tmp_path / "a", "rollback to iteration 0")
    rig.launch(steered(tmp_path / "a"), **options)
    (response,) = rig.responses(tmp_path / "a")
    assert (response["status"], response["iteration"]) == ("SUCCESS", 0)


@pytest.mark.parametrize("signal_at", [2, 6, 8])
def test_on_nan_does_not_depend_on_where_a_signal_fell(tmp_path, signal_at):
    def build(out):
        def diverge():
            if rig.optimizer(trainer).lr == 0.1:
                rig.model_of(trainer).predictor[0].b.array[0] = numpy.nan

        trainer = steered(out, on_nan=ON_NAN)
        return rig.at(trainer, 9, diverge)

    def interrupt_once(trainer):
        if trainer.updater.iteration == signal_at:
            rig.interrupt()

    first = build(tmp_path / "a")
    first.extend(interrupt_once)
    rig.launch(first)
    assert rig.weights(rig.launch(build(tmp_path / "a"))) == rig.weights(
        rig.launch(build(tmp_path / "b"))
    )


def test_leftovers_of_rollbacks_go_first_and_finished_runs_stay(tmp_path, caplog):
    for length in range(5, 10):
        rig.launch(steered(tmp_path, length), prepare=rig.afresh)
    lines = [f"rollback to iteration {n - 1} at iteration {n}" for n in range(10, 16)]
    trainer = rig.at(steered(tmp_path), 1, lambda: rig.send(tmp_path, *lines))
    rig.launch(trainer, prepare=rig.afresh, trigger=(1, "iteration"))
    kept = [max(rig.snapshots(folder)) for folder in (tmp_path / "earlier_runs").iterdir()]
    assert sorted(kept) == [5, 6, 7, 8, 9, 12, 13, 14, 15]
    assert caplog.text.count("Deleted ") == 2


def test_keep_best_saves_when_the_best_score_comes(tmp_path):
    trainer = rig.trainer(tmp_path)
    report = lambda trainer: chainer.report({"score": abs(trainer.updater.iteration - 7)})  # noqa: E731
    trainer.extend(report, name="score", priority=chainer.training.PRIORITY_WRITER)
    best = ("score", "min", 1)
    trainer.extend(chainer_ext.Snapshotter(tmp_path, "gap", 5, unit="iteration", keep_best=best))
    trainer.run()
    assert (tmp_path / "itr_7.npz").exists()


def test_persists_own_hook_is_no_part_of_a_snapshot_from_before_the_first_update(tmp_path, caplog):
    def build(out):
        trainer = steered(out)
        rig.model_of(trainer).predictor[0].W.array = None  # Persist now waits for the first update.
        trainer.extend(chainer_ext.Persist(out / "model"))
        return trainer

    rig.send(tmp_path, "stop at iteration 0")
    rig.launch(build(tmp_path))
    rig.send(tmp_path, "rollback to iteration 0 at iteration 1")
    expected = rig.weights(rig.launch(build(tmp_path / "unbroken")))
    assert rig.weights(rig.launch(build(tmp_path))) == expected
    assert "made the hook" not in caplog.text


def test_the_model_of_an_unfinished_run_is_an_error(tmp_path):
    trainer = rig.trainer(tmp_path)
    trainer.extend(chainer_ext.Persist(tmp_path / "model"))
    rig.launch(trainer, until=9)
    with pytest.raises(chainer_ext.SnapshotError):
        _ = chainer_ext.Checker(tmp_path / "model", allow_pickle=True).model


TWO_TRAININGS = """
import os, chainer_ext, rig
for out in ("first", "second"):
    trainer = rig.trainer(out)
    trainer.extend(chainer_ext.CommandsExtension())
    if out == "second":
        rig.signalled(trainer, 4)
    rig.managed(trainer, exit_code=75)
    print(out, "ended at", trainer.updater.iteration)
"""


@pytest.mark.slow
def test_a_stop_holds_until_its_script_has_ended_normally(tmp_path):
    rig.send(tmp_path / "first", "stop at iteration 6")
    for status, end in [(75, 6), (0, 6), (0, 16)]:
        process = harness.start_script(tmp_path, TWO_TRAININGS)
        process.wait(status)
        assert f"first ended at {end}\n" in process.output
        assert ("has gone on since" in process.output) == (end == 16)


def two_stages(folder, first_length, start, **flags):
    first = rig.trainer(folder / "first", length=first_length, width=30)
    saving = extensions.snapshot_object(rig.model_of(first), "best.npz")
    first.extend(saving, trigger=(4, "iteration"))
    rig.launch(first)
    second = rig.trainer(folder / "second", width=30)
    if start == "last":
        rig.model_of(second).copyparams(rig.model_of(first))
    elif start == "best":
        chainer.serializers.load_npz(folder / "first/best.npz", rig.model_of(second))
    elif start == "pruned":
        for old, new in zip(rig.model_of(first).params(), rig.model_of(second).params()):
            new.array[...] = old.array * (abs(old.array) > 0.01) / 2
    elif start == "a number":
        kept = {"limit": float(rig.model_of(first).predictor[0].W.array.sum())}
        second.extend(lambda _: kept)
    return rig.weights(rig.launch(second, prepare=lambda manager: manager.resume(**flags)))


@pytest.mark.parametrize("start", ["last", "best", "pruned", "a number", "afresh"])
def test_a_stage_is_refused_if_the_one_that_it_began_from_has_gone_on(tmp_path, monkeypatch, start):
    def launch(first_length, **flags):
        for name in ("_final", "_saved"):  # As in a new process.
            monkeypatch.setattr(origin, name, set())
        monkeypatch.setattr(origin, "_samples", {})
        return two_stages(tmp_path, first_length, start, **flags)

    result = launch(6)
    assert launch(6) == result
    if start != "afresh":
        with pytest.raises(
            chainer_ext.SnapshotError, match=r"earlier training in this script|changed .*limit"
        ):
            launch(9)
    assert launch(9, accept_changes=start != "afresh") == result


def test_a_shift_goes_on_from_a_set_through_a_resume(tmp_path):
    def build():
        trainer = steered(tmp_path)
        trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(5, "iteration"))
        return trainer

    rig.send(tmp_path, "set lr=0.8 at iteration 7")
    rig.launch(build(), until=11)
    assert rig.optimizer(rig.launch(build())).lr == pytest.approx(0.2)


def test_a_set_scales_both_a_warm_up_and_the_decay_after_it(tmp_path):
    def rates(out, *lines):
        trainer, seen = steered(out), rig.Seen()
        trainer.extend(extensions.WarmupShift("lr", 0.1, 6, 0.1))
        trainer.extend(extensions.ExponentialShift("lr", 0.5, 0.1), trigger=(10, "iteration"))
        trainer.extend(lambda trainer: seen.append(rig.optimizer(trainer).lr), priority=0)
        rig.send(out, *lines)
        rig.launch(trainer)
        return seen[3:]

    halved = [rate / 2 for rate in rates(tmp_path / "a")]
    assert rates(tmp_path / "b", "set lr*=0.5 at iteration 3") == pytest.approx(halved)


def test_a_plain_loop_that_resets_its_iterator_counts_epochs(tmp_path):
    rig.send(tmp_path, "until epoch 3")
    batches = chainer.iterators.SerialIterator(range(4), 2, repeat=False)
    with chainer_ext.Run(tmp_path) as run:
        run.track(batches=batches)
        run.resume()
        while run.iteration < 20 and not run.stopped:
            for _ in batches:
                run.step()
            batches.reset()
    assert run.iteration == 6
