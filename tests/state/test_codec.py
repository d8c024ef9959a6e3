"""Any plain value comes back from the codec with its types, its bits and what it shares."""

import collections
import dataclasses
import datetime
import enum
import json
import struct

import numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from chainer_ext._state import columns
from chainer_ext._state.codec import StateDecoder, StateEncoder

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED GREEN", module=__name__)


@dataclasses.dataclass
class Record:
    left: object
    right: object


def round_trip(value):
    encoder = StateEncoder({}, dict, lambda value, key: None)
    outline = json.loads(json.dumps(encoder.encode(value, "value")))
    encoder.finish()
    assert encoder.pickled == []
    return StateDecoder(encoder.arrays.__getitem__, {}.__getitem__, [Record]).decode(outline)


def described(value, seen):
    kind = type(value)
    if kind in (list, dict, Record, numpy.ndarray, collections.deque, set, bytearray):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, (numpy.ndarray, numpy.generic)):
        return kind, value.dtype, value.shape, value.tobytes(), value.flags.f_contiguous
    if kind is float:
        return kind, struct.pack("d", value) if value == value else "nan"
    if kind in (dict, Record):
        held = value if kind is dict else vars(value)
        return kind, [(key, described(item, seen)) for key, item in held.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return kind, getattr(value, "maxlen", None), [described(item, seen) for item in value]
    return kind, value


ARRAYS = st.builds(
    lambda shape, dtype, order: (
        numpy.arange(numpy.prod(shape)).astype(dtype).reshape(shape, order=order)
    ),
    st.sampled_from([(), (0,), (2,), (2, 3)]),
    st.sampled_from(["f4", ">i2", "?", "U2"]),
    st.sampled_from("CF"),
)
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=2), ARRAYS),
    *(st.binary(max_size=2), st.sampled_from(Colour), st.sets(st.integers(), max_size=2)),
    st.sampled_from([numpy.float16(1), numpy.uint8(2), range(3), datetime.timedelta(1), 2**63]),
    st.builds(bytearray, st.binary(max_size=2)),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3), st.tuples(inner, inner), st.just(())),
        *(st.builds(Pair, inner, inner), st.builds(Record, inner, inner)),
        st.dictionaries(st.sampled_from(["a", "b", 1, None]), inner, max_size=2),
        st.builds(collections.deque, st.lists(inner, max_size=2), st.just(3)),
        inner.map(lambda shared: [shared, shared]),
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(VALUES)
def test_a_value_comes_back(value):
    assert described(round_trip(value), {}) == described(value, {})


@settings(max_examples=40)
@given(st.lists(VALUES, min_size=1, max_size=3), st.integers(1, 3), st.booleans())
def test_a_long_container_comes_back_from_its_columns(kinds, copies, as_dict):
    """Some rows are the same object, and some are copies. One is also held outside."""
    rows = [*kinds, *(round_trip(it) for _ in range(copies) for it in kinds)]
    rows = (rows * columns.SHORTEST)[: columns.SHORTEST + 1]
    value = [rows[0], dict(enumerate(rows)) if as_dict else rows, rows[-1]]
    assert described(round_trip(value), {}) == described(value, {})
