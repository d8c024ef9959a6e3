"""``save_npz`` and ``load_npz`` as users call them, beside Chainer's own."""

import collections
import io
import json
import os
import pathlib
import sys
import tempfile
import threading
import tracemalloc

import chainer
import chainer.links as L
import numpy
import pytest
from chainer import serializers as stock
from npz import fake_cupy

import job
import rig
from chainer_ext import SnapshotError, load_npz, save_npz
from chainer_ext._chainer import loading
from chainer_ext._npz import cuda
from chainer_ext._npz.reader import Archive
from harness import assert_identical, read_npz

X = numpy.random.RandomState(0).randn(8, 6).astype("f4")
LABELS = numpy.arange(8, dtype="i4") % 3
both_ways = pytest.mark.parametrize("compression", [False, True], ids=["stored", "deflated"])
# A small object is always copied before a load. A large one is not, and is read on threads.
any_size = pytest.mark.parametrize("hidden", [12, 200_000], ids=["small", "large"])


def saved(obj, save=save_npz, **options):
    file = io.BytesIO()
    save(file, obj, **options)
    file.seek(0)
    return file


def adam(steps, hidden=12):
    """Return an optimizer whose first layer has no shape, nor any rule a state, before a step."""
    optimizer = chainer.optimizers.Adam().setup(L.Classifier(job.Net(hidden)))
    for _ in range(steps):
        optimizer.update(optimizer.target, X, LABELS)
    return optimizer


def linear(size):
    # Drawing every weight of a large layer would take most of these tests' time.
    weights = numpy.arange(6 * size, dtype="f4").reshape(size, 6) + numpy.random.rand()
    return L.Linear(6, size, initialW=weights, initial_bias=numpy.random.rand())


def layers(*sizes):
    return chainer.ChainList(*map(linear, sizes))


def trainer(out, epochs):
    made = job.build(out, epochs=epochs)
    if epochs:
        made.run()
    return made


class Values:
    def __init__(self, **values):
        vars(self).update(values)

    def serialize(self, serializer):
        for name, value in vars(self).items():
            setattr(self, name, serializer(name, value))


@both_ways
@pytest.mark.parametrize("steps", [0, 1], ids=["uninitialised", "initialised"])
@pytest.mark.parametrize("part", [lambda o: o.target, lambda o: o], ids=["link", "optimizer"])
@pytest.mark.parametrize(
    ("save", "load"),
    [(save_npz, load_npz), (save_npz, stock.load_npz), (stock.save_npz, load_npz)],
    ids=["ours", "ours-to-stock", "stock-to-ours"],
)
def test_links_and_optimizers_go_both_ways(tmp_path, save, load, part, steps, compression):
    source, target, path = part(adam(2)), part(adam(steps)), str(tmp_path / "state")
    assert save(path, source, compression) is None
    load(path, target)
    assert_identical(rig.arrays_of(target), rig.arrays_of(source))
    assert os.listdir(tmp_path) == ["state"]


@pytest.mark.parametrize(
    ("save", "load"),
    [(save_npz, load_npz), (save_npz, stock.load_npz), (stock.save_npz, load_npz)],
    ids=["ours", "ours-to-stock", "stock-to-ours"],
)
def test_trainers_go_both_ways(tmp_path, save, load):
    source, target, reference = (trainer(tmp_path, epochs) for epochs in (1, 0, 0))
    load(saved(source, save), target)
    stock.load_npz(saved(source, stock.save_npz), reference)
    assert target.updater.iteration == 10
    assert_identical(rig.arrays_of(target.updater), rig.arrays_of(source.updater))
    assert_identical(job.fingerprint(target), job.fingerprint(reference))


def test_the_file_holds_what_chainers_holds(tmp_path):
    updater = trainer(tmp_path, 1).updater
    assert_identical(read_npz(saved(updater)), read_npz(saved(updater, stock.save_npz)))


