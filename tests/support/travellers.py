"""Run as a script, so that all of this travels by value. Each `case_` function returns a task to send.

Prints what each task gives here, and what its copy gives in a fresh process.
"""

import abc
import argparse
import array
import bz2
import collections
import contextlib
import copyreg
import csv
import dataclasses
import datetime
import decimal
import enum
import functools
import gzip
import inspect
import io
import json
import logging
import lzma
import os
import queue
import random
import re
import struct
import subprocess
import sys
import threading
import traceback
import types
import typing
import weakref
import zipfile
from pathlib import Path

RECEIVER = """
import json, pathlib, pickle, sys
outcomes = {}
for path in pathlib.Path().glob("*.payload"):
    try:
        outcomes[path.stem] = repr(pickle.loads(path.read_bytes())())
    except Exception as error:
        outcomes[path.stem] = f"failed there: {error!r}"
json.dump(outcomes, sys.stdout)
"""
SCALE = 7
KEPT = []


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def case_synchronisation():
    done, slots, guard = threading.Event(), threading.BoundedSemaphore(3), threading.Lock()
    done.set()
    slots.acquire()
    changed, barrier = threading.Condition(guard), threading.Barrier(1)

    def task():
        with changed:
            shares_the_lock = guard.locked()
            changed.notify_all()
        return done.wait(1), [slots.acquire(False) for _ in range(3)], shares_the_lock, barrier.wait()

    return task


def case_queues():
    kinds = queue.Queue(9), queue.LifoQueue(), queue.PriorityQueue(), queue.SimpleQueue()
    for waiting in kinds:
        for item in (2, 3, 1, 5, 4):
            waiting.put(item)
        waiting.get()
    empty = queue.SimpleQueue()
    return lambda: ([[q.get_nowait() for _ in range(q.qsize())] for q in (*kinds, empty)], kinds[0].maxsize)


def case_queue_with_a_waiting_consumer():
    waiting = queue.Queue()
    threading.Thread(target=waiting.get, daemon=True).start()
    while not waiting.not_empty._waiters:
        os.sched_yield()
    return lambda: (waiting.empty(), waiting.put(1))


def case_thread_local_subclass():
    class Scratch(threading.local):
        def __init__(self, size, *, fill):
            self.cells = [fill] * size

    scratch = Scratch(2, fill="x")
    scratch.cells.append("mine")

    def task():
        seen = []
        other = threading.Thread(target=lambda: seen.append(scratch.cells))
        other.start()
        other.join()
        return scratch.cells, seen

    return task


def case_weak_references_to_what_stays_behind():
    KEPT.append(target := Box(n=4))
    reference, proxy, dead = weakref.ref(target), weakref.proxy(target), weakref.ref(Box())
    values, keys = weakref.WeakValueDictionary(a=target), weakref.WeakKeyDictionary({target: 1})
    members, method = weakref.WeakSet([target]), weakref.WeakMethod(target.__init__)
    return lambda: (
        reference().n,
        proxy.n,
        dead(),
        values["a"].n,
        keys[reference()],
        len(members),
        bool(method()),
    )


def case_weak_references_stay_weak():
    owner = [Box()]
    reference, values = weakref.ref(owner[0]), weakref.WeakValueDictionary(a=owner[0])
    return lambda: (reference() is owner[0], owner.clear(), reference(), len(values))


def case_functools():
    @functools.singledispatch
    def show(value):
        return "other"

    show.register(list, lambda items: [show(item) for item in items])
    show.register(collections.abc.Mapping, lambda _: "mapping")

    class Shape:
        @functools.cached_property
        def area(self):
            return 6

        @functools.singledispatchmethod
        def scale(self, by):
            return "any"

        @scale.register
        def _(self, by: int):
            return "int"

        @functools.lru_cache(maxsize=3, typed=True)  # noqa: B019
        def side(self, n):
            return n

    def task():
        show.register(int, lambda _: "int")
        shape = Shape()
        return show([1, {}, ""]), shape.area, shape.scale(1), shape.side(2), Shape.side.cache_parameters()

    return task


def case_matches():
    pattern = re.compile(r"(a|ab)(?P<c>c)?")
    found = [*pattern.finditer("xabcaac", 1), pattern.fullmatch("ab"), re.match(b".", b"q")]
    layout = struct.Struct("<2h")
    return lambda: ([(m.regs, m.pos, m.endpos, m.lastgroup, m[0]) for m in found], layout.pack(1, 2))


