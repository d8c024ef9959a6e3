"""A load casts an array only if its numbers fit the new type."""

import chainer
import numpy
import pytest

import chainer_ext


def link(other, numbers, dtype):
    made = chainer.Link()
    made.add_persistent("a", numpy.array([other]))
    made.add_persistent("n", numpy.array(numbers, dtype))
    return made


@pytest.mark.parametrize(
    ("number", "saved", "own"),
    [(7e4, "f4", "f2"), (-129, "i8", "i1"), (2**63, "u8", "i8"), (70000, "i4", "f2")],
)
def test_a_number_that_overflows_is_refused_and_nothing_changes(tmp_path, number, saved, own):
    chainer_ext.save_npz(tmp_path / "a.npz", link(1, [number], saved))
    target = link(0, [0], own)
    with pytest.raises(chainer_ext.SnapshotError, match=r"n has numbers .* too large for"):
        chainer_ext.load_npz(tmp_path / "a.npz", target)
    assert target.a == target.n == 0


def test_numbers_that_fit_or_were_infinite_are_cast(tmp_path):
    chainer_ext.save_npz(tmp_path / "a.npz", link(1, [65504, 1e-30, numpy.inf], "f8"))
    target = link(0, [0, 0, 0], "f2")
    chainer_ext.load_npz(tmp_path / "a.npz", target)
    assert target.n.tolist() == [65504, 0, numpy.inf]