def test_a_trainer_that_has_not_run_is_saved_and_loaded(tmp_path):
    target = job.build(tmp_path, epochs=1)
    load_npz(saved(job.build(tmp_path)), target)
    target.run()
    assert target.updater.iteration == 10


def test_an_uninitialised_parameter_stays_so_and_needs_no_pickle():
    for save, load in [(save_npz, stock.load_npz), (stock.save_npz, load_npz)]:
        source, target = job.Net(), job.Net()
        load(saved(source, save), target)
        assert target.l1.W.array is None
        assert_identical(rig.arrays_of(target), rig.arrays_of(source))


@any_size
def test_a_load_fills_the_objects_own_arrays(hidden):
    source, target = layers(hidden, 3, hidden), layers(hidden, 3, hidden)
    before = [param.array for param in target.params()]
    load_npz(saved(source), target)
    assert all(param.array is array for param, array in zip(target.params(), before))
    assert_identical(rig.arrays_of(target), rig.arrays_of(source))


def test_a_load_casts_to_the_dtype_that_the_link_has():
    source = layers(4)
    with chainer.using_config("dtype", numpy.float16):
        target = layers(4)
    load_npz(saved(source), target)
    assert_identical(
        rig.arrays_of(target), {key: a.astype("f2") for key, a in rig.arrays_of(source).items()}
    )


@pytest.mark.parametrize("kind", [str, os.fsencode, pathlib.Path])
@pytest.mark.parametrize("background", [False, True])
def test_any_kind_of_path_works_and_gets_no_suffix(tmp_path, kind, background):
    source, target = layers(2), layers(2)
    save_npz(kind(tmp_path / "model"), source, background=background)
    load_npz(kind(tmp_path / "model"), target)
    assert_identical(rig.arrays_of(target), rig.arrays_of(source))
    assert os.listdir(tmp_path) == ["model"]


def test_open_files_work_and_are_left_open(tmp_path):
    source, target = layers(2), layers(2)
    with open(tmp_path / "model", "wb") as file:
        save_npz(file, source)
        assert not file.closed
        with open(tmp_path / "model", "rb") as again:
            load_npz(again, target)
            assert not again.closed
    assert_identical(rig.arrays_of(target), rig.arrays_of(source))


def test_it_serves_as_the_savefun_of_chainers_snapshot(tmp_path):
    source, target = job.build(tmp_path, epochs=1), job.build(tmp_path)
    source.extend(chainer.training.extensions.snapshot(savefun=save_npz))
    source.run()
    load_npz(tmp_path / "snapshot_iter_10", target)
    assert_identical(rig.arrays_of(target.updater), rig.arrays_of(source.updater))


def test_an_empty_dict_receives_all_and_a_filled_one_is_loaded_in_place():
    source = {"file": X, "a/b": LABELS, "a/none": None, "step": 3, "W": chainer.Variable(X)}
    everything, part, out = {}, {}, numpy.zeros_like(X)
    filled = {"file": out, "step": 0}
    load_npz(saved(source), everything)
    load_npz(saved(source), part, "a/", ignore_names="a/none")
    load_npz(saved(source), filled)
    wanted = {**source, "W": X}
    assert_identical(
        {key: numpy.asarray(value) for key, value in everything.items()},
        {key: numpy.asarray(value) for key, value in wanted.items()},
    )
    assert_identical(part, {"b": LABELS})
    assert filled["file"] is out
    assert numpy.array_equal(out, X)
    assert (type(filled["step"]), filled["step"]) == (int, 3)


def test_a_dict_of_parameters_is_loaded_in_place():
    source, target = layers(2), layers(2)
    load_npz(saved(dict(source.namedparams())), dict(target.namedparams()))
    assert_identical(rig.arrays_of(target), rig.arrays_of(source))


def test_plain_values_come_back_as_their_own_types():
    source = Values(n=2**40, x=0.1, yes=True, text="naïve", items=[1, 2], single=numpy.float32(2))
    target = Values(n=0, x=0.0, yes=False, text="", items=[], single=numpy.float32(0))
    load_npz(saved(source), target)
    assert repr(vars(target)) == repr(vars(source))


