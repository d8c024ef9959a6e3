"""``Run`` and the hooked loop have what a Manager has: on_nan, a mirror, reshard, time limits."""

import shutil

import chainer
import numpy
import pytest
from hooked.rig import Loop, Training, lists

import chainer_ext
import harness
import rig


def test_batch_statistics_count_as_weights(tmp_path, caplog):
    norm = chainer.links.BatchNormalization(3)
    with chainer_ext.Run(tmp_path) as run:
        run.track(model=norm)
        norm.avg_var[0] = numpy.inf
        run.step()
    assert "NaN or infinity in model/avg_var" in caplog.text


ON_NAN = ["rollback", "set lr=0.01"]


class Diverging:
    """Its weights become NaN in step 5, unless the rate has been lowered."""

    def __init__(self):
        self.hyperparam, self.weights = {"lr": 0.1}, numpy.zeros(2)

    def train(self, step):
        self.weights += numpy.nan if (step, self.hyperparam["lr"]) == (5, 0.1) else 1


def test_on_nan_in_a_plain_loop(tmp_path):
    descent = Diverging()
    with chainer_ext.Run(tmp_path, trigger=(2, "iteration"), on_nan=ON_NAN) as run:
        run.track(descent=descent)
        run.resume()
        while run.iteration < 8:
            descent.train(run.iteration + 1)
            run.step(loss=descent.weights[0])
    assert (descent.weights.tolist(), descent.hyperparam) == ([8, 8], {"lr": 0.01})


def test_on_nan_in_a_hooked_loop(tmp_path):
    descent, loop = Diverging(), Loop()
    loop.loss = lambda model, x: descent.train(loop.get_global_step() + 1) or descent.weights[0]
    loop.hooks.append(chainer_ext.SnapshotHook(loop, tmp_path, {"descent": descent}, 2))
    loop.hooks.append(chainer_ext.CommandsHook(loop, tmp_path, on_nan=ON_NAN))
    loop.iterate(lists(4))
    assert (descent.weights.tolist(), descent.hyperparam) == ([8, 8], {"lr": 0.01})


def test_a_hooked_loop_goes_on_from_its_mirror(tmp_path):
    pytest.importorskip("fsspec")

    def mirrored():
        training, options = Training(tmp_path / "out"), {"mirror": tmp_path / "mirror"}
        hook = chainer_ext.SnapshotHook(training, tmp_path / "out", training.objects, **options)
        training.hooks[-1] = training.snapshots = hook
        return training

    mirrored().interrupt(12)
    shutil.rmtree(tmp_path / "out")
    whole = Training(tmp_path / "unbroken")
    expected, resumed = whole.go(), mirrored()
    assert resumed.go() == expected
    assert resumed.ran == whole.ran[13:]


def test_a_plain_loop_that_resets_its_iterator_counts_its_epochs(tmp_path):
    rig.send(tmp_path, "stop at epoch 3")
    for until in (7, None):
        batches = chainer.iterators.SerialIterator(rig.examples(), 4, repeat=False)
        with chainer_ext.Run(tmp_path) as run:
            run.track(batches=batches)
            run.resume()
            while not run.stopped and run.iteration not in (until, 30):
                if next(batches, None) is None:
                    batches.reset()
                    next(batches)
                run.step()
    assert run.iteration == 15


RESHARD = """
import numpy, chainer_ext, chainer, chainermn
comm = chainermn.create_communicator("naive")
data = chainermn.scatter_dataset(numpy.arange(12.0), comm)
batches, weights, seen = chainer.iterators.SerialIterator(data, 1), numpy.zeros(2), []
steps = 3 if comm.size == 2 else 9

def train(x):
    weights[:] += 1
    seen.append(float(x[0]))

if {kind!r} == "plain":
    with chainer_ext.Run("result") as run:
        run.track(weights=weights, batches=batches)
        run.resume(reshard=True)
        while run.iteration < steps:
            train(next(batches))
            run.step()
else:
    class Loop(chainer_ext.PyHookedModelIterator):
        def step_ops(self):
            return lambda model, x: train(x)

    loop = Loop(dict(num_steps=steps), "result", None, dict(train=data, validation=data))
    hook = chainer_ext.SnapshotHook(loop, "result", dict(weights=weights))
    loop.hooks += [chainer_ext.ExpandHook(["train"], 1), hook]
    hook.resume(reshard=True)
    loop.iterate(dict(train=batches))
numpy.savez(f"final.{{comm.size}}.{{comm.rank}}.npz", weights=weights, seen=seen)
"""


@pytest.mark.mpi
@pytest.mark.parametrize("kind", ["plain", "hooked"])
def test_a_loop_goes_on_with_another_number_of_ranks(tmp_path, kind):
    for ranks in (2, 1):
        process = harness.start_script(tmp_path, RESHARD.format(kind=kind), ranks)
        process.wait(0)
    assert "The snapshot of 2 rank(s) goes on with 1" in process.output
    finals = harness.finals(tmp_path)
    assert finals["final.1.0.npz:weights"].tolist() == [9, 9]
    if kind == "plain":
        seen = [x for key, values in finals.items() if key.endswith("seen") for x in values]
        assert sorted(seen) == list(range(12))


@pytest.mark.mpi
def test_a_time_limit_that_one_rank_knows_stops_all(tmp_path):
    source = """
import chainer_ext
from mpi4py import MPI
limit = 0.2 if MPI.COMM_WORLD.rank == 1 else None
with chainer_ext.Run("result", time_limit=limit, exit_code=75) as run:
    run.resume()
    while True:
        run.step()
"""
    harness.start_script(tmp_path, source, 2).wait(75)
    assert rig.listed(tmp_path / "result")[0]["reason"] == "time limit"
