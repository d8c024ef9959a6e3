"""Any bytes give a result or a ``SnapshotError``, quickly and in little memory."""

import contextlib
import io
import json
import shutil
import tracemalloc
import zipfile

import numpy
import pytest
from commands.rig import Run, Weight
from hypothesis import given, settings
from hypothesis import strategies as st

import chainer_ext
from chainer_ext import SnapshotError
from chainer_ext._inspect.comparing import differences
from chainer_ext._npz import npy
from chainer_ext._npz.reader import Archive
from chainer_ext._steering.journal import Journal
from chainer_ext._store.record import RECORD_KEY, Record, read_record
from chainer_ext.cli import main

ARRAYS = {"W": numpy.arange(6.0).reshape(2, 3), "name": numpy.array("abc"), "t": numpy.array(3)}
FIELDS = Record("trainer", 1).to_json()
NOTES = [
    "itr",
    "metrics",
    "elapsed_time",
    "score",
    "file",
    "ranking",
    "branch",
    "ancestors",
    "auto",
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NOTES), inner),
    max_leaves=4,
)
EDITS = st.lists(
    st.tuples(st.integers(0, 10**4), st.integers(0, 4), st.binary(max_size=4)), max_size=3
)


def edited(data, edits):
    data = bytearray(data)
    for position, length, new in edits:
        start = position % (len(data) + 1)
        data[start : start + length] = new
    return bytes(data)


def with_member(source, target, key, text):
    """Copy an npz file, with other text in one member."""
    member = io.BytesIO()
    numpy.save(member, numpy.frombuffer(text, "u1"))
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, member.getvalue() if name == f"{key}.npy" else old.read(name))


@contextlib.contextmanager
def memory_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    run = Run(folder / "run", stop=(3, "iteration"))
    run.write("set lr=0.2\nsnapshot\nuntil iteration 4\nmark 1\nstop at epoch 9")
    run.managed()
    chainer_ext.Snapshotter(folder).save_itr_params(1, {"net": Weight()})
    return folder


@settings(max_examples=300)
@given(st.sampled_from([numpy.savez, numpy.savez_compressed]), EDITS)
def test_an_edited_zip_is_refused_or_gives_the_saved_arrays(save, edits):
    file = io.BytesIO()
    save(file, **ARRAYS)
    with contextlib.suppress(SnapshotError):
        with Archive(io.BytesIO(edited(file.getvalue(), edits))) as archive:
            archive.verify()
            found = {key: archive.read(key).tolist() for key in archive.members}
        assert found == {key: array.tolist() for key, array in ARRAYS.items()}


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(st.sampled_from(["<f4", "<U3", [("a", "i2", 2)]]), EDITS)
def test_an_edited_npy_header_is_refused_or_accounts_for_every_byte(dtype, edits):
    array, file = numpy.ones((2, 3), dtype), io.BytesIO()
    header = edited(npy.build_header(array.dtype, array.shape, False), edits)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.npy", header + array.tobytes())
    file.seek(0)
    with contextlib.suppress(SnapshotError), Archive(file) as archive:
        assert archive.read("a").nbytes == archive.stream("a")[1]


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from([*FIELDS, "notes"]), JSON, min_size=1, max_size=2))
def test_a_record_with_any_values_is_refused_or_can_be_shown(good, tmp_path, changes):
    path, text = tmp_path / "params.npz", json.dumps({**FIELDS, **changes}).encode()
    with_member(good / "params.npz", path, RECORD_KEY, text)
    try:
        with Archive(path) as archive:
            read_record(archive.container)
    except SnapshotError:
        assert main(["verify", str(path)]) == 1
    else:
        assert [main([verb, str(tmp_path)]) for verb in ("ls", "verify", "status")] == [0, 0, 0]