@pytest.mark.parametrize(
    "items", [[X[0], X[1]], [X[0].astype("f8")], (LABELS,), [numpy.float32(0.1)], []], ids=repr
)
def test_a_list_of_arrays_comes_back_as_in_chainer(items):
    ours, theirs = Values(items=type(items)()), Values(items=type(items)())
    load_npz(saved(Values(items=items)), ours)
    stock.load_npz(saved(Values(items=items)), theirs)
    assert repr(ours.items) == repr(theirs.items) == repr(items)


def test_a_list_of_lists_stays_one():
    target = Values(items=[[0, 0]])
    load_npz(saved(Values(items=[[1, 2], [3, 4]])), target)
    assert repr(target.items) == "[[1, 2], [3, 4]]"


@pytest.mark.parametrize(
    "items", [[X[0].astype("f8")], [numpy.float32(0.1)], [[0.5, 2.0]], [1, 2]], ids=repr
)
def test_an_exact_load_gives_a_list_the_items_that_were_saved(items):
    target = Values(items=[])
    with Archive(saved(Values(items=items))) as archive:
        loading.Loader(archive, scalar_types=loading.scalar_types({"items": items})).load(target)
    assert repr(target.items) == repr(items)


def test_a_list_of_cupy_arrays_is_saved_as_in_chainer(monkeypatch):
    cupy = fake_cupy.make(eager=False)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(cuda, "_streams", {})
    monkeypatch.setattr(cuda, "_spare_chunks", [])
    rows = [cupy.computed(numpy.zeros_like(row), row, 1) for row in X]
    assert_identical(read_npz(saved(Values(rows=rows))), {"rows": X})


@pytest.mark.skipif(numpy.__version__ < "2", reason="NumPy 1 has no StringDType")
@pytest.mark.filterwarnings("ignore:Custom dtypes")
def test_strings_of_any_length_load_in_place():
    source, out = numpy.array(["a", "b" * 99], "T"), numpy.zeros(2, "T")
    load_npz(saved({"x": source}), {"x": out}, allow_pickle=True)
    assert out.tolist() == source.tolist()


def test_any_mutable_mapping_is_a_dict():
    target = collections.UserDict()
    load_npz(saved(collections.UserDict(x=X)), target)
    assert_identical(dict(target), {"x": X})


@pytest.mark.parametrize(
    "options",
    [{"strict": False}, {"ignore_names": lambda key: key.startswith("extension")}],
    ids=["strict", "ignore_names"],
)
def test_a_log_report_that_is_left_out_keeps_what_it_has(tmp_path, options):
    source, target = trainer(tmp_path, 1), job.build(tmp_path)
    report = chainer.training.extensions.LogReport()
    report.log.append({"loss": 1.0})
    report._summary.add({"loss": 3.0})
    target.extend(report, name="added")
    load_npz(saved(source), target, **options)
    assert_identical(rig.arrays_of(target.updater), rig.arrays_of(source.updater))
    assert (report.log, report._summary.compute_mean()) == ([{"loss": 1.0}], {"loss": 3.0})


@any_size
def test_path_strict_and_ignore_names_work_as_in_chainer(hidden):
    source = chainer.ChainList(layers(hidden, hidden))
    for options in [
        {"strict": False},
        {"ignore_names": lambda key: key.startswith(("0/0/", "0/2/"))},
        {"ignore_names": ["0/1/W", lambda key: "/2/" in key]},
        {"ignore_names": "0/1/W", "strict": False},
    ]:
        ours = layers(hidden, hidden, 2)
        theirs = ours.copy("copy")
        load_npz(saved(source), ours, "0/", **options)
        stock.load_npz(saved(source), theirs, "0/", **options)
        assert_identical(rig.arrays_of(ours), rig.arrays_of(theirs))


