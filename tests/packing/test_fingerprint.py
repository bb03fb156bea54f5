import collections
import dataclasses
import importlib
import pathlib
import pickle
import random
import threading

import pytest

import farcall
from farcall.keys.errors import Unstable
from farcall.keys.objects import Fingerprinter
from farcall.packing.context import Incidental
from farcall.packing.parts import pack

from support.processes import run_python, write_script

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Row:
    a: object
    b: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object


class Hole:
    pass


@pytest.fixture
def fingerprinter():
    return Fingerprinter(lambda module: b"")


REPORT = """
from farcall.keys.objects import Fingerprinter
for number, value in enumerate(values()):
    print(number, Fingerprinter(lambda module: b"").of(value).hex())
"""
EVERYDAY = """
import abc, collections, dataclasses, datetime, enum, functools, pathlib, re, threading, typing, weakref
import farcall
T = typing.TypeVar("T")
class Mode(enum.Flag):
    A = 1
    B = 2
class Words(set): pass
@dataclasses.dataclass(frozen=True)
class Row(typing.Generic[T], abc.ABC):
    name: str
    tags: frozenset = frozenset("abcdef")
    key: typing.Callable = lambda: 1
@functools.lru_cache
def cached(x): return x
def task(x, mode=Mode.A):
    class Local:
        size = 2
    return x in {"a", "b", "c", "d"} and [task(y) for y in x], Row, Local
FIRST, SECOND = object(), object()
@functools.singledispatch
def describe(x): return 1
def use():
    describe(1), ~(Mode.A | Mode.B), cached(1), farcall.dumps(Row("a")), Words.__annotations__
def values():
    rows = {Row(name) for name in "abcdef"}
    yield from (task, Mode, cached, Row("a"), rows, Words("abcdef"), weakref.WeakSet(rows))
    yield from (functools.partial(task, 1), FIRST, SECOND, describe, typing.ParamSpec("P"))
    yield {frozenset({name, (name, 1)}) for name in "abcdef"}
    yield pathlib.Path("a"), datetime.datetime(2020, 1, 1), re.compile("a"), collections.deque("ab")
    yield [threading.Lock()], ValueError("a")
    yield farcall.share([task, set("abcdef")])
    yield farcall.per_worker(task, set("abcdef"))
"""
SCIENTIFIC = """
import ctypes, numba, numpy, pandas
from numba.extending import get_cython_function_address
address = get_cython_function_address("scipy.special.cython_special", "gammaln")
gammaln = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(address)
cos = ctypes.CDLL("libm.so.6").cos
class Point(ctypes.Structure):
    _fields_ = [("x", ctypes.c_int)]
@numba.njit
def inner(x): return gammaln(x)
@numba.njit
def outer(x): return inner(x) + 1
@numba.vectorize
def double(x): return 2 * x
def use(): outer(2.0)
def values():
    yield from (gammaln, cos, Point(1), ctypes.pointer(Point(2)), outer, double)
    yield numpy.arange(12.0).reshape(3, 4).T
    yield pandas.DataFrame({"a": [1, 2], "b": ["x", "y"]}), numpy.random.default_rng(1)
"""


@pytest.mark.parametrize("source", [EVERYDAY, SCIENTIFIC], ids=["everyday", "scientific"])
def test_stable_across_processes_seeds_lines_file_names_and_use(tmp_path, source):
    if source is SCIENTIFIC:
        for library in "numba", "pandas", "scipy":
            pytest.importorskip(library)
    first = write_script(tmp_path, source + REPORT, "first.py")
    moved = write_script(tmp_path, "# A comment\n\n" + source + "use()" + REPORT, "moved/second.py")
    lines = run_python(first, env={"PYTHONHASHSEED": "1"}).stdout.splitlines()
    assert lines == run_python(moved, env={"PYTHONHASHSEED": "2"}).stdout.splitlines()
    assert len({line.split()[1] for line in lines}) == len(lines) > 5


def test_values_that_behave_differently_differ(fingerprinter):
    shared, row = [], Row(1)
    values = [
        *(1, 1.0, True, 1j, "1", b"1", bytearray(b"1"), 0.0, -0.0, None, (), [], {}, set(), frozenset()),
        *(
            (1,),
            [1],
            {1},
            ((1,),),
            [[1], 2],
            [[1, 2]],
            ("a", "b"),
            ("ab",),
            {"a": 1, "b": 2},
            {"b": 2, "a": 1},
        ),
        *([shared, shared], [[], []], (row, row), (Row(1), Row(1)), Row(1), Row(1.0), Row([1]), Row(None, 1)),
        *(Pair(1, 2), (1, 2), Pair(2, 1), Slotted(1), Slotted(True), Slotted.__new__(Slotted), Row, len, max),
        *(
            collections.OrderedDict(a=1),
            collections.OrderedDict(a=2),
            collections.deque([1]),
            range(1),
            range(2),
        ),
        *(collections.deque([2]), {Pair(1, 2)}, {Pair(1, 3)}, [1].append, [2].append),
    ]
    prints = [fingerprinter.of(value) for value in values]
    assert len(set(prints)) == len(values)
    assert {len(fingerprint) for fingerprint in prints} == {16}
    assert fingerprinter.of_each(values) == prints