def case_text_files():
    Path("rows.txt").write_bytes("h\r\né1\r\né2\r\n".encode("utf-16"))
    files = [open("rows.txt", encoding="utf-16", newline=newline) for newline in (None, "", "\r")]  # noqa: SIM115
    next(files[0])
    files[1].readline()
    files[2].read(2)
    return lambda: [(list(file), file.encoding, file.name, file.mode) for file in files]


def case_compressed_files():
    files = []
    for module in (gzip, bz2, lzma):
        Path(name := f"rows.{module.__name__}").write_bytes(module.compress(b"one\ntwo\n"))
        files += [module.open(name, "rt"), module.open(name)]
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.writestr("a", "text")
    archive = zipfile.ZipFile("rows.zip")
    files += [open("rows.zip", "rb", buffering=0), io.TextIOWrapper(io.BytesIO(b"a\nb"))]  # noqa: SIM115
    for file in files:
        file.readline()
    return lambda: ([file.read() for file in files], archive.read("a"))


def case_standard_streams():
    out, raw = sys.stderr, sys.stdout.buffer
    return lambda: (out is sys.stderr, raw is sys.stdout.buffer)


def case_exceptions():
    class Missing(FileNotFoundError):
        __slots__ = ("tries",)

        def __init__(self, path, *, tries):
            super().__init__(2, "gone", path)
            self.tries = tries

    class Prefixed(ValueError, KeyError):
        def __init__(self, what):
            super().__init__(f"bad {what}")

    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    class Several(ExceptionGroup):
        def __new__(cls, errors):
            return super().__new__(cls, "several", errors)

    errors = [Missing("a.txt", tries=3), Prefixed("row"), Frozen(code=4), Several([Prefixed("x")])]
    errors += [subprocess.CalledProcessError(returncode=1, cmd="ls"), SystemExit(3), StopIteration(4)]
    errors += [BlockingIOError(11, "later", 5), ImportError("no", name="m", path="p"), MemoryError()]
    for fail in (lambda: json.loads("{"), lambda: b"\xff".decode(), lambda: compile("(", "f", "exec")):
        try:
            try:
                threading.Thread().missing()
            except AttributeError:
                fail()
        except Exception as error:
            error.add_note("while testing")
            errors.append(error)
    fields = ("args", "errno", "filename", "tries", "code", "value", "name", "characters_written", "lineno")
    return lambda: [
        (
            str(error),
            [getattr(error, field, None) for field in fields],
            [(frame.name, frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)],
            traceback.format_exception_only(error),
            repr(error.__context__),
        )
        for error in errors
    ]


def case_memoryviews():
    numbers = memoryview(array.array("d", [1, 2, 3, 4]))
    views = [numbers[::2], numbers.cast("B").cast("d", (2, 2)), numbers[:0], memoryview(b"ab")]
    return lambda: [(view.tolist(), view.format, view.shape, view.readonly) for view in views]


def case_slots():
    class Base:
        __slots__ = ("__hidden", "__weakref__")

        def __init__(self):
            self.__hidden = 1

        def hidden(self):
            return self.__hidden

    class Leaf(Base):
        __slots__ = "unset"

    @dataclasses.dataclass(slots=True, frozen=True)
    class Point:
        x: int = 3

    leaf, point = Leaf(), Point(4)
    return lambda: (
        leaf.hidden(),
        hasattr(leaf, "__dict__"),
        hasattr(leaf, "unset"),
        point,
        Point(),
        Leaf.__slots__,
    )


def case_enums():
    class Planet(enum.Enum):
        EARTH = (5.9, 6.3)
        HOME = EARTH
        MARS = (0.6, 3.4)

        def __init__(self, mass, radius):
            self.mass = mass

        def heavier(self, than=None):
            return self.mass > Planet.MARS.mass

    class Status(enum.IntEnum):
        def __new__(cls, code, phrase):
            member = int.__new__(cls, code)
            member._value_, member.phrase = code, phrase
            return member

        OK = 200, "fine"

    class Mode(enum.IntFlag, boundary=enum.CONFORM):
        R, W, BOTH = 1, 2, 3

    class Word(enum.StrEnum):
        A = enum.auto()

    class Day(datetime.date, enum.Enum):
        FIRST = 2020, 1, 1

    Odd = enum.Enum("Odd", {"BOX": Box(), "LIST": [1], "name": 3})
    Planet.MARS.moons = 2
    both, box = Mode.R | Mode.W, Odd.BOX
    return lambda: (
        (list(Planet), Planet.HOME is Planet.EARTH, Planet.EARTH.heavier(), Planet.MARS.moons),
        (Status(200).phrase, Status.OK + 1, both is Mode.BOTH, ~Mode.R, Mode(9), list(Mode)),
        (Word("a").upper(), Day.FIRST.year, Day.FIRST.value, box is Odd.BOX, Odd([1]), Odd["name"].value),
    )