@any_size
def test_a_serialize_method_sees_what_it_has_loaded_and_may_leave_things_out(hidden):
    class Own(chainer.ChainList):
        def serialize(self, serializer):
            self[0].serialize(serializer["0"])
            self.seen = self[0].W.array.copy()
            if isinstance(serializer, chainer.Serializer):
                self[1].serialize(serializer["1"])

    source, target = (Own(linear(hidden), linear(hidden)) for _ in range(2))
    left_out = rig.arrays_of(target[1])
    load_npz(saved(source), target)
    assert numpy.array_equal(target.seen, source[0].W.array)
    assert_identical(rig.arrays_of(target[1]), left_out)


def test_a_read_only_array_is_an_error_that_changes_nothing():
    target = layers(200_000, 2)
    target[1].b.array.flags.writeable = False
    before = rig.arrays_of(target)
    with pytest.raises(ValueError, match=r"1/b .* read-only"):
        load_npz(saved(layers(200_000, 2)), target)
    assert_identical(rig.arrays_of(target), before)


def test_of_two_keys_for_one_array_the_later_wins_as_in_chainer():
    source, target = layers(200_000, 200_000), layers(200_000, 200_000)
    target[1].W.array = target[0].W.array
    load_npz(saved(source), target)
    assert numpy.array_equal(target[0].W.array, source[1].W.array)


def test_a_background_save_returns_with_the_state_copied_and_the_file_unwritten():
    go = threading.Event()

    class Held(io.BytesIO):
        def write(self, data):
            assert go.wait(60)
            return super().write(data)

    model, file = layers(20_000, 2), Held()
    before = rig.arrays_of(model)
    future = save_npz(file, model, background=True)
    for param in model.params():
        param.array += 1
    assert not future.done()
    go.set()
    assert future.result() is None
    assert_identical(read_npz(io.BytesIO(file.getvalue())), before)


@pytest.mark.parametrize("name", ["model", b"model"])
def test_a_background_save_lands_in_the_folder_that_was_current(tmp_path, monkeypatch, name):
    moved, realpath = threading.Event(), os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path: moved.wait(60) and realpath(path))
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    future = save_npz(name, {"x": X}, background=True)
    monkeypatch.chdir("other")
    moved.set()
    future.result()
    assert (tmp_path / "model").exists()


@pytest.mark.parametrize("background", [False, True])
def test_a_path_means_what_it_means_to_open(tmp_path, background):
    (tmp_path / "far/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("far/inner")
    save_npz(tmp_path / "link/../model", {"x": X}, background=background)
    load_npz(tmp_path / "far/model", {})


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_path_of_a_descriptor_reaches_a_file_that_has_no_name(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        save_npz(f"/dev/fd/{file.fileno()}", {"x": X})
        assert_identical(read_npz(file), {"x": X})
    assert not os.listdir(tmp_path)


def test_a_full_pipe_that_does_not_block_is_an_error():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with open(reading, "rb"), open(writing, "wb", buffering=0) as file:  # noqa: SIM117
        with pytest.raises(BlockingIOError, match="blocking mode"):
            save_npz(file, {"x": numpy.zeros(1 << 20)})


def test_a_background_error_is_in_the_future(tmp_path):
    error = save_npz(tmp_path / "missing/model", layers(2), background=True).exception()
    assert isinstance(error, FileNotFoundError)
    assert error.filename == str(tmp_path / "missing/model")


@any_size
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"2/W": numpy.zeros((3, 7), "f4")}, r"2/W has shape \(3, 7\) in the file and \(3, 6\)"),
        ({"2/b": numpy.zeros(1, "f4")}, r"2/b has shape \(1,\)"),  # Chainer would broadcast it.
        ({"2/b": numpy.zeros(3, "c8")}, "2/b has dtype complex64 in the file and float32"),
        ({"2/b": numpy.array([{}, {}, {}])}, "2/b has dtype object"),
        ({"2/b": ...}, "it has no 2/b.*strict=False"),
    ],
    ids=["shape", "broadcast", "dtype", "objects", "missing"],
)
def test_a_misfit_names_file_and_cause_and_changes_nothing(tmp_path, hidden, change, cause):
    arrays = {**rig.arrays_of(layers(hidden, 4, 3)), **change}
    save_npz(tmp_path / "model", {key: a for key, a in arrays.items() if a is not ...})
    target = chainer.ChainList(linear(hidden), L.Linear(None, 4), linear(3))
    before, generator = rig.arrays_of(target), numpy.random.get_state()[1:3]
    with pytest.raises(SnapshotError, match=f"{tmp_path / 'model'} does not fit: {cause}"):
        load_npz(tmp_path / "model", target)
    assert_identical(rig.arrays_of(target), before)
    assert all(map(numpy.array_equal, numpy.random.get_state()[1:3], generator))


