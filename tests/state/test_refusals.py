"""A resume that would mislead is refused, a lost change is named, and all else passes quietly."""

import array
import csv
import io
import itertools
import logging
import sys
import time
import types

import chainer
import numpy
import pytest
import tqdm
from contract.loops import LOOPS, Training

import chainer_ext
import rig
from chainer_ext import SnapshotError

STOPPING = [name for name, loop in LOOPS.items() if loop.can_stop]


def launch(loop, out, change=None, until=None, steps=8):
    training = Training(steps)
    if change is not None:
        change(training)
    try:
        LOOPS[loop].run(training, out, lambda step: step == until and rig.interrupt())
    except SystemExit as error:
        assert (error.code, until is None) == (75, False)
    return training


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.npz")}


def other_examples(training):
    training.use(chainer.datasets.TupleDataset(numpy.random.rand(10, 4).astype("f")))


def other_rate(training):
    training.optimizer.lr = 0.5


@pytest.mark.parametrize("loop", STOPPING)
@pytest.mark.parametrize(
    ("change", "until", "words"),
    [(other_examples, 4, "other examples"), (other_rate, None, "nothing would be trained.*lr")],
)
def test_a_misleading_resume_is_refused_and_no_file_changes(tmp_path, loop, change, until, words):
    launch(loop, tmp_path, until=until)
    before = files(tmp_path)
    with pytest.raises(SnapshotError, match=f"{words}.*accept_changes=True"):
        launch(loop, tmp_path, change)
    assert files(tmp_path) == before


@pytest.mark.parametrize("loop", STOPPING)
def test_a_finished_run_may_be_launched_again_or_made_longer_with_an_edit(tmp_path, loop):
    first = launch(loop, tmp_path)
    assert rig.weights(launch(loop, tmp_path).model) == rig.weights(first.model)
    optimizer = launch(loop, tmp_path, other_rate, steps=9).optimizer
    assert (optimizer.t, optimizer.lr) == (9, 0.5)


def test_another_tag_is_refused_unless_it_is_accepted_or_the_file_is_named(tmp_path, caplog):
    rig.launch(rig.trainer(tmp_path), 3, tag="first")
    with pytest.raises(SnapshotError, match="tag 'first', not 'second'"):
        rig.launch(rig.trainer(tmp_path), tag="second")
    path = tmp_path / "trainer_snapshot.npz"
    rig.launch(rig.trainer(tmp_path / "branch"), 4, lambda it: it.resume(path), tag="second")
    rig.launch(rig.trainer(tmp_path), 4, lambda it: it.resume(accept_changes=True), tag="second")
    assert ["tag 'first'" in line for line in rig.warnings(caplog)] == [True, True]


def test_changed_options_are_named_and_no_value_is_stored(tmp_path, caplog, monkeypatch):
    for dropout, until in ("0.1", 3), ("0.9", None):
        monkeypatch.setattr(sys, "argv", ["train.py", "--key", "made-up", f"--dropout={dropout}"])
        rig.launch(rig.trainer(tmp_path), until)
    assert "The command line differs from the snapshot's in --dropout." in caplog.messages
    assert not any(b"made-up" in it.read_bytes() for it in tmp_path.iterdir() if it.is_file())


class Cached(chainer.dataset.DatasetMixin):
    """It keeps what it has loaded in ``store``."""

    def __init__(self, store):
        self.rows, self.store, self.is_loaded = rig.examples(), store, False

    def __len__(self):
        return 20

    def get_example(self, i):
        if self.store is None:
            self.store = list(self.rows)
        self.store[i], self.is_loaded = self.rows[i][0], True
        return self.rows[i]


def notices(caplog):
    usual = "Resumed from", "test finished", "test was interrupted"
    return [line for line in caplog.messages if not line.startswith(usual)]


@pytest.mark.parametrize("make", [dict, lambda: [None] * 20, lambda: numpy.zeros((20, 3)), None])
def test_a_cache_under_any_name_raises_no_alarm(tmp_path, caplog, make):
    rig.assert_exact(tmp_path, lambda out: rig.trainer(out, data=Cached(make and make())))
    assert notices(caplog) == []


class Chatty(chainer.training.Extension):
    def __init__(self, folder):
        self.started, self.tick, self.seconds = time.time(), time.perf_counter(), []
        self.logger, self.bar = logging.getLogger("chatty"), tqdm.tqdm(file=io.StringIO())
        self.folder, self.file, self.late = folder, io.StringIO(), None

    def __call__(self, trainer):
        self.seconds.append(time.perf_counter() - self.tick)
        self.bar.update()
        if self.late is None:
            self.late = (self.folder / "notes").open("a")
            self.table, self.late_bar = csv.writer(self.late), tqdm.tqdm(file=self.file)
        self.table.writerow([time.time() - self.started])

    def finalize(self):
        self.late.close()


def test_timers_bars_loggers_and_open_files_raise_no_alarm(tmp_path, caplog):
    def build(out):
        trainer = rig.trainer(out)
        trainer.extend(Chatty(tmp_path))
        return trainer

    rig.assert_exact(tmp_path, build, stops=[6])
    assert notices(caplog) == []