def case_sentinels():
    @dataclasses.dataclass
    class Trial:
        _: dataclasses.KW_ONLY
        tags: list = dataclasses.field(default_factory=list)

    found = dataclasses.MISSING, dataclasses.KW_ONLY, inspect.Parameter.empty, functools._NOT_FOUND
    Metres, Params = typing.NewType("Metres", float), typing.ParamSpec("Params")
    return lambda: (
        found == (dataclasses.MISSING, dataclasses.KW_ONLY, inspect.Parameter.empty, functools._NOT_FOUND),
        (Trial(), str(inspect.signature(Trial)), Metres(2), Metres.__supertype__, Params.__name__),
    )


def case_forwarders():
    class Slotted:
        __slots__ = ("inner", "upper")

        def __getattr__(self, name):
            return getattr(self.inner, name)

    class Keys(dict):
        __getattr__ = dict.__getitem__

    class Both(dict):
        def __init__(self):
            self.__dict__ = self

    slotted, keys, both = Slotted(), Keys(a=1), Both()
    slotted.inner, keys.other, both.a = "text", 2, 3
    return lambda: (
        setattr(slotted, "inner", "new"),
        slotted.upper(),
        keys.a,
        keys.other,
        both.update(b=4),
        both.b,
    )


def case_subclasses_of_standard_types():
    class Celsius(float):
        def __new__(cls, fahrenheit):
            return super().__new__(cls, (fahrenheit - 32) / 1.8)

    class Pair(tuple):
        def __new__(cls, a, b):
            return super().__new__(cls, (a, b))

    class Recent(collections.OrderedDict):
        def __init__(self, most):
            self.most = most

        def __setitem__(self, key, value):
            super().__setitem__(key, value * self.most)

    class Doubling(list):
        def append(self, item):
            super().append(2 * item)

    class Tree(collections.defaultdict):
        def __init__(self):
            super().__init__(Tree)

    class Needy:
        def __new__(cls, size):
            return super().__new__(cls)

    recent, doubling, tree = Recent(3), Doubling([1]), Tree()
    recent["a"], tree["a"]["b"] = 1, 2
    values = [Celsius(212), Pair(1, 2), recent, doubling, tree, Needy(1)]
    for base, args in [
        (collections.Counter, ["aab"]),
        (decimal.Decimal, ["1.50"]),
        (datetime.timedelta, [3]),
        (datetime.datetime, [2020, 1, 2]),
        (frozenset, [[1]]),
        (type(Path()), ["a"]),
    ]:
        values.append(type("Tagged", (base,), {})(*args))
    for value in values:
        value.tag = "kept"
    return lambda: [(type(value) is Needy or repr(value), value.tag) for value in values]


def case_constructors_that_pickle_would_call_wrongly():
    class Settings(types.SimpleNamespace):
        def __init__(self, rate):
            super().__init__(rate=rate)

    class Joined(bytearray):
        def __init__(self, a, b):
            super().__init__(a + b)

    class Row(typing.TypedDict):
        a: int

    settings, joined = Settings(1), Joined(b"a", b"b")
    return lambda: (settings, joined, Row(a=1), Row.__required_keys__)


def case_argument_parser_and_sort_key():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", type=int)
    downwards = functools.cmp_to_key(lambda a, b: b - a)
    two = downwards(2)
    return lambda: (parser.parse_args(["--rate", "1"]), sorted([1, 2], key=downwards), two < downwards(1))


def case_proxy_that_forwards_everything():
    class Counted:
        def __getattribute__(self, name):
            own = object.__getattribute__(self, "__dict__")
            return own[name] if name in own else getattr(own["inner"], name)

    counted = Counted()
    counted.inner, counted.calls = [3], 1
    return lambda: (counted.count(3), counted.calls)


def case_graph_of_hashed_nodes():
    class Town:
        def __init__(self, name):
            self.name, self.roads = name, set()

        def __hash__(self):
            return hash(self.name)

    a, b = Town("a"), Town("b")
    a.roads.add(b)
    b.roads.add(a)
    return lambda: (b in a.roads, a in b.roads)


def case_shared_variables_and_views():
    count, stock = 0, {}
    view, keys, lone = types.MappingProxyType(stock), stock.keys(), {"a": (n for n in ())}.keys()

    def add():
        nonlocal count
        count += 1

    def task():
        class Local:
            size = SCALE

        add()
        stock["a"] = 1
        return count, dict(view), list(keys), list(lone), Local.size

    return task