def test_a_missing_key_is_a_key_error_that_suggests_the_path(tmp_path):
    source = trainer(tmp_path, 1)
    with pytest.raises(KeyError, match="pass path='updater/model:main/predictor/'"):
        load_npz(saved(source), job.Net())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("other", ["kind", "width"])
def test_another_optimizers_state_is_refused_and_changes_nothing(steps, other):
    source, target = adam(2, hidden=5), adam(steps)
    if other == "kind":
        source = chainer.optimizers.MomentumSGD().setup(L.Classifier(job.Net()))
        source.update(source.target, X, LABELS)
    before = rig.arrays_of(target)
    with pytest.raises(SnapshotError, match="does not fit"):
        load_npz(saved(source), target)
    assert_identical(rig.arrays_of(target), before)


def test_a_trainer_is_unchanged_by_a_misfit_in_its_last_extension(tmp_path):
    source, target = trainer(tmp_path, 1), job.build(tmp_path)
    target.extend(Values(count=1), name="added", trigger=(1, "epoch"))
    before = rig.arrays_of(target.updater), job.fingerprint(target)
    with pytest.raises(SnapshotError, match="no extensions/added/count"):
        load_npz(saved(source), target)
    assert_identical(rig.arrays_of(target.updater), before[0])
    assert_identical(job.fingerprint(target), before[1])


@any_size
def test_a_serialize_method_that_refuses_the_file_changes_nothing(hidden):
    class Versioned(chainer.ChainList):
        def serialize(self, serializer):
            super().serialize(serializer)
            if serializer("version", self.version) != self.version:
                raise RuntimeError("another version")

    source, target = (Versioned(linear(hidden)) for _ in range(2))
    source.version, target.version = 1, 2
    before = rig.arrays_of(target)
    with pytest.raises(RuntimeError, match="another version"):
        load_npz(saved(source), target)
    assert_identical(rig.arrays_of(target), before)


@pytest.mark.parametrize(
    ("value", "present"),
    [
        (numpy.array(["abcdef"]), numpy.zeros(1, "U2")),
        (numpy.array([b"abcdef"]), numpy.zeros(1, "S2")),
        (numpy.array([123456]), numpy.zeros(1, "U2")),
        (numpy.ones(1, [("a", "i4"), ("b", "i4")]), numpy.zeros(1, [("b", "i4"), ("a", "i4")])),
        ("False", False),
        ("abc", []),
        (b"abc", ""),
        (X, ""),
    ],
    ids=["text", "bytes", "digits", "fields", "bool", "list", "str", "array"],
)
def test_a_cast_that_would_garble_the_value_is_refused(value, present):
    with pytest.raises(SnapshotError, match="does not fit: x "):
        load_npz(saved({"x": value}), {"x": present})


