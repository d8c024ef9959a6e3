"""The order of the CUDA pipeline's copies and waits, against a stand-in for CuPy."""

import contextlib
import io
import sys
import types

import numpy
import pytest
from npz import fake_cupy

import rig
from chainer_ext._chainer import cuda_random
from chainer_ext._npz import arrays, background, cuda, writer
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.writer import write_npz
from chainer_ext._state import codec
from chainer_ext._store import memory
from chainer_ext._store.record import Record

CHUNK = 1024
VALUES = numpy.arange(1, 2311, dtype="f4").reshape(3, 10, 77)
LAYOUTS = {
    "c": lambda dtype: numpy.zeros(VALUES.shape, dtype),
    "fortran": lambda dtype: numpy.zeros(VALUES.shape, dtype, order="F"),
    "strided": lambda dtype: numpy.zeros((3, 20, 77), dtype)[:, ::2],
}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=list(LAYOUTS))


@pytest.fixture(params=[False, True], ids=["lazy", "eager"])
def cupy(request, monkeypatch):
    module = fake_cupy.make(eager=request.param)
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(cuda, "_streams", {})
    monkeypatch.setattr(cuda, "_spare_chunks", [])
    monkeypatch.setattr(cuda, "_CHUNK_BYTES", CHUNK)
    monkeypatch.setattr(writer, "_SMALL_BYTES", 100)
    background.release()
    yield module
    background.release()
    assert max(module.temporaries, default=0) <= CHUNK


def state_on(cupy, layout):
    return {
        "first": cupy.computed(layout("f4"), VALUES, 1),
        "second": cupy.computed(layout("f4"), -VALUES, 0),
        "scalar": cupy.computed(numpy.zeros((), "i8"), 7, 1),
        "empty": cupy.computed(numpy.zeros((0, 2)), 0, 1),
        "host": numpy.arange(20_000),
    }


def assert_is_the_state(got):
    wanted = [VALUES, -VALUES, 7, numpy.zeros((0, 2)), numpy.arange(20_000)]
    assert list(got) == ["first", "second", "scalar", "empty", "host"]
    assert all(map(numpy.array_equal, got.values(), wanted))


@layouts
def test_a_save_has_the_results_of_the_work_queued_on_each_device(cupy, layout):
    file = io.BytesIO()
    write_npz(file, state_on(cupy, layout))
    file.seek(0)
    assert_is_the_state(numpy.load(file))
    assert [(pinned.bytes.size, pinned.device_id) for pinned in cupy.pinned] == [(2 * CHUNK, 1)]


@layouts
def test_a_background_save_is_staged_in_one_reused_pinned_buffer(cupy, layout):
    background.submit({"host": numpy.arange(200_000)}, len)
    for _ in range(2):
        assert_is_the_state(background.submit(state_on(cupy, layout), dict).result())
    assert len(cupy.pinned) == 1


def hold(shared, state):
    copies = shared.copy(state)
    shared.publish(memory.HeldState("", copies, Record("run", 0), ""))
    return copies, memory.read(*shared.descriptors)


@layouts
def test_shared_memory_is_pinned_while_it_is_in_use(cupy, layout):
    with contextlib.closing(memory.SharedMemory()) as shared:
        hold(shared, {"small": cupy.computed(layout("f4"), VALUES, 0)})
        (small,) = cupy.registered.values()
        _, held = hold(shared, {"grown": numpy.ones(200_000), **state_on(cupy, layout)})
        assert held.arrays.pop("grown").all()
        assert_is_the_state(held.arrays)
        assert sum(cupy.registered.values()) > small
    assert not cupy.registered and not cupy.pinned


def test_memory_that_cuda_will_not_pin_gives_way_to_a_private_buffer(cupy):
    def refuse(*args):
        raise RuntimeError("cudaErrorNotSupported")

    cupy.cuda.runtime.hostRegister = refuse
    with contextlib.closing(memory.SharedMemory()) as shared:
        copies, held = hold(shared, state_on(cupy, LAYOUTS["c"]))
    assert_is_the_state(copies)
    assert held is None and len(cupy.pinned) == 1


@layouts
@pytest.mark.parametrize("saved", [VALUES, VALUES.copy(order="F"), VALUES.astype(">f8")])
@pytest.mark.parametrize("compression", [False, True])
def test_a_load_comes_after_queued_work_and_is_complete_on_return(cupy, layout, saved, compression):
    file = io.BytesIO()
    write_npz(file, {"a": saved, "b": numpy.asarray(3.0)}, compression=compression)
    out, scalar = cupy.computed(layout("f4"), -1, 1), cupy.computed(numpy.zeros(()), -1, 0)
    with Archive(file) as archive:
        archive.read_many({"a": out, "b": scalar})
    cupy.finish()
    assert numpy.array_equal(out.memory, VALUES)
    assert scalar.memory == 3
    assert len(cupy.pinned) == 1


@layouts
def test_copies_and_digests_agree_between_host_and_device(cupy, layout):
    array = cupy.computed(layout("f4"), VALUES, 1)
    assert arrays.is_array(array)
    assert arrays.digest(array) == arrays.digest(VALUES)
    arrays.copy_into(array, 2 * VALUES.astype("f8"))
    assert numpy.array_equal(arrays.to_host(array), 2 * VALUES)


def test_the_next_chunk_is_on_its_way_while_the_host_has_this_one(cupy):
    pieces = cuda.download(cupy.computed(LAYOUTS["c"]("f4"), VALUES, 0))
    next(pieces)
    stream = cuda._streams[0]
    assert len(stream.work) == 3  # The wait for the compute stream, and two copies.
    assert stream.eager or stream.done == 2
    pieces.close()
    assert stream.done == 3


def test_a_script_stays_on_the_stream_that_it_chose_with_use(cupy):
    array, file = cupy.computed(LAYOUTS["strided"]("f4"), VALUES, 0), io.BytesIO()
    own = cupy.cuda.Stream().use()
    write_npz(file, {"a": array})
    assert cupy.cuda.get_current_stream() is own
    background.submit({"a": array}, len).result()
    assert cupy.cuda.get_current_stream() is own
    with Archive(file) as archive:
        archive.read_many({"a": array})
    assert cupy.cuda.get_current_stream() is own


def test_with_cupy_and_no_driver_a_run_on_the_cpu_resumes(cupy, tmp_path, monkeypatch):
    assert cuda.device_count() == 2
    cupy.driver_error = "cudaErrorInsufficientDriver"
    cupy.random = types.SimpleNamespace(_generator=types.SimpleNamespace(_random_states={}))
    monkeypatch.setattr(cuda_random, "cuda", types.SimpleNamespace(available=True, cupy=cupy))
    rig.assert_exact(tmp_path, rig.trainer, stops=[3])
    assert codec._to_cuda(VALUES, 0) is VALUES