def case_class_machinery():
    class Plugin(abc.ABC):
        known: typing.ClassVar = {}

        def __init_subclass__(cls, *, key):
            Plugin.known[key] = cls

        @abc.abstractmethod
        def run(self): ...

    class Csv(Plugin, key="csv"):
        def run(self):
            return super().run(), Csv.__qualname__

    class Sealed(type):
        def __setattr__(cls, name, value):
            raise AttributeError(name)

    class Limits(metaclass=Sealed):
        most = 3

    T = typing.TypeVar("T")

    class Holder(typing.Generic[T]):
        pass

    class Row(typing.NamedTuple):
        a: int = 1

    Plugin.register(int)
    row, holder = Row(), Holder[int]()
    return lambda: (
        (Csv().run(), Plugin.known == {"csv": Csv}, isinstance(1, Plugin), inspect.isabstract(Plugin)),
        (Limits.most, row, row._replace(a=2), holder.__orig_class__.__args__),
    )


def case_the_users_own_recipes():
    class Own(threading.Thread):
        def __reduce__(self):
            return str, ("own",)

    class Registered(struct.Struct):
        pass

    class Stateful:
        def __getstate__(self):
            return 5

        def __setstate__(self, state):
            self.state = state

    copyreg.pickle(Registered, lambda _: (str, ("copyreg",)))
    own, registered, stateful = Own(), Registered("i"), Stateful()
    return lambda: (
        isinstance(own, Own) or own == "own",
        isinstance(registered, Registered) or registered == "copyreg",
        getattr(stateful, "state", 5),
    )


def case_metaclasses_with_keywords_and_registries():
    class Meta(abc.ABCMeta):
        names = []  # noqa: RUF012

        def __new__(mcs, name, bases, body, *, tag):
            Meta.names.append(name)
            return super().__new__(mcs, name, bases, {**body, "label": tag + body["suffix"]})

    class Tagged(metaclass=Meta, tag="a"):
        suffix = "b"

    return lambda: (Tagged().label, Meta.names, Meta("Later", (), {"suffix": "d"}, tag="c").label)


def case_attribute_chosen_from_a_later_base():
    first, second = type("First", (type("Root", (), {"v": 0}),), {}), type("Second", (), {"v": 1})
    both = type("Both", (first, second), {"v": second.v})
    above = super(both, both())
    return lambda: (both.v, above.v)


def case_modules_made_by_hand():
    made, other = types.ModuleType("made_by_hand"), types.ModuleType("other")
    sys.modules["made_by_hand"], made.other, other.made = made, other, made
    exec("V = 1\ndef assign(v):\n    global V\n    V = v", vars(made))
    return lambda: (made.assign(3), made.V, made.other.made is made)


def case_tables():
    Path("table.csv").write_text('a;b\n1;"x\ny"\n3;4\n')
    rows, text = csv.DictReader(open("table.csv", newline=""), delimiter=";"), io.StringIO()  # noqa: SIM115
    next(rows)
    writer = csv.writer(text, dialect="excel-tab")
    return lambda: (rows.reader.line_num, list(rows), rows.line_num, writer.writerow([1, 2]), text.getvalue())


def case_closed_deleted_and_null_files():
    with open("gone.txt", "w") as closed:
        closed.write("one\ntwo\n")
    deleted, null = open("gone.txt"), open(os.devnull, "w")  # noqa: SIM115
    deleted.readline()
    os.remove("gone.txt")
    return lambda: (closed.closed, closed.name, closed.mode, deleted.read(), deleted.name, null.write("x"))


def case_small_tools():
    @contextlib.contextmanager
    def quiet():
        with contextlib.suppress(ZeroDivisionError):
            yield

    guarded, own = quiet()(lambda: 1 / 0), logging.Logger("own", logging.ERROR)
    decoder, entropy = json.JSONDecoder(parse_int=float), random.SystemRandom()
    return lambda: (guarded(), guarded(), own.level, decoder.decode("[1]"), entropy.random() < 1)


def main():
    import farcall

    expected = {}
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            task = case()
            try:
                Path(f"{name}.payload").write_bytes(farcall.dumps(task))
                expected[name] = repr(task())
            except farcall.PackError as error:
                expected[name] = f"refused: {error}"
    received = subprocess.run([sys.executable, "-c", RECEIVER], stdout=subprocess.PIPE, check=True)
    json.dump({"here": expected, "there": json.loads(received.stdout)}, sys.stdout)


if __name__ == "__main__":
    main()
