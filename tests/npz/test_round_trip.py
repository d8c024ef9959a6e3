"""What we write, NumPy and zipfile read, and the reverse."""

import gzip
import io
import os
import pathlib
import pickle
import struct
import threading
import tracemalloc
import zipfile
import zlib

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from chainer_ext._npz import arrays, zipformat
from chainer_ext._npz.errors import MissingKeyError, SnapshotError
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.slicing import blocks
from chainer_ext._npz.writer import write_npz

FROZEN = pathlib.Path(__file__).parents[1] / "frozen" / "npz"
quick = settings(max_examples=60)
both_ways = pytest.mark.parametrize("compression", [False, True], ids=["stored", "deflated"])

LAYOUTS = {
    "c": lambda a: a,
    "fortran": lambda a: a.copy(order="F"),
    "reversed": lambda a: numpy.flip(numpy.flip(a).copy()) if a.ndim else a,
    "strided": lambda a: numpy.repeat(a, 2, axis=-1)[..., ::2] if a.ndim else a,
}
dtypes = st.one_of(
    st_numpy.scalar_dtypes(),
    st_numpy.unicode_string_dtypes(),
    st_numpy.byte_string_dtypes(),
    st.sampled_from([[("a", "<f4"), ("b", ">i2", (2,))], [("x", [("y", "u1"), ("z", "<U2")])]]),
).map(numpy.dtype)
any_arrays = st.builds(
    lambda array, layout: LAYOUTS[layout](array),
    st_numpy.arrays(dtypes, st_numpy.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sampled_from(sorted(LAYOUTS)),
)
keys = st.text("ab/ :é雪", min_size=1, max_size=6)
states = st.dictionaries(keys, any_arrays, max_size=4)


def same(got, wanted):
    return (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


def written(state, **options):
    file = io.BytesIO()
    write_npz(file, state, **options)
    file.seek(0)
    return file


def noise(*shape):
    return numpy.random.default_rng(0).random(shape, dtype="f4")


def assert_everyone_reads(file, state):
    with Archive(file) as ours, zipfile.ZipFile(file) as plain:
        ours.verify()
        assert plain.testzip() is None
        assert list(ours.members) == list(state)
        for key, array in state.items():
            assert same(ours.read(key), array), key
            assert same(numpy.lib.format.read_array(plain.open(key + ".npy")), array), key


@quick
@given(states, st.booleans())
def test_numpy_loads_whatever_we_write(state, compression):
    file = written(state, compression=compression)
    assert_everyone_reads(file, state)
    file.seek(0)
    with numpy.load(file) as theirs:
        assert theirs.files == list(state)
        assert all(same(theirs[key], array) for key, array in state.items())


@quick
@given(states, st.sampled_from([numpy.savez, numpy.savez_compressed]))
def test_we_load_whatever_numpy_writes(state, savez):
    file = io.BytesIO()
    savez(file, **state)
    assert_everyone_reads(file, state)


@quick
@given(st_numpy.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5), st.integers(0, 40))
def test_blocks_cover_an_array_in_order_within_their_bound(shape, most):
    array = numpy.arange(numpy.prod(shape, dtype=int)).reshape(shape)
    parts = list(blocks(array, most))
    assert [n for part in parts for n in part.flat] == list(array.flat)
    assert all(0 < part.size <= max(most, 1) for part in parts)


@both_ways
@pytest.mark.parametrize("saved_as", LAYOUTS)
def test_a_large_array_goes_from_any_layout_into_any_other(tmp_path, compression, saved_as):
    array = noise(3, 500, 751)
    write_npz(tmp_path / "f", {"a": LAYOUTS[saved_as](array)}, compression=compression)
    assert_everyone_reads(tmp_path / "f", {"a": array})
    with Archive(tmp_path / "f") as archive:
        for layout in LAYOUTS.values():
            for dtype in ("<f4", ">f8"):
                out = layout(numpy.zeros(array.shape, dtype))
                archive.read_many({"a": out})
                assert numpy.array_equal(out, array)


@pytest.mark.parametrize(
    "dtype", ["M8[ms]", ">c16", "<U7", [("a", "<f4"), ("b", "S3")], "?", "V5", "longdouble"]
)
def test_large_arrays_of_unusual_dtypes_survive(dtype):
    array = numpy.frombuffer(b"\1\0\0\0" * 420_000, dtype)
    assert_everyone_reads(written({"a": array}), {"a": array})


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_field_names_may_be_unicode_and_many():
    state = {
        "unicode": numpy.ones(2, [("雪", "f4")]),
        "many": numpy.ones(2, [(f"field{n}", "u1") for n in range(4000)]),
    }
    with Archive(written(state)) as archive:
        assert all(same(archive.read(key), array) for key, array in state.items())
    assert same(numpy.load(written(state))["unicode"], state["unicode"])


def test_keys_that_break_savez_work():
    names = ["file", "allow_pickle", "", "a.npy", "/abs", "dir/", "x" * 5000]
    state = {name: numpy.asarray(n) for n, name in enumerate(names)}
    assert_everyone_reads(written(state), state)
    with pytest.raises(ValueError, match="too long"):
        written({"x" * 70_000: numpy.zeros(1)})


def test_the_same_arrays_give_the_same_bytes_by_every_route(tmp_path):
    state = {"small": noise(5), "large": noise(5 << 20), "none": numpy.asarray(None)}
    write_npz(tmp_path / "f", state)
    assert (tmp_path / "f").read_bytes() == written(state).getvalue()


@pytest.mark.parametrize("name", ["ours_numpy1", "ours_numpy2", "savez_numpy1", "savez_numpy2"])
def test_frozen_files_from_either_numpy_open(name):
    with Archive(FROZEN / f"{name}.npz") as archive:
        archive.verify()
        assert archive.read("l1/W").tolist() == [[0, 1, 2], [3, 4, 5]]
        assert [key for key, member in archive.members.items() if member.is_none] == ["l2/W"]
        assert archive.read("l2/W")[()] is None
        assert archive.read("objects", allow_pickle=True).tolist() == [1.5, "a"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["ours_numpy1", "ours_numpy2"])
def test_this_numpy_unpickles_what_we_wrote_under_either(name):
    with numpy.load(FROZEN / f"{name}.npz", allow_pickle=True) as file:
        assert file["l2/W"].shape == ()
        assert file["l2/W"][()] is None
        assert file["objects"].tolist() == [1.5, "a"]


def test_pickles_name_no_module_that_numpy_1_lacks():
    objects = numpy.array([numpy.float32(1), "text"], object)
    assert b"numpy._core" not in written({"a": objects, "b": numpy.asarray(None)}).getvalue()


@pytest.mark.parametrize("value", [[None], (None,), {}, "None"])
def test_other_objects_are_not_taken_for_none_and_need_permission(value):
    array = numpy.empty((), object)
    array[()] = value
    with Archive(written({"thing": array})) as archive:
        assert not archive.members["thing"].is_none
        assert archive.read("thing", allow_pickle=True)[()] == value
        with pytest.raises(SnapshotError, match=r"thing.*allow_pickle=True"):
            archive.read("thing")


def test_a_large_pickle_survives():
    array = numpy.array([str(n) for n in range(30_000)], object)
    assert len(pickle.dumps(array)) > 128 << 10
    with Archive(written({"a": array})) as archive:
        assert archive.read("a", allow_pickle=True).tolist() == array.tolist()


@both_ways
def test_a_pipe_works_at_both_ends(compression):
    state = {"small": noise(5), "large": noise(300_000)}
    read_end, write_end = os.pipe()

    def produce():
        with open(write_end, "wb", buffering=0) as file:
            write_npz(file, state, compression=compression)

    producer = threading.Thread(target=produce)
    producer.start()
    with open(read_end, "rb") as file, Archive(file) as archive:
        assert all(same(archive.read(key), array) for key, array in state.items())
    producer.join()


@both_ways
def test_a_reader_that_never_sees_the_directory_can_check_every_member(compression):
    state = {
        "small": noise(5),
        "large": noise(300_000),
        "objects": numpy.array(["x" * 200_000, 1], object),
    }
    file = written(state, compression=compression)
    for key, array in state.items():
        _, flags, method, crc, packed, size, named, extra = struct.unpack(
            "<6sHH4xIIIHH", file.read(30)
        )
        assert file.read(named + extra).startswith(f"{key}.npy".encode())
        if method == zipfile.ZIP_STORED:
            assert not flags & zipformat.HAS_DESCRIPTOR
            data = file.read(size)
        else:
            start, inflater = file.tell(), zlib.decompressobj(-15)
            data = inflater.decompress(file.read())
            file.seek(-len(inflater.unused_data), os.SEEK_END)
            length = file.tell() - start
            if flags & zipformat.HAS_DESCRIPTOR:
                crc, packed, size = struct.unpack("<4xIII", file.read(16))
            assert packed == length
        assert (zlib.crc32(data), len(data)) == (crc, size)
        assert numpy.array_equal(numpy.load(io.BytesIO(data), allow_pickle=True), array)
    assert file.read(4) == b"PK\x01\x02"


@both_ways
def test_a_frozen_file_with_sizes_only_after_a_large_members_data_opens(compression):
    with Archive(FROZEN / f"descriptor_{'deflated' if compression else 'stored'}.npz") as archive:
        archive.verify()
        assert same(archive.read("large"), numpy.arange(65_537).astype("u1"))


def test_a_file_that_takes_part_of_each_write_gets_it_all():
    class Reluctant(io.BytesIO):
        def write(self, data):
            return super().write(data[:1000])

    file, state = Reluctant(), {"a": noise(100_000)}
    write_npz(file, state)
    assert_everyone_reads(file, state)


def test_open_files_are_left_open_and_may_hold_something_else_first(tmp_path):
    with open(tmp_path / "f", "w+b") as file:
        file.write(b"preamble")
        write_npz(file, {"a": noise(3)})
        file.seek(8)
        for _ in range(2):
            with Archive(file) as archive:
                assert same(archive.read("a"), noise(3))
        assert same(numpy.load(file)["a"], noise(3))


def test_a_wrapped_file_is_read_through_its_wrapper(tmp_path):
    with gzip.open(tmp_path / "f.gz", "wb") as file:
        write_npz(file, {"a": noise(3)})
    with gzip.open(tmp_path / "f.gz") as file, Archive(file) as archive:
        assert same(archive.read("a"), noise(3))


def test_a_file_edited_with_zipfile_reads_as_numpy_reads_it():
    file, replacement = written({"a": noise(3)}), io.BytesIO()
    numpy.save(replacement, noise(4))
    with zipfile.ZipFile(file, "a") as edited, pytest.warns(UserWarning, match="Duplicate"):
        edited.comment = b"patched"
        edited.writestr("folder/", b"")
        edited.writestr("a.npy", replacement.getvalue())
    with Archive(file) as archive:
        archive.verify()
        assert same(archive.read("a"), noise(4))


def test_a_misfit_changes_no_array():
    first, frozen = numpy.zeros(3, "f4"), numpy.zeros(3, "f4")
    frozen.flags.writeable = False
    with Archive(written({"a": noise(3), "b": noise(3), "c": numpy.asarray(None)})) as archive:
        with pytest.raises(SnapshotError, match=r"b with shape \(3,\), not \(4,\)"):
            archive.read_many({"a": first, "b": numpy.zeros(4)})
        with pytest.raises(ValueError, match="read-only"):
            archive.read_many({"a": first, "b": frozen})
        with pytest.raises(SnapshotError, match="no plain array under c"):
            archive.read_many({"a": first, "c": numpy.zeros(())})
        with pytest.raises(MissingKeyError, match="has no d"):
            archive.read_many({"a": first, "d": first})
    assert not first.any()


def test_one_small_member_is_read_without_touching_the_rest():
    class Counting(io.BytesIO):
        total = 0

        def read(self, length):
            self.total += length
            return super().read(length)

    file = Counting(written({"large": noise(1 << 20), "label": noise(3)}).getvalue())
    with Archive(file) as archive:
        archive.read("label")
    assert 0 < file.total < 2000


@both_ways
@pytest.mark.parametrize("layout", ["c", "strided"])
def test_no_full_size_temporary_is_made(tmp_path, compression, layout):
    array = LAYOUTS[layout](numpy.ones((64, 1 << 18), "f4"))
    tracemalloc.start()
    try:
        write_npz(tmp_path / "f", {"a": array}, compression=compression)
        arrays.digest(array)
        with Archive(tmp_path / "f") as archive:
            archive.read_many({"a": array})
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 4
    finally:
        tracemalloc.stop()


def test_digest_sees_dtype_shape_and_contents_but_not_layout():
    array = noise(600, 700)
    assert len({arrays.digest(layout(array)) for layout in LAYOUTS.values()}) == 1
    changed = array.copy()
    changed[-1, -1] += 1
    others = [array, changed, array.view("i4"), array.view(">f4"), array.reshape(700, 600)]
    others += [numpy.asarray(None), numpy.asarray({}), numpy.zeros(0), numpy.zeros((0, 1))]
    assert len(set(map(arrays.digest, others))) == len(others)


@both_ways
def test_zip64_records_are_read_by_zipfile(monkeypatch, compression):
    monkeypatch.setattr(zipformat, "_LIMIT", 100)
    state = {"a": noise(50), "b": noise(50_000), "c": noise(1)}
    file = written(state, compression=compression)
    assert b"PK\x06\x06" in file.getvalue()
    assert_everyone_reads(file, state)


@pytest.mark.slow
def test_more_than_65535_members():
    file = written({str(n): numpy.asarray(n) for n in range(66_000)})
    with numpy.load(file) as theirs, Archive(file) as ours:
        ours.verify()
        assert len(ours.members) == len(theirs.files) == 66_000
        assert ours.read("65999") == theirs["65999"] == 65_999
