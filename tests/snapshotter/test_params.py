"""What goes into params comes back, with its types, and with no pickle unless there must be one."""

import collections
import pathlib
import shutil
import sys
import threading

import chainer
import chainer.links as L
import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

import harness
import job
import rig
from chainer_ext import SnapshotError, Snapshotter
from chainer_ext._store import record

Point = collections.namedtuple("Point", "x y")

DTYPES = st.one_of(st_numpy.scalar_dtypes(), st_numpy.unicode_string_dtypes(max_len=3))
AWKWARD = ["", "/", "a", "a/b", "b", "0", "file", "allow_pickle", "../x", "a~1", "a\0", "\\"]
OURS = ["_chainer_ext", "record", "params", "_chainer_ext/record", "_chainer_ext/pickle"]
KEYS = st.one_of(
    st.sampled_from(AWKWARD + OURS), st.integers(), st.text(max_size=4), st.none(), st.binary()
)
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
    st_numpy.arrays(DTYPES, st_numpy.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st_numpy.arrays(DTYPES, ()).map(lambda array: array[()]),
    st.frozensets(st.integers(), max_size=1),
)
PARAMS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(st.one_of(KEYS, st.tuples(KEYS, KEYS)), inner, max_size=4),
        st.dictionaries(KEYS, inner, max_size=2).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


def exactly(value):
    if isinstance(value, dict):
        return type(value), [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [exactly(item) for item in value]
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)


def round_trip(folder, params, **options):
    snapshotter = Snapshotter(folder)
    snapshotter.save_itr_params(0, params)
    return snapshotter.load(folder, **options)


def trained(seed):
    numpy.random.seed(seed)
    model = L.Classifier(job.Net())
    optimizer = chainer.optimizers.Adam().setup(model)
    for _ in range(seed):
        optimizer.update(model, *job.dataset(8, seed)._datasets)
    return model, optimizer


@settings(max_examples=100)
@given(params=PARAMS)
def test_nested_params_come_back_equal_and_of_the_same_types(tmp_path, params):
    assert exactly(round_trip(tmp_path, params)) == exactly(params)
    with numpy.load(tmp_path / "params.npz", allow_pickle=False) as file:
        assert not any(file[key].dtype.hasobject for key in file)


def test_keys_that_spell_the_same_path_stay_apart(tmp_path):
    one, two, three, four = (numpy.full(2, n) for n in range(4))
    params = {"a/b": one, "a": {"b": two}, 1: three, "1": four, 10**5000: bytearray(b"x")}
    loaded = round_trip(tmp_path, params)
    assert loaded.pop(10**5000) == params.pop(10**5000)
    assert exactly(loaded) == exactly(params)


def test_numpy_reads_an_array_by_its_path(tmp_path):
    round_trip(tmp_path, {"policy": {"layers": [numpy.arange(3)]}})
    assert numpy.load(tmp_path / "params.npz")["policy/layers/0"].tolist() == [0, 1, 2]


def test_stock_chainer_reads_a_link_an_optimizer_and_a_trainer_by_path(tmp_path):
    (model, optimizer), trainer = trained(2), job.build(tmp_path / "out", epochs=1)
    trainer.run()
    Snapshotter(tmp_path).save_itr_params(0, {"model": model, "o": [optimizer], "t": trainer})
    (other, others), fresh = trained(0), job.build(tmp_path / "out", epochs=1)
    for obj, path in (other, "model/"), (others, "o/0/"), (fresh, "t/"):
        chainer.serializers.load_npz(tmp_path / "params.npz", obj, path=path)
    harness.assert_identical(rig.arrays_of(other), rig.arrays_of(model))
    harness.assert_identical(rig.arrays_of(others), rig.arrays_of(optimizer))
    assert fresh.updater.iteration == 10


def test_load_gives_a_links_arrays_even_where_a_key_of_the_user_collides(tmp_path):
    model, _ = trained(1)
    loaded = round_trip(tmp_path, {"model/predictor/l1/W": numpy.ones(1), "model": model})
    harness.assert_identical(loaded["model"], rig.arrays_of(model))
    assert loaded["model/predictor/l1/W"].tolist() == [1]
    assert numpy.load(tmp_path / "params.npz")["model/predictor/l1/W"].shape == (12, 6)


def test_a_link_with_no_shape_yet_needs_no_pickle(tmp_path):
    assert round_trip(tmp_path, {"model": L.Linear(None, 2)})["model"]["W"] is None