def test_random_values_agree_exactly_when_they_are_equal(fingerprinter):
    choose = random.Random(1)
    makers = [list, tuple, lambda parts: dict(enumerate(parts)), lambda parts: Row(parts), Slotted]
    makers += [lambda parts: Pair(*[*parts, 0, 0][:2]), collections.deque]

    def make(depth):
        if not depth or choose.random() < 0.3:
            return choose.choice([0, 0.0, False, "list", "path", b"list", None, pathlib.Path("list")])
        return choose.choice(makers)([make(depth - 1) for _ in range(choose.randrange(3))])

    values = [make(choose.randrange(7)) for _ in range(3000)]
    texts, prints = list(map(repr, values)), fingerprinter.of_each(values)
    assert len(set(texts)) == len(set(prints)) == len(set(zip(texts, prints, strict=True)))


def test_the_identity_of_immutables_does_not_count(fingerprinter):
    text, pair = "a b", (1, (2, b"x"))
    copies = [text, " ".join("ab"), pair, pickle.loads(pickle.dumps(pair))]
    assert fingerprinter.of([text, text, pair, pair]) == fingerprinter.of(copies)


def test_arrays_differ_by_type_shape_and_content(fingerprinter):
    numpy = pytest.importorskip("numpy")
    base = numpy.zeros(20_000)
    edited = base.copy()
    edited[-1] = 1
    arrays = [
        base,
        edited,
        base.view("i8"),
        base.reshape(2, -1),
        base[1:],
        edited[1:],
        base[1::2],
        edited[1::2],
    ]
    assert len(set(fingerprinter.of_each(arrays))) == len(arrays)
    base[-1] = 1
    assert fingerprinter.of(base) == fingerprinter.of(edited)


PROGRAM = """
SCALE = 2
class Model:
    bias = 3
    def run(self, x): return x + self.bias
def helper(x, power=4): return x ** power
def make(offset):
    def task(x):
        class Local:
            size = SIZE
        return Model().run(helper(x)) * SCALE + offset + 5
    return task
def other(): return 6
SIZE = 8
task = make(7)
"""


def task_of(source):
    space = {"__name__": "__main__"}
    exec(source, space)
    return space["task"]


@pytest.mark.parametrize(("old", "new"), [*((digit, "9") for digit in "234578"), ("x + self", "x - self")])
def test_editing_what_a_function_uses_changes_it(fingerprinter, old, new):
    assert fingerprinter.of(task_of(PROGRAM)) != fingerprinter.of(task_of(PROGRAM.replace(old, new)))


def test_editing_another_function_does_not(fingerprinter):
    assert fingerprinter.of(task_of(PROGRAM)) == fingerprinter.of(task_of(PROGRAM.replace("6", "9")))
    assert len(fingerprinter.classes["__main__", "Model"]) == 2


def test_a_kept_fingerprint_follows_changes_and_aliasing(fingerprinter):
    items = []

    def task():
        return items

    before = fingerprinter.of(task)
    assert fingerprinter.of((task, items)) != fingerprinter.of((task, []))
    assert fingerprinter.of((items, task)) != fingerprinter.of(([], task))
    items.append(1)
    assert fingerprinter.of(task) != before


def test_left_out_objects_count_by_position(fingerprinter):
    a, b = Hole(), Hole()
    a.state = threading.Thread()

    def of(value):
        return fingerprinter.of(value, (Hole,))

    assert of([a, Row(b), a]) == of([b, Row(a), b]) != of([a, Row(b), b])
    with pytest.raises(Unstable, match="set"):
        of({a, b})

    def closure(first, second):
        return lambda x=first: second

    assert of(closure(a, b)) == of(closure(b, a)) != of(closure(a, a))
    assert set(pack(closure(a, b), leave_out=(Hole,)).externals) == {a, b}


def test_a_shared_object_counts_as_it_was_when_shared(fingerprinter):
    first, second = [1], [2]
    handles = farcall.share(first), farcall.share(second)
    first[0] = 2
    assert fingerprinter.of(handles[0]) != fingerprinter.of(handles[1]) == fingerprinter.of(farcall.share([2]))


def test_incidental_values_travel_but_do_not_count(fingerprinter):
    assert pickle.loads(pickle.dumps([Incidental("token")])) == ["token"]
    assert fingerprinter.of(Incidental(1)) == fingerprinter.of(Incidental(2))


def test_deep_cyclic_and_much_shared_graphs(fingerprinter):
    def chain(end):
        for _ in range(100_000):
            end = Row(end)
        return end

    assert fingerprinter.of(chain(1)) != fingerprinter.of(chain(2))
    doubled, cycle = ([],), Hole()
    for _ in range(200):
        doubled = doubled, doubled
    cycle.neighbours = {cycle, 1}
    assert fingerprinter.of(doubled) != fingerprinter.of(cycle)


def test_what_has_no_stable_fingerprint_says_why(fingerprinter):
    with pytest.raises(Unstable, match="generator"):
        fingerprinter.of([(x for x in "a")])
    with pytest.raises(Unstable, match="name that it computes"):
        fingerprinter.of(lambda name: importlib.import_module("plugins." + name))
    assert fingerprinter.of(lambda: importlib.import_module("json"))


def test_rows_of_one_shape_have_the_fingerprints_that_they_have_alone():
    fingerprinter = Fingerprinter(lambda module: b"")
    dicts = [{"a": 1, "b": "é"}, {"a": 1.0, "b": None}, {"a": True, "b": 1j}]
    others = [{"b": 1, "a": 2}, {"a": [1], "b": 2}, {"a": 1}, {}, (1, 2)]
    shapes = [dicts, [(1, "a"), (1.0, None)], [(), ()], [{}, {}], [(1,), (1, 2)], [{1: 2}, {True: 2}]]
    for rows in *shapes, *([*dicts, other] for other in others):
        assert fingerprinter.of_each(rows) == list(map(fingerprinter.of, rows))