def test_a_flag_does_not_come_back_without_the_file_that_it_stands_for(tmp_path, caplog):
    class Notes(chainer.training.Extension):
        is_open = False

        def __call__(self, trainer):
            if not self.is_open:
                self.is_open, self.file = True, (tmp_path / "notes").open("w")
            self.file.write("x")

    for until in (3, None):
        trainer, notes = rig.trainer(tmp_path), Notes()
        trainer.extend(notes)
        rig.launch(trainer, until)
        notes.file.close()
    assert (tmp_path / "notes").read_text() == "x" * 13
    (warning,) = rig.warnings(caplog)
    assert "Notes.is_open is not restored" in warning


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: itertools.count(), next),
        (lambda: (n for n in range(99)), next),
        (lambda: array.array("i"), lambda it: it.append(1)),
        (lambda: numpy.array([None, 1]), lambda it: it.fill(2)),
        (lambda: numpy.ma.zeros(2), lambda it: it.fill(2)),
        (lambda: types.SimpleNamespace(), lambda it: setattr(it, "late", lambda: 0)),
        (lambda: rig.Helper(mean=numpy.zeros(2), log=logging.root), lambda it: it.mean.fill(2)),
    ],
)
def test_a_change_that_cannot_be_saved_is_named_once(tmp_path, caplog, make, change):
    trainer, thing = rig.trainer(tmp_path), make()
    trainer.extend(lambda _: change(thing), name="odd")
    rig.launch(trainer, trigger=(4, "iteration"))
    (warning,) = rig.warnings(caplog)
    assert "The run changes extension:odd.thing" in warning


def test_a_python_generator_in_a_tracked_object_is_named(tmp_path, caplog):
    with chainer_ext.Run(tmp_path) as run:
        run.track(state=(state := {"numbers": (n for n in range(9))}))
        next(state["numbers"])
        run.step()
    assert "The run changes state/numbers (generator)" in caplog.text


def test_an_edited_setting_wins_and_is_named(tmp_path, caplog):
    for gamma, until in (0.9, 3), (0.99, None):
        agent = types.SimpleNamespace(gamma=gamma, milestones=[gamma])
        rig.launch(rig.trainer(tmp_path), until, lambda it: (it.track(agent=agent), it.resume()))  # noqa: B023
    assert (agent.gamma, agent.milestones) == (0.99, [0.99])
    assert (
        "The script now gives another value to agent.gamma, agent/milestones, which is used."
        in caplog.messages
    )


def test_an_evaluation_is_not_taken_for_the_cut_of_a_graph(tmp_path):
    trainer = rig.trainer(tmp_path)
    batches = chainer.iterators.SerialIterator(rig.examples(), 4, repeat=False)
    evaluator = chainer.training.extensions.Evaluator(batches, rig.model_of(trainer))
    trainer.extend(evaluator, trigger=(3, "iteration"))
    assert rig.launch(trainer, 7).updater.iteration == 7


def unchain(model):
    model.loss.unchain_backward()


def make_new_variables(model):
    lstm = model.predictor
    lstm.c, lstm.h = chainer.Variable(lstm.c.array), chainer.Variable(lstm.h.array)


@pytest.mark.parametrize(("length", "cut"), [(2, unchain), (5, unchain), (2, make_new_variables)])
def test_a_signal_waits_for_the_cut_of_a_graph(tmp_path, length, cut):
    class Truncated(chainer.training.StandardUpdater):
        def update_core(self):
            super().update_core()
            if self.iteration % length == length - 1:
                cut(self.get_optimizer("main").target)

    def build(out):
        def updater(iterator, _):
            model = chainer.links.Classifier(chainer.links.LSTM(3, 3))
            return Truncated(iterator, chainer.optimizers.SGD(0.1).setup(model))

        return rig.trainer(out, updater)

    assert rig.launch(build(tmp_path / "first"), 9).updater.iteration == 10
    rig.assert_exact(tmp_path, build, stops=[1, 7])


def test_the_stump_of_a_graph_that_is_cut_in_each_step_delays_no_signal(tmp_path, caplog):
    class Recurrent(chainer.Chain):
        def __init__(self):
            super().__init__()
            self.h = self.c = None
            with self.init_scope():
                self.lstm = chainer.links.NStepLSTM(1, 3, 3, 0)

        def forward(self, x):
            self.h, self.c, (y,) = self.lstm(self.h, self.c, [x])
            return y

    class Truncated(chainer.training.StandardUpdater):
        def update_core(self):
            super().update_core()
            unchain(self.get_optimizer("main").target)

    def build(out):
        def updater(iterator, _):
            model = chainer.links.Classifier(Recurrent())
            return Truncated(iterator, chainer.optimizers.SGD(0.1).setup(model))

        return rig.trainer(out, updater)

    assert rig.launch(build(tmp_path / "first"), 7).updater.iteration == 7
    rig.assert_exact(tmp_path, build)
    assert rig.warnings(caplog) == []


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("predictor/0/W", lambda trainer: rig.model_of(trainer).predictor[0].W.array.fill(0.5)),
        ("main's lr", lambda trainer: setattr(rig.optimizer(trainer), "lr", 0.5)),
        ("updater.level", lambda trainer: setattr(trainer.updater, "level", 1)),
    ],
)
def test_a_line_after_the_resume_may_not_undo_the_run_again(tmp_path, name, line):
    def launch(until=None, **options):
        def change(trainer):
            rig.optimizer(trainer).lr *= 0.9
            trainer.updater.level += 1

        trainer = rig.trainer(tmp_path)
        trainer.updater.level = 0
        trainer.extend(change)
        return rig.launch(trainer, until, lambda it: (it.resume(**options), line(trainer)))

    launch(7)
    with pytest.raises(chainer_ext.SnapshotError, match=f"{name}, and so undoes"):
        launch()
    assert launch(accept_changes=True).updater.iteration == 16