def test_into_restores_in_place(tmp_path):
    (model, optimizer), (other, others) = trained(2), trained(0)
    params = {"algo": {"optimizer": optimizer}, "model": model, "itr": 7}
    loaded = round_trip(tmp_path, params, into={"algo": {"optimizer": others}, "model": other})
    assert loaded == {"algo": {"optimizer": others}, "model": other, "itr": 7}
    harness.assert_identical(rig.arrays_of(other), rig.arrays_of(model))
    harness.assert_identical(rig.arrays_of(others), rig.arrays_of(optimizer))


def test_into_restores_a_trainer(tmp_path):
    trainer, fresh = (job.build(tmp_path / "out", epochs=1) for _ in range(2))
    trainer.run()
    round_trip(tmp_path, trainer, into=fresh)
    assert fresh.updater.iteration == 10


def test_into_changes_nothing_unless_all_of_it_fits(tmp_path):
    params = {"a": L.Linear(2, 2), "b": L.Linear(2, 2), "n": 1}
    fits = L.Linear(2, 2)
    before = rig.arrays_of(fits)
    with pytest.raises(SnapshotError, match="b/W has shape"):
        round_trip(tmp_path, params, into={"a": fits, "b": L.Linear(3, 2)})
    with pytest.raises(SnapshotError, match=r"under 'n'. It has \['a', 'b'\]"):
        round_trip(tmp_path, params, into={"a": fits, "n": fits})
    with pytest.raises(TypeError, match="n is a int"):
        round_trip(tmp_path, params, into={"a": fits, "n": 1})
    harness.assert_identical(rig.arrays_of(fits), before)


@pytest.mark.parametrize(
    "value",
    [Point(1, 2), pathlib.Path("x"), range(3), collections.defaultdict(list), Point, len],
    ids=repr,
)
def test_any_other_object_is_pickled_and_the_error_names_key_and_argument(tmp_path, value):
    params = {"algo": {"env": value}, "itr": 1}
    with pytest.raises(SnapshotError, match=r"'algo/env'.*allow_pickle=True"):
        round_trip(tmp_path, params)
    assert exactly(round_trip(tmp_path, params, allow_pickle=True)) == exactly(params)


def test_lambdas_local_classes_shared_objects_and_cycles_survive(tmp_path):
    class Local:
        pass

    env, algo = Local(), Local()
    algo.env = env
    objects = numpy.array([None, "a"])
    params = {"env": env, "algo": algo, "f": lambda x: x + 1, "objects": objects}
    loaded = round_trip(tmp_path, params, allow_pickle=True)
    assert loaded["algo"].env is loaded["env"] and loaded["f"](1) == 2
    assert loaded["objects"].tolist() == [None, "a"]
    params["self"] = params
    loaded = round_trip(tmp_path, params, allow_pickle=True)
    assert loaded["self"] is loaded


def test_a_refused_pickle_is_not_run(tmp_path):
    class Marks:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(SnapshotError):
        round_trip(tmp_path, [Marks()])
    assert not (tmp_path / "ran").exists()
    round_trip(tmp_path, [Marks()], allow_pickle=True)
    assert (tmp_path / "ran").exists()


def test_what_no_pickle_takes_is_named_and_harms_no_file(tmp_path):
    round_trip(tmp_path, "before")
    with pytest.raises(TypeError, match="at 'a/lock' cannot be saved"):
        round_trip(tmp_path, {"p": Point(1, 2), "a": {"lock": threading.Lock()}})
    assert Snapshotter(tmp_path).load(tmp_path) == "before"


def test_an_array_on_a_faked_gpu_comes_back_on_the_host(tmp_path, monkeypatch):
    from npz import fake_cupy

    from chainer_ext._npz import cuda

    cupy = fake_cupy.make(eager=False)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(cuda, "_streams", {})
    monkeypatch.setattr(cuda, "_spare_chunks", [])
    loaded = round_trip(tmp_path, {"w": cupy.computed(numpy.zeros(3), [1, 2, 3], 1)})
    assert exactly(loaded) == exactly({"w": numpy.array([1.0, 2.0, 3.0])})


def test_the_frozen_sample_opens(tmp_path):
    shutil.copy(harness.FROZEN / "params_v1.npz", tmp_path / "itr_3.npz")
    model = L.Linear(None, 1)
    loaded = Snapshotter(tmp_path).load(tmp_path, 3, into={"model": model}, allow_pickle=True)
    assert loaded.pop("model").W.array.tolist() == [[2, 2]]
    expected = {1: (None, b"x", 0.5), "a/b": numpy.float32(2), "set": {7}, "range": range(3)}
    assert exactly(loaded) == exactly(expected)


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(record, "FORMAT", 2)
        round_trip(tmp_path, {})
    with pytest.raises(SnapshotError, match=r"format 2.*Upgrade"):
        Snapshotter(tmp_path).load(tmp_path)
