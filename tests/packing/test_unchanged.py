import sys
import types

import pytest

import farcall
from farcall.packing.inspection.unchanged import watch

SOURCE = """
import abc, dataclasses, enum, functools, json, pathlib, typing
K, TABLE, EMPTY, PATH = 1, {"a": [1], "b": []}, [], pathlib.Path("x")
class Colour(enum.Enum):
    RED = 1
class Base(abc.ABC):
    limit = 1
class Pair(typing.NamedTuple):
    a: int
@dataclasses.dataclass
class Row(Base):
    a: typing.Optional[Pair] = None
    b: list[int] = dataclasses.field(default_factory=list)
    def method(self): return helper()
    @property
    def size(self): return LATER
class Slotted:
    __slots__ = ("a", "b")
class Other: pass
def helper(x=1, *, y=2): return K, TABLE, EMPTY, PATH, json, Colour
def outer():
    cell = 1
    def inner(): return cell, row, slotted
    return inner
row, slotted, inner = Row(), Slotted(), outer()
task = functools.partial(row.method, inner, key=1)
"""


@pytest.fixture
def space():
    module = types.ModuleType("__main__")
    exec(SOURCE, vars(module))
    return vars(module)


@pytest.mark.parametrize(
    "change",
    [
        "K = 1.0",
        "K = True",
        "del K",
        "LATER = 1",
        "TABLE['a'].append(1)",
        "TABLE['b'].append(TABLE['a'].pop())",
        "TABLE['c'] = TABLE.pop('b')",
        "EMPTY.append(0)",
        "helper.__code__ = outer.__code__",
        "helper.__defaults__ = (2,)",
        "helper.__kwdefaults__['y'] = 3",
        "helper.tag = 1",
        "helper.__name__ = 'other'",
        "helper = outer",
        "inner.__closure__[0].cell_contents = 2",
        "del inner.__closure__[0].cell_contents",
        "Base.limit = 2",
        "Base.register(Other)",
        "Row.extra = 1",
        "Row.__qualname__ = 'Renamed'",
        "Pair.extra = 1",
        "Colour.RED.note = 1",
        "row.a = 1",
        "row.b.append(1)",
        "row.__dict__ = {}",
        "row.__class__ = type('Other', (Row,), {})",
        "slotted.b = 1",
        "task.keywords['key'] = 2",
    ],
)
def test_every_change_is_seen(space, change):
    is_unchanged = watch(space["task"])
    exec("UNUSED = 1; Other.limit = 3; Row(1)", space)
    assert is_unchanged()
    exec(change, space)
    assert not is_unchanged()


@pytest.mark.parametrize("value", [bytearray(1), iter([1]), [bytearray()] * 100, types.ModuleType("dynamic")])
def test_what_cannot_be_checked_gives_none(value):
    assert watch(lambda: value) is None


@pytest.mark.parametrize(
    "change",
    [
        "TABLE[7] = 7.0",
        "TABLE[7] = TABLE.pop(7)",
        "ITEMS[500] = True",
        "ITEMS.pop()",
        "ROWS[3]['values'].append(1)",
        "ROWS[3]['other'] = ROWS[3].pop('values')",
        "ROWS[4]['pair'][0].append(ROWS[4]['values'].pop())",
        "ROWS[5]['row'].a = 1",
    ],
)
def test_every_change_within_large_containers_is_seen(space, change):
    exec("TABLE, ITEMS = {n: n for n in range(10_000)}, [1] * 10_000", space)
    exec("ROWS = [{'pair': ([],), 'row': row, 'values': [n]} for n in range(10_000)]", space)
    is_unchanged = watch(eval("lambda: (TABLE, ITEMS, ROWS)", space))
    assert is_unchanged()
    exec(change, space)
    assert not is_unchanged()


@pytest.mark.parametrize("size", [4, 20_000])
@pytest.mark.parametrize(
    "change",
    [
        "ARRAY[3] = -0.0",
        "ARRAY.base[0] = 1",
        "ARRAY.shape = 2, -1",
        "ARRAY.dtype = 'int64'",
        "ARRAY.flags.writeable = False",
        "TIMES[1] = 5",
        "LISTS.default_factory = set",
        "LISTS['absent']",
        "LISTS[1].append(0)",
        "COUNTS.update([1])",
        "ORDERED.move_to_end(0)",
    ],
)
def test_every_change_to_an_array_or_a_collection_is_seen(space, size, change):
    exec(f"import collections as c, numpy as np\nkeys = range({min(size, 100)})", space)
    exec(f"ARRAY, TIMES = np.zeros({size} + 1)[:-1], np.zeros(2 * {size}, 'M8[s]')[::-1]", space)
    exec("LISTS, COUNTS = c.defaultdict(list, {key: [] for key in keys}), c.Counter(keys)", space)
    exec("ORDERED = c.OrderedDict.fromkeys(keys)", space)
    is_unchanged = watch(eval("lambda: (ARRAY, TIMES, LISTS, COUNTS, ORDERED)", space))
    assert is_unchanged()
    exec(change, space)
    assert not is_unchanged()


def test_state_behind_custom_pickling_gives_none():
    class Custom:
        def __getstate__(self):
            return object()

    assert watch(Custom()) is None


def test_a_newly_imported_submodule_is_seen(monkeypatch):
    import xml

    is_unchanged = watch(lambda: xml.later)
    monkeypatch.setitem(sys.modules, "xml.later", types.ModuleType("xml.later"))
    assert not is_unchanged()


NATIVE = """
import ctypes, numba
K, cos = 1, ctypes.CDLL("libm.so.6").cos
cos.argtypes, cos.restype = [ctypes.c_double], ctypes.c_double
@numba.njit
def kernel(x): return K + cos(x)
def task(x): return kernel(x)
"""


@pytest.mark.parametrize(
    "change", ["K = 2", "cos.restype = ctypes.c_float", "cos.argtypes = None", "kernel.tag = 1", "kernel(0.0)"]
)
def test_compiled_functions_and_pointers_are_watched(change):
    pytest.importorskip("numba")
    space = vars(types.ModuleType("__main__"))
    exec(NATIVE, space)
    farcall.dumps(space["task"])  # The first imports the rules, and an import counts as a change.
    is_unchanged = watch(space["task"])
    farcall.dumps(space["task"])
    assert is_unchanged()
    exec(change, space)
    assert not is_unchanged()
