"""Saving and loading between the host and a real CUDA device."""

import io

import chainer
import numpy
import pytest

import job
import rig
from chainer_ext import SnapshotError, load_npz, save_npz
from harness import assert_identical, read_npz

pytestmark = pytest.mark.gpu

CPU, GPU = "@numpy", "@cupy:0"
# Each array spans several pinned chunks, and ends inside one.
VALUES = numpy.arange(3 * 1000 * 1001, dtype="f4").reshape(3, 1000, 1001)
LAYOUTS = {
    "c": lambda xp, dtype: xp.zeros(VALUES.shape, dtype),
    "fortran": lambda xp, dtype: xp.zeros(VALUES.shape, dtype, order="F"),
    "strided": lambda xp, dtype: xp.zeros((3, 2000, 1001), dtype)[:, ::2],
}


@pytest.fixture
def cupy():
    return chainer.get_device(GPU).xp


def adam(device, steps):
    model, device = chainer.links.Classifier(job.Net()), chainer.get_device(device)
    model.to_device(device)
    optimizer = chainer.optimizers.Adam().setup(model)
    for _ in range(steps):
        optimizer.update(model, *chainer.dataset.concat_examples(job.dataset(8, 0)[:], device))
    return optimizer


@pytest.mark.parametrize("steps", [0, 1], ids=["uninitialised", "initialised"])
@pytest.mark.parametrize(("here", "there"), [(GPU, GPU), (GPU, CPU), (CPU, GPU)])
def test_a_model_and_its_optimizer_load_on_any_device_and_train_on(tmp_path, here, there, steps):
    source, target = adam(here, 2), adam(there, steps)
    for saved, loaded in [(source.target, target.target), (source, target)]:
        save_npz(tmp_path / "state", saved)
        assert_identical(read_npz(tmp_path / "state"), rig.arrays_of(saved))
        load_npz(tmp_path / "state", loaded)
        assert_identical(rig.arrays_of(loaded), rig.arrays_of(saved))
    device = chainer.get_device(there)
    assert all(isinstance(param.array, device.xp.ndarray) for param in target.target.params())
    target.update(target.target, *chainer.dataset.concat_examples(job.dataset(8, 0)[:], device))
    assert target.t == 3


@pytest.mark.parametrize("options", [{}, {"background": True}, {"compression": True}], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_saved_and_loads_into_any_other(tmp_path, cupy, layout, options):
    array = LAYOUTS[layout](cupy, "f4")
    array[...] = cupy.asarray(VALUES)
    save_npz(tmp_path / "state", {"a": array}, **options)
    array.fill(0)  # A background save has its copy by now.
    for make in LAYOUTS.values():
        for xp, dtype in [(cupy, "f4"), (cupy, "f8"), (numpy, "f4")]:
            out = make(xp, dtype)
            load_npz(tmp_path / "state", {"a": out})
            assert numpy.array_equal(chainer.cuda.to_cpu(out), VALUES)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f8", "c8"])
def test_dtypes_scalars_and_empty_arrays_survive(tmp_path, cupy, dtype):
    arrays = {str(shape): numpy.ones(shape, dtype) for shape in [(), (0, 3), (5,), (300, 301)]}
    save_npz(tmp_path / "state", {key: cupy.asarray(a) for key, a in arrays.items()})
    outs = {key: cupy.zeros(a.shape, dtype) for key, a in arrays.items()}
    load_npz(tmp_path / "state", outs)
    assert_identical({key: chainer.cuda.to_cpu(out) for key, out in outs.items()}, arrays)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_save_waits_for_the_kernels_that_are_queued(tmp_path, cupy, background, own_stream):
    with cupy.cuda.Stream(non_blocking=True) if own_stream else cupy.cuda.Stream.null:
        array = cupy.zeros(16 << 20, "i4")
        for _ in range(500):
            array += 1
        future = save_npz(tmp_path / "state", {"a": array}, background=background)
    assert future is None or future.result() is None
    assert (read_npz(tmp_path / "state")["a"] == 500).all()


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_gpu_memory_does_not_grow_by_a_copy(tmp_path, cupy, step):
    arrays = {"a": cupy.ones(step * (32 << 20), "f4")[::step]}
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        save_npz(tmp_path / "state", arrays)
        save_npz(tmp_path / "state", arrays, background=True).result()
        load_npz(tmp_path / "state", arrays)
    assert pool.total_bytes() <= 8 << 20


def test_a_misfit_leaves_the_arrays_on_the_device_unchanged(cupy):
    file, outs = io.BytesIO(), {"a": cupy.zeros(VALUES.shape, "f4"), "b": cupy.zeros(2)}
    save_npz(file, {"a": VALUES, "b": numpy.ones(3)})
    with pytest.raises(SnapshotError, match="b has shape"):
        load_npz(io.BytesIO(file.getvalue()), outs)
    assert not outs["a"].any()


def test_arrays_on_every_device_go_into_one_file(tmp_path, cupy):
    arrays = {}
    for number in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(number):
            arrays[str(number)] = cupy.asarray(VALUES) + number
    for background in (False, True):
        save_npz(tmp_path / "state", arrays, background=background)
        loaded = {}
        load_npz(tmp_path / "state", loaded)
        assert_identical(loaded, {key: VALUES + int(key) for key in arrays})
    assert cupy.cuda.Device().id == 0
