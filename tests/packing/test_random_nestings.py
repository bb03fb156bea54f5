"""Seeded random graphs of the supported kinds, with shared references and cycles."""

import array
import collections
import io
import pickle
import queue
import random
import re
import struct
import threading
import weakref

import pytest

import farcall
from farcall.packing.pickler import Pickler
from farcall.packing.refusals.tracer import Tracer


class Plain:
    pass


class Slotted:
    __slots__ = ("part",)


class Failure(Exception):
    def __init__(self, *, required):
        super().__init__(f"needs {required}")


class Forwarder:
    def __getattr__(self, name):
        return getattr(vars(self)["part"], name)


def holding(holder, part):
    holder.part = part
    return holder


def queued(part):
    waiting = queue.Queue()
    waiting.put(part)
    return waiting


def closing_over(part):
    return lambda: part


# How to wrap a part, how to get it back, and what the step adds to a path.
Kind = collections.namedtuple("Kind", "wrap unwrap step")
KINDS = [
    Kind(lambda part: [0, part], lambda x: x[1], "[1]"),
    Kind(lambda part: (part,), lambda x: x[0], "[0]"),
    Kind(lambda part: {"key": part}, lambda x: x["key"], "['key']"),
    Kind(lambda part: collections.deque([part]), lambda x: x[0], "[0]"),
    Kind(lambda part: collections.defaultdict(list, a=part), lambda x: x["a"], "['a']"),
    Kind(queued, lambda x: x.queue[0], " → .queue[0]"),
    Kind(closing_over, lambda x: x(), " → closure variable part"),
    *(
        Kind(lambda part, make=make: holding(make(), part), lambda x: x.part, " → .part")
        for make in (Plain, Slotted, Forwarder, threading.local, threading.Event, lambda: Failure(required=1))
    ),
]
# How to make a leaf, and what to observe of it.
LEAVES = [
    (lambda: 2**70, int),
    (lambda: "é\udc80", str),
    (lambda: bytearray(b"ab"), bytes),
    (lambda: [0.5, None, True] * 9, list),
    (lambda: frozenset({1, (2, 3)}), set),
    (threading.Lock, lambda lock: lock.locked()),
    (lambda: threading.Semaphore(0), lambda semaphore: semaphore.acquire(False)),
    (lambda: struct.Struct("<h"), lambda layout: layout.pack(3)),
    (lambda: re.search("b+", "abbc"), lambda match: match.span()),
    (lambda: memoryview(array.array("i", [7, 8])), lambda view: view.tolist()),
    (lambda: weakref.ref(Plain), lambda reference: reference()),
]


def traced(obj):
    tracer = Tracer(Pickler(io.BytesIO()).reducer_override)
    tracer.trace(obj)
    assert not tracer.problems
    return bytes(tracer.data)


@pytest.mark.parametrize("dumps", [farcall.dumps, traced])
def test_random_graphs_keep_their_values_and_their_shape(dumps):
    for seed in range(150):
        rng = random.Random(seed)
        leaves = rng.choices(LEAVES, k=4)
        hubs = [[] for _ in range(3)]
        nodes, edges = [make() for make, _ in leaves] + hubs, []
        for _ in range(25):
            kind, inner = rng.choice(KINDS), rng.randrange(len(nodes))
            edges.append((len(nodes), kind, inner))
            nodes.append(kind.wrap(nodes[inner]))
        loops = [rng.randrange(len(nodes)) for _ in hubs]
        for hub, target in zip(hubs, loops, strict=True):
            hub.append(nodes[target])
        order = rng.sample(range(len(nodes)), len(nodes))
        copies = pickle.loads(dumps({at: nodes[at] for at in order}))

        assert all(type(copies[at]) is type(node) for at, node in enumerate(nodes)), seed
        assert all(look(copies[at]) == look(nodes[at]) for at, (_, look) in enumerate(leaves)), seed
        assert all(copies[4 + at][0] is copies[to] or to < 4 for at, to in enumerate(loops)), seed
        for outer, kind, inner in edges:
            part = kind.unwrap(copies[outer])
            assert part is copies[inner] or part == copies[inner] == 2**70, seed


def test_a_culprit_is_found_at_any_depth():
    for seed in range(150):
        rng = random.Random(seed)
        obj, path = (n for n in ()), ""
        for kind in rng.choices(KINDS, k=rng.randrange(1, 14)):
            obj, path = kind.wrap(obj), kind.step + path
        with pytest.raises(farcall.PackError) as caught:
            farcall.dumps({"innocent": [make() for make, _ in LEAVES], "guilty": obj})
        found = caught.value.path.replace(" → <lambda>", "")
        found = re.sub(r"( → [^→]*?) \((\d+) times\)", lambda run: run[1] * int(run[2]), found)
        assert found == f"dict['guilty']{path}", seed