@settings(max_examples=80)
@given(st.data())
def test_a_journal_with_any_values_or_edits_can_still_be_shown(good, tmp_path, data):
    lines = (good / "run/commands.journal").read_bytes().splitlines()
    events = [json.loads(line) for line in lines]
    event = events[data.draw(st.integers(0, len(events) - 1))]
    event[data.draw(st.sampled_from(sorted(set(event) - {"version"})))] = data.draw(JSON)
    text = "".join(json.dumps(event) + "\n" for event in events).encode()
    (tmp_path / "commands.journal").write_bytes(edited(text, data.draw(EDITS)))
    shutil.copy(good / "run/.commands.heartbeat", tmp_path)
    journal = Journal(str(tmp_path / "commands.journal"))
    assert journal.waiting.keys() <= journal.records.keys()
    assert main(["status", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    "text",
    [
        lambda: b"[" * 100_000,
        lambda: b"[" + b"[]," * 10_000_000 + b"[]]",
        lambda: b"[" + b"[]," * 1_000_000 + b"[]]",
        lambda: b'{"format": ' + b"9" * 900_000 + b"}",
        lambda: json.dumps({**FIELDS, "notes": {"a": json.loads("[" * 99 + "]" * 99)}}).encode(),
        lambda: json.dumps({**FIELDS, "iteration": "7"}).encode(),
        lambda: json.dumps({**FIELDS, "time": 1e300}).encode(),
        lambda: json.dumps({**FIELDS, "format": float("inf")}).encode(),
    ],
    ids=[
        "deep",
        "huge",
        "many values",
        "long number",
        "deep notes",
        "text",
        "far time",
        "infinity",
    ],
)
def test_every_reader_refuses_a_bad_record(good, tmp_path, text):
    path = tmp_path / "params.npz"
    with_member(good / "params.npz", path, RECORD_KEY, text())
    readers = [
        lambda: chainer_ext.Snapshotter(tmp_path).load(tmp_path),
        lambda: chainer_ext.load_npz(path, Weight(), "net/"),
        lambda: chainer_ext.Checker(tmp_path)["params"],
        lambda: chainer_ext.Manager("job", Run(tmp_path / "new").trainer).resume(path),
        lambda: list(differences(str(path), str(path))),
    ]
    with memory_under(20 << 20):
        for read in readers:
            with pytest.raises(SnapshotError, match="its record"):
                read()
        assert [main([verb, str(tmp_path)]) for verb in ("ls", "verify", "export")] == [0, 1, 1]


@pytest.mark.parametrize(
    "text", [b"[" * 100_000, b"[1]", b'{"dict": 1}', b" " * 30_000_000], ids=len
)
def test_a_bad_outline_is_refused(good, tmp_path, text):
    with_member(good / "params.npz", tmp_path / "params.npz", "_chainer_ext/params", text)
    with_member(good / "run/trainer_snapshot.npz", tmp_path / "run", "_chainer_ext/state", text)
    with memory_under(20 << 20):
        with pytest.raises(SnapshotError, match="is damaged"):
            chainer_ext.Snapshotter(tmp_path).load(tmp_path)
        with pytest.raises(SnapshotError, match="is damaged"):
            chainer_ext.Manager("job", Run(tmp_path / "new").trainer).resume(tmp_path / "run")


@pytest.mark.parametrize("order", "CF")
def test_diff_needs_less_memory_than_one_array(tmp_path, order, monkeypatch):
    monkeypatch.setattr("chainer_ext._inspect.member_diff._REORDERED_BYTES", 4 << 20)
    array = numpy.arange(2 * 3 * 2**21, dtype="i4").reshape(2, 3, -1)[:, :, :-7].copy()
    chainer_ext.save_npz(tmp_path / "a", {"w": array})
    array[1, 2, -1] += 5
    numpy.savez(tmp_path / "b", w=numpy.asarray(array, order=order))
    with memory_under(array.nbytes * 0.7):
        found = list(differences(str(tmp_path / "a"), str(tmp_path / "b.npz")))
    assert found == [("w", f"1 of {array.size} values differ, by at most 5")]


def test_the_limits_leave_room_for_the_statistics_of_a_large_network(good, tmp_path):
    metrics = {f"main/predictor/res4/b{n}/conv2/W/grad/percentile/3": 1 / 3 for n in range(30_000)}
    text = json.dumps({**FIELDS, "notes": {"metrics": metrics}}).encode()
    with_member(good / "params.npz", tmp_path / "file", RECORD_KEY, text)
    with Archive(tmp_path / "file") as archive:
        assert read_record(archive.container).notes["metrics"] == metrics