@pytest.mark.parametrize("in_trainer", [False, True], ids=["link", "trainer"])
@pytest.mark.parametrize(
    ("initializer", "weights"),
    [
        pytest.param(numpy.ones((3, 4), "f4"), X[:3], id="array"),
        pytest.param(chainer.initializers.Identity(), X[:3], id="identity"),
        pytest.param(lambda array: array.reshape(3, 4).fill(1), X[:3], id="own"),
        pytest.param(None, X[0], id="vector"),
        pytest.param(None, X[:3] * 1j, id="complex"),
        pytest.param(None, [["a"]], id="text"),
    ],
)
def test_an_uninitialised_parameter_that_cannot_take_the_file_changes_nothing(
    tmp_path, initializer, weights, in_trainer
):
    def holding(model):
        batches = chainer.iterators.SerialIterator([0], 1, shuffle=False)
        updater = chainer.training.StandardUpdater(batches, chainer.optimizers.SGD().setup(model))
        return chainer.training.Trainer(updater) if in_trainer else model

    key = "updater/model:main/" * in_trainer + "1/W"
    arrays = read_npz(saved(holding(layers(200_000, 3))))
    save_npz(tmp_path / "other.npz", {**arrays, key: weights})
    model = chainer.ChainList(linear(200_000), L.Linear(None, 3, initialW=initializer))
    before = rig.arrays_of(model)
    with pytest.raises(SnapshotError, match=rf"other\.npz does not fit: {key} has"):
        load_npz(tmp_path / "other.npz", holding(model))
    assert_identical(rig.arrays_of(model), before)


def test_a_key_that_damage_has_moved_out_of_the_path_is_not_just_missing():
    head, _, tail = saved({"a/x": 1, "a/y": 2}).getvalue().rpartition(b"a/y")
    with pytest.raises(SnapshotError, match="is damaged"):
        load_npz(io.BytesIO(head + b"c/y" + tail), {}, "a/")


def test_a_dict_is_unchanged_by_a_misfit():
    target = {"x": numpy.zeros_like(X), "n": 1, "step": 0}
    with pytest.raises(SnapshotError, match=r"step is float64 .* and int here"):
        load_npz(saved({"x": X, "n": 2, "step": 0.5}), target)
    assert (target["x"].any(), target["n"], target["step"]) == (False, 1, 0)


@any_size
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-1000] + b"\xff\xff" + data[-998:], r"is damaged \(bad CRC in 1/[Wb]"),
        (lambda data: data[: len(data) // 2], r"is damaged \(cut short"),
        (lambda data: b"", r"is damaged \(it is empty"),
        (lambda data: b"\x89HDF\r\n" + data[:99], "is not an npz file.*load_hdf5"),
    ],
    ids=["overwritten", "cut", "empty", "foreign"],
)
def test_a_damaged_file_names_itself_and_changes_nothing(tmp_path, hidden, spoil, cause):
    path, target = tmp_path / "model", layers(hidden, 1000)
    path.write_bytes(spoil(saved(layers(hidden, 1000)).getvalue()))
    before = rig.arrays_of(target)
    with pytest.raises(SnapshotError, match=f"{path} {cause}"):
        load_npz(path, target)
    assert_identical(rig.arrays_of(target), before)


def test_a_newer_snapshot_format_is_refused():
    record = numpy.frombuffer(json.dumps({"format": 99}).encode(), "u1")
    with pytest.raises(SnapshotError, match=r"format 99.*Upgrade"):
        load_npz(saved({"_chainer_ext/record": record}), {})


def test_pickles_are_run_only_with_permission():
    file, target = saved(Values(n=2, config={"a": 1})), Values(n=1, config={})
    with pytest.raises(SnapshotError, match="allow_pickle=True"):
        load_npz(file, target)
    assert vars(target) == {"n": 1, "config": {}}
    load_npz(file, target, allow_pickle=True)
    assert vars(target) == {"n": 2, "config": {"a": 1}}


