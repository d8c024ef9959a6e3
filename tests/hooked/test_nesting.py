"""``walk`` and ``retrieve``."""

import numpy
import pytest

from chainer_ext import retrieve, walk


def test_walk_maps_the_leaves_into_new_containers():
    nest = {"a": [1, {"b": 2}], "c": (3,), "d": []}
    assert walk(nest, lambda leaf: 2 * leaf) == {"a": [2, {"b": 4}], "c": (3, 3), "d": []}
    assert nest == {"a": [1, {"b": 2}], "c": (3,), "d": []}
    assert walk(3, str) == "3"


def test_walk_in_place_keeps_the_containers():
    inner = [1]
    nest = {"a": inner}
    assert walk(nest, str, inplace=True) is nest
    assert nest["a"] is inner and inner == ["1"]


def test_walk_passes_the_path_first():
    nest = {"a": [1, {7: 2}]}
    assert walk(nest, lambda *both: both, pass_key=True) == {"a": [("a/0", 1), {7: ("a/1/7", 2)}]}
    paths = walk(nest, lambda path, leaf: path, pass_key=True, prev_key="top", splitval=".")
    assert paths == {"a": ["top.a.0", {7: "top.a.1.7"}]}


def test_walk_enters_arrays_only_when_asked():
    nest = [numpy.eye(2), numpy.array(5)]
    assert walk(nest, numpy.shape) == [(2, 2), ()]
    assert walk(nest, int, walk_np_arrays=True) == [[[1, 0], [0, 1]], 5]
    walk(nest, lambda leaf: -leaf, inplace=True, walk_np_arrays=True)
    assert nest[0].tolist() == [[-1, 0], [0, -1]]


def test_retrieve_follows_keys_and_indices():
    nest = {"a": [0, {"b": None}, (4, 5)]}
    assert retrieve(nest, "a/1/b") is None
    assert retrieve(nest, "a.-1.0", splitval=".") == 4
    assert retrieve(nest, "a/0", pass_success=True) == (0, True)


def test_retrieve_calls_each_thunk_once_and_keeps_its_result():
    calls = []
    nest = {"train": lambda: calls.append(1) or {"loss": lambda: calls.append(2) or 0.5}}
    assert retrieve(nest, "train/loss") == retrieve(nest, "train/loss") == 0.5
    assert (nest, calls) == ({"train": {"loss": 0.5}}, [1, 2])


def test_retrieve_without_expand_calls_nothing():
    nest = {"train": pytest.fail}
    assert retrieve(nest, "train", expand=False) is pytest.fail
    with pytest.raises(KeyError, match="expand=True"):
        retrieve(nest, "train/loss", expand=False)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("b", r"the top level has the keys \['a'\]"),
        ("a/1", r"'a' has 1 item"),
        ("a/b", r"'a' has 1 item"),
        ("a/0/0", "'a/0' is of type int"),
    ],
)
def test_a_missing_path_raises_unless_there_is_a_default(path, message):
    with pytest.raises(KeyError, match=message):
        retrieve({"a": [1]}, path)
    assert retrieve({"a": [1]}, path, default=0) == 0
    assert retrieve({"a": [1]}, path, default=0, pass_success=True) == (0, False)


def test_a_default_never_hides_an_error_inside_a_thunk():
    with pytest.raises(KeyError, match="typo"):
        retrieve({"train": lambda: retrieve({}, "typo")}, "train/loss", default=0)
