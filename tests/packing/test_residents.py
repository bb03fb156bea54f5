import copy
import pickle
import sqlite3
import threading
from fractions import Fraction
from types import SimpleNamespace

import pytest

import farcall
from farcall.packing.parts import pack, unpack
from farcall.packing.residents import close_all

from support.processes import run_script

EVENTS = []


def build(name):
    EVENTS.append(f"built {name}")
    return SimpleNamespace(name=name, close=lambda: EVENTS.append(f"closed {name}"))


@pytest.fixture(autouse=True)
def _fresh():
    yield
    close_all()
    EVENTS.clear()


def test_per_worker_is_built_once_on_first_use_and_closed_in_reverse():
    first, second = farcall.per_worker(build, "a"), farcall.per_worker(build, name="b")
    data = farcall.dumps(SimpleNamespace(first=first, task=lambda: second.name))
    assert not isinstance(first, int) and "build" in repr(first)
    copies = [farcall.loads(data), farcall.loads(data)]
    assert EVENTS == []
    assert [(c.first.name, c.task()) for c in copies] == [("a", "b")] * 2
    assert (first.name, copy.deepcopy(first).name) == ("a", "a")
    close_all()
    assert EVENTS == ["built a", "built b", "closed b", "closed a"]


def test_each_thread_has_its_own_and_closes_it_as_it_ends():
    closed = []
    db = farcall.per_worker(sqlite3.connect, ":memory:", close=lambda db: closed.append(db.close()))
    with db:
        db.execute("create table mine(a)")
    tables = []
    other = threading.Thread(target=lambda: tables.append(db.execute("select * from sqlite_master").fetchall()))
    other.start()
    other.join()
    assert (tables, closed) == ([[]], [None])
    assert isinstance(db, sqlite3.Connection)


def test_a_failed_build_is_tried_again_and_a_failed_close_stops_no_other():
    attempts = iter([0, 1])
    handle = farcall.per_worker(lambda: [1 / next(attempts)], close=lambda _: 1 / 0)
    assert farcall.per_worker(build, "a").name == "a"
    with pytest.raises(ZeroDivisionError):
        len(handle)
    assert handle + [2] == [1, 2]  # noqa: RUF005
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        close_all()
    assert EVENTS == ["built a", "closed a"]
    with pytest.raises(TypeError, match="function that builds"):
        farcall.per_worker([])


def test_per_worker_objects_are_closed_at_exit_but_not_by_a_forked_child(tmp_path):
    done = run_script(
        tmp_path,
        """
        import os, sys, farcall
        parent = os.getpid()
        who = farcall.per_worker(lambda: os.getpid() == parent, close=lambda mine: print("closed", mine))
        assert who
        if os.fork() == 0:
            sys.exit(bool(who))
        assert os.wait()[1] == 0
        """,
    )
    assert (done.stdout.splitlines(), done.stderr) == (["closed False", "closed True"], "")


def test_share_is_a_snapshot_that_is_rebuilt_once():
    table = {"rows": bytes(100_000), "ratio": Fraction(1, 3)}
    handle = farcall.share(table)
    table["later"] = 1
    assert handle["later"] == 1 and len(handle) == 3
    packed = pack([handle])
    [buffer] = packed.buffers
    assert buffer.raw().obj is pack(handle).buffers[0].raw().obj
    assert "fractions" in packed.modules
    [first] = unpack(b"".join(packed.pieces), [buffer])
    assert type(first) is dict and list(first) == ["rows", "ratio"]
    assert unpack(b"".join(packed.pieces), [b"not read"])[0] is first
    assert pickle.loads(pickle.dumps(handle, 4)) is first


def test_a_shared_array_works_as_an_array_in_the_sender():
    np = pytest.importorskip("numpy")
    handle = farcall.share(np.arange(3))
    assert (np.sum(handle), (2 * handle)[2], np.asarray(handle).shape, (np.ones(3) @ handle)) == (
        3,
        4,
        (3,),
        3,
    )