def test_a_failed_save_keeps_the_old_file(tmp_path):
    save_npz(tmp_path / "model", {"x": X})
    with pytest.raises(TypeError, match="pickle"):
        save_npz(tmp_path / "model", {"x": -X, "lock": threading.Lock()})
    assert_identical(read_npz(tmp_path / "model"), {"x": X})
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: save_npz(layers(1), "model"), TypeError, "The file comes first"),
        (lambda: load_npz(layers(1), "model"), TypeError, "The file comes first"),
        (lambda: save_npz(None, {}), TypeError, "a path or an open binary file"),
        (lambda: save_npz(None, {}, background=True), TypeError, "a path or an open binary file"),
        (lambda: save_npz(io.StringIO(), {}), TypeError, "open it with 'wb'"),
        (lambda: load_npz(io.StringIO(), {}), TypeError, "open it with 'rb'"),
        (lambda: save_npz(io.BytesIO(), {1: X}), TypeError, "keys of an npz file are text"),
        (lambda: save_npz(io.BytesIO(), {"a\0b": X}), ValueError, "cannot be a key"),
        (lambda: save_npz(io.BytesIO(), {"model": layers(1)}), TypeError, "own file"),
        (lambda: load_npz(saved({}), {}, ignore_names=3), ValueError, "ignore_names must be"),
        (lambda: load_npz(saved({"a/x": X}), {}, "b/"), SnapshotError, "no key under 'b/'"),
    ],
)
def test_a_wrong_argument_is_explained(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_neither_call_copies_a_large_model(tmp_path):
    source, target = layers(10**6, 2), layers(10**6, 3)
    tracemalloc.start()
    try:
        save_npz(tmp_path / "model", source)
        load_npz(tmp_path / "model", target, ignore_names=["1/W", "1/b"])
        assert tracemalloc.get_traced_memory()[1] < source[0].W.array.nbytes / 4
    finally:
        tracemalloc.stop()
    assert_identical(rig.arrays_of(target[0]), rig.arrays_of(source[0]))


@pytest.mark.long
def test_a_member_and_a_file_over_4_gib(tmp_path):
    class Sparse(io.FileIO):
        """Leaves holes for zeros, so that the file takes next to no disk."""

        def write(self, data):
            if numpy.frombuffer(data, "u1").max():
                return super().write(data)
            self.seek(len(data), os.SEEK_CUR)
            return len(data)

    # Pages that are only read take no memory.
    huge, last = numpy.zeros((4097, 1 << 20), "u1"), numpy.zeros(1 << 20, "u1")
    huge[-1, -1] = 7
    # Each row lands on the same memory, so the last one stays.
    rows = numpy.lib.stride_tricks.as_strided(last, huge.shape, (0, 1))
    path, target = tmp_path / "huge.npz", {"huge": rows, "after": numpy.zeros_like(X)}
    with Sparse(path, "w") as file:
        save_npz(file, {"huge": huge, "after": X})
    assert path.stat().st_size > 1 << 32
    load_npz(path, target)
    assert last[-1] == 7
    assert numpy.array_equal(target["after"], X)
    with numpy.load(path) as file:
        assert numpy.array_equal(file["after"], X)
        assert file.zip.getinfo("huge.npy").file_size == huge.size + 128
    path.unlink()


def test_a_load_that_restores_nothing_warns_and_names_the_path(tmp_path, caplog):
    save_npz(tmp_path / "file", chainer.links.Classifier(chainer.links.Linear(2, 2)))
    load_npz(tmp_path / "file", chainer.links.Linear(2, 2), "predictor/", strict=False)
    assert not caplog.text
    load_npz(tmp_path / "file", chainer.links.Linear(2, 2), strict=False)
    assert "Nothing was loaded" in caplog.text
    assert "Pass path='predictor/'" in caplog.text


def test_an_ignored_name_that_matches_nothing_warns(tmp_path, caplog):
    save_npz(tmp_path / "file", chainer.Chain(old=chainer.links.Linear(2, 2)))
    model = chainer.Chain(old=chainer.links.Linear(2, 2), new=chainer.links.Linear(2, 2))
    load_npz(tmp_path / "file", model, ignore_names=["old/b", "new/W", "new/b"])
    assert not caplog.text
    load_npz(tmp_path / "file", model, strict=False, ignore_names="old")
    assert "'old', which matches no key" in caplog.text
    assert "such as 'old/" in caplog.text
