"""A damaged or foreign file is named as such, before any array changes or any memory is taken."""

import contextlib
import errno
import io
import os
import pickle
import random
import tracemalloc
import zipfile

import numpy
import pytest

from chainer_ext._npz import members, npy, writer, zipformat
from chainer_ext._npz.errors import DamagedError
from chainer_ext._npz.reader import Archive
from chainer_ext._npz.writer import write_npz

# One flipped bit turns the first name into the second.
STATE = {"é/b": numpy.arange(6, dtype="f4").reshape(2, 3), "é/c": numpy.asarray(None)}


def ours(state=STATE, **options):
    file = io.BytesIO()
    write_npz(file, state, **options)
    return file.getvalue()


def numpys(savez):
    file = io.BytesIO()
    savez(file, **STATE)
    return file.getvalue()


def contents(data):
    """Gives all that the file holds, or None if it is reported as damaged."""
    with contextlib.ExitStack() as stack:
        try:
            archive = stack.enter_context(Archive(io.BytesIO(data)))
            archive.verify()
        except DamagedError:
            return None
        return [(key, held, archive.read(key).tolist()) for key, held in archive.members.items()]


def flipped(data, bit):
    damaged = bytearray(data)
    damaged[bit // 8] ^= 1 << bit % 8
    return damaged


@pytest.fixture(
    params=["stored", "deflated", "streamed", "streamed-deflated", "savez", "savez_compressed"]
)
def data(request, monkeypatch):
    if request.param.startswith("savez"):
        return numpys(getattr(numpy, request.param))
    if request.param.startswith("streamed"):
        # The paths of large members and of ZIP64, on a file small enough to try every bit.
        monkeypatch.setattr(writer, "_SMALL_BYTES", 20)
        monkeypatch.setattr(zipformat, "_LIMIT", 10)
        monkeypatch.setattr(members, "_SMALL_BYTES", 150)
        monkeypatch.setattr(members, "_HEAD_BYTES", 16)
    return ours(compression=request.param.endswith("deflated"))


@pytest.mark.filterwarnings("error")
def test_every_flipped_bit_is_reported_or_changes_nothing(data):
    whole = contents(data)
    assert [key for key, _, _ in whole] == list(STATE)
    for bit in range(len(data) * 8):
        assert contents(flipped(data, bit)) in (None, whole), f"byte {bit // 8}, bit {bit % 8}"


def test_overwritten_and_missing_stretches_are_reported_or_change_nothing(data):
    whole, draw = contents(data), random.Random(0)
    for _ in range(1500):
        damaged, start, length = bytearray(data), draw.randrange(len(data)), draw.randint(1, 40)
        noise = bytes(draw.getrandbits(8) for _ in range(length))
        damaged[start : start + length] = draw.choice([b"", bytes(length), b"\xff" * length, noise])
        assert contents(damaged) in (None, whole), bytes(damaged)


def test_a_file_cut_anywhere_is_called_cut_short(data):
    for length in range(1, len(data)):
        with pytest.raises(DamagedError, match="cut short"):
            Archive(io.BytesIO(data[:length]))


def test_a_cut_file_does_not_pass_for_the_npz_inside_it():
    inner = ours()
    outer = ours({"blob": numpy.frombuffer(inner, "u1")})
    assert contents(outer[: outer.index(inner) + len(inner)]) is None


def test_a_renamed_member_is_damage_and_not_a_missing_key():
    data = ours()
    data = flipped(data, 8 * data.rindex(b"/b.npy"))
    for check in (lambda archive: archive.verify([]), lambda archive: archive.read("é/b")):
        with Archive(io.BytesIO(data)) as archive, pytest.raises(DamagedError):
            check(archive)


@pytest.mark.parametrize("compression", [False, True])
@pytest.mark.parametrize("where", [0.3, 0.6, 0.99])
def test_damage_in_a_large_member_names_file_and_key_and_changes_no_array(
    tmp_path, compression, where
):
    large = numpy.random.default_rng(0).random(2_500_000, dtype="f4")
    data = ours({"fine": numpy.ones(3), "l1/W": large}, compression=compression)
    path = tmp_path / "model.npz"
    path.write_bytes(flipped(data, int(len(data) * 8 * where)))
    targets = {"fine": numpy.zeros(3), "l1/W": numpy.zeros_like(large)}
    with Archive(path) as archive:
        archive.verify(["fine"])
        for load in (lambda: archive.read_many(targets), lambda: archive.read("l1/W")):
            with pytest.raises(DamagedError, match=r"model.npz is damaged \(bad .* in l1/W\)"):
                load()
    assert not any(array.any() for array in targets.values())


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"", r"is damaged \(it is empty\)"),
        (bytes(4096), r"is damaged \(it starts with zeros"),
        (b"\x89HDF\r\n\x1a\n" + bytes(100), "is not an npz file.*HDF5"),
        (npy.build_header(numpy.dtype("u1"), (0,), False), r"is not an npz file.*\.npy"),
        (pickle.dumps({"a": 1}), "is not an npz file.*pickle"),
        (b"[{'loss': 1}]", "is not an npz file$"),
    ],
    ids=["empty", "zeros", "hdf5", "npy", "pickle", "text"],
)
def test_a_foreign_file_is_told_for_what_it_is(tmp_path, start, cause):
    (tmp_path / "thing").write_bytes(start)
    with pytest.raises(DamagedError, match=f"thing {cause}"):
        Archive(tmp_path / "thing")


def zipped(name, data, method=zipfile.ZIP_STORED, claimed_size=None):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr(name, data)
        if claimed_size:
            archive.getinfo(name).file_size = claimed_size
    return file


def test_a_zip_of_other_things_is_not_an_npz_file():
    with pytest.raises(DamagedError, match=r"not an npz file.*archive/data\.pkl"):
        Archive(zipped("archive/data.pkl", b"..."))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip_agrees", [False, True])
@pytest.mark.parametrize("shape", [(1 << 26,), (1 << 40,), (0, 1 << 70), (-1,)])
def test_a_header_that_claims_a_huge_array_takes_no_memory(method, zip_agrees, shape):
    header = npy.build_header(numpy.dtype("u1"), shape, False)
    # Enough that deflate could in principle have packed the smallest claim into it.
    filler = numpy.random.default_rng(0).bytes(100_000)
    file = zipped("a.npy", header + filler, method, zip_agrees and len(header) + shape[0])
    tracemalloc.start()
    try:
        with Archive(file) as archive, pytest.raises(DamagedError):
            archive.read("a")
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_file_that_shrinks_while_it_is_open_is_reported(tmp_path):
    write_npz(tmp_path / "f", {"a": numpy.ones(100_000)})
    with Archive(tmp_path / "f") as archive:
        archive.verify()
        os.truncate(tmp_path / "f", 5000)
        with pytest.raises(DamagedError, match="cut short"):
            archive.read("a")


def test_errors_of_the_disk_stay_os_errors_and_name_the_file(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent"):
        Archive(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        Archive(tmp_path)

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    write_npz(tmp_path / "model", {"a": numpy.ones(2_000_000)})
    monkeypatch.setattr(os, "preadv", fail)
    with Archive(tmp_path / "model") as archive, pytest.raises(OSError, match=r"output.*model"):
        archive.verify()
