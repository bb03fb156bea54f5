import collections
import dataclasses
import datetime
import enum
import pathlib
import random

import pytest

from farcall.packing.inspection.disjoint import are_disjoint
from farcall.packing.inspection.traversal import traverse

Pair = collections.namedtuple("Pair", "a b")
Colour = enum.Enum("Colour", "RED")


@dataclasses.dataclass
class Row:
    value: object


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    value: object


class Custom:
    def __reduce__(self):
        return Custom, ()


WRAPPERS = [
    Row,
    Slotted,
    lambda x: [x],
    lambda x: (1, x),
    lambda x: {"key": x},
    lambda x: vars(Row(x)),
    lambda x: Pair(x, 1),
    lambda x: collections.deque([x]),
    lambda x: collections.OrderedDict(key=x),
]
CONSTANTS = (
    1,
    "a",
    b"b",
    Colour.RED,
    pathlib.Path("p"),
    datetime.date.min,
    Row,
    len,
    random.choice.__func__,
    (1,),
)


def test_sharing_is_found_at_any_depth_and_only_when_mutable():
    choose = random.Random(1)

    def bury(value):
        for wrap in choose.choices(WRAPPERS, k=choose.randrange(5)):
            value = wrap(value)
        return value

    for _ in range(500):
        shared = choose.choice([[], {}, Row(1), bytearray(1), ([],)])
        rows = [bury(CONSTANTS), bury(CONSTANTS), bury([shared, bury(shared)])]
        assert are_disjoint(rows)
        assert not are_disjoint([*rows, bury(shared)])


def test_cycles():
    first, second = [], []
    first.append(first)
    second.append(second)
    assert are_disjoint([first, second])
    second.append(first)
    assert not are_disjoint([first, second])


@pytest.mark.parametrize("unknown", [Custom(), iter([]), lambda: 1, [].append])
def test_the_unknown_is_not_disjoint(unknown):
    assert not are_disjoint([Row(unknown), 1])


def test_arrays():
    numpy = pytest.importorskip("numpy")
    array, scalar = numpy.zeros(3), numpy.float32(1)
    assert are_disjoint([(array, scalar), (array.copy(), scalar)])
    assert not are_disjoint([[array], Row(array)])
    assert not are_disjoint([numpy.array([None]), 1])


def test_a_traversal_expands_each_object_once_and_goes_to_any_depth():
    shared = []
    top = chain = [shared, shared, 1, "text"]
    for _ in range(5000):
        chain.append(chain := [top])
    expanded = []

    def expand(level):
        expanded.extend(map(id, level))
        return [item for items in level for item in items]

    assert list(traverse([top, top], expand)) == expanded
    assert len(set(expanded)) == len(expanded) == 5002
