"""``resume(reshard=True)``: a run goes on with another number of ranks."""

import collections
import json
import shutil

import pytest

import harness

pytestmark = pytest.mark.mpi

EXAMPLES = 47
SOURCE = """
import contextlib, json, os, signal, numpy, chainer_ext, chainer, chainermn
import chainer.functions as F
kind, stop = {kind!r}, {stop}
comm = chainermn.create_communicator("naive")
numpy.random.seed(comm.rank if {seeded} else None)

class Model(chainer.Link):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.w = chainer.Parameter(numpy.ones(1, "f"))

    def forward(self, x):
        with open(f"seen.{{comm.rank}}", "a") as file:
            print(json.dumps([x.tolist(), batches.epoch, batches.current_position,
                              numpy.random.rand()]), file=file)
        return F.sum((F.dropout(x / 50) * self.w - 1) ** 2)

data = numpy.arange(47, dtype="f")
if kind == "by_hand":
    data = data[comm.rank :: comm.size]
else:
    data = chainermn.scatter_dataset(data, comm, shuffle=kind == "shuffled")
if kind == "seeded":
    data = chainer.datasets.TransformDataset(data, lambda x: x)
    batches = chainer_ext.SeededIterator(data, 2, seed=comm.rank)
else:
    batches = chainer.iterators.SerialIterator(data, 2, shuffle=kind != "in_order")
model, optimizer = Model(), chainer.optimizers.MomentumSGD(0.01)
if kind != "own_weights":
    optimizer = chainermn.create_multi_node_optimizer(optimizer, comm)
optimizer.setup(model)
trainer = chainer.training.Trainer(
    chainer.training.StandardUpdater(batches, optimizer), (3, "epoch"), "result"
)
trainer.extend(chainer.training.extensions.ExponentialShift("lr", 0.5), trigger=(1, "epoch"))
trainer.extend(chainer_ext.CommandsExtension())
if comm.rank == 0:
    trainer.extend(chainer.training.extensions.LogReport())
trainer.extend(lambda t: t.updater.iteration == stop and signal.raise_signal(15), name="stop")
with chainer_ext.Manager("job", trainer, exit_code=75) as manager:
    manager.resume(reshard=True)
    trainer.run()
numpy.savez(f"final.{{comm.rank}}.npz", w=model.w.array, lr=optimizer.lr, m=optimizer.momentum)
"""


def launch(folder, kind, ranks, stop=None, expect=None, seeded=True):
    source = SOURCE.format(kind=kind, stop=stop, seeded=seeded)
    process = harness.start_script(folder, source, ranks)
    process.wait(expect or (75 if stop else 0))
    return process.output


def steps(folder):
    lines = [line for path in folder.glob("seen.*") for line in path.read_text().splitlines()]
    return [json.loads(line) for line in lines]


def counts(folder, epoch):
    """Count the examples of an epoch. A batch that ends at position 0 or 1 began in the last."""
    return collections.Counter(
        int(example)
        for batch, ends_in, position, _ in steps(folder)
        for index, example in enumerate(batch)
        if ends_in - (position - len(batch) + index < 0) == epoch
    )


@pytest.mark.parametrize(
    "kind", ["shuffled", *(pytest.param(k, marks=pytest.mark.long) for k in ("in_order", "seeded"))]
)
def test_from_2_ranks_to_3_to_1_each_example_comes_once_an_epoch(tmp_path, kind):
    (tmp_path / "result").mkdir()
    (tmp_path / "result/commands").write_text("set momentum=0.5 at iteration 2\n")
    launch(tmp_path, kind, 2, stop=4)
    output = launch(tmp_path, kind, 3, stop=13)
    assert "no longer the unbroken run's" in output and "from 4 to 6" in output
    assert "other examples" not in output and "fraction" not in output
    launch(tmp_path, kind, 1)
    for epoch, padding in enumerate([2, 1, 0]):
        seen = counts(tmp_path, epoch)
        assert sorted(seen) == list(range(EXAMPLES))
        assert sum(seen.values()) <= EXAMPLES + padding
    draws = [draw for *_, draw in steps(tmp_path)]
    assert len(set(draws)) == len(draws), "An added rank has numbers of its own."
    final = harness.finals(tmp_path)
    assert (final["final.0.npz:lr"], final["final.0.npz:m"]) == (0.01 / 8, 0.5)
    assert [row["epoch"] for row in json.loads((tmp_path / "result/log").read_text())] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    ["shuffled", *(pytest.param(k, marks=pytest.mark.long) for k in ("in_order", "by_hand"))],
)
@pytest.mark.long
def test_it_is_repeatable_and_later_resumes_are_exact(tmp_path, kind):
    once, twice = tmp_path / "once", tmp_path / "twice"
    launch(once, kind, 2, stop=4)
    shutil.copytree(once, twice)
    assert ("its fraction of the epoch" in launch(once, kind, 3)) == (kind == "by_hand")
    launch(twice, kind, 3, stop=6, seeded=False)
    assert "no longer" not in launch(twice, kind, 3, seeded=False)
    harness.assert_identical(harness.finals(twice), harness.finals(once))


@pytest.mark.slow
def test_ranks_whose_weights_differ_are_refused(tmp_path):
    launch(tmp_path, "own_weights", 2, stop=4)
    assert "differs between rank 0 and rank 1" in launch(tmp_path, "own_weights", 1, expect=1)


@pytest.mark.long
def test_a_rollback_reaches_a_change_of_ranks_and_no_further(tmp_path):
    launch(tmp_path, "in_order", 2, stop=4)
    launch(tmp_path, "in_order", 1, stop=6)
    with (tmp_path / "result/commands").open("a") as file:
        file.write("rollback to iteration 3\nrollback to iteration 4\n")
    output = launch(tmp_path, "in_order", 1)
    assert "can go back as far as iteration 4" in output
    assert "Rolling back from iteration 6 to iteration 4" in output
