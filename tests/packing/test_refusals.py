import asyncio
import collections
import concurrent.futures
import contextlib
import functools
import multiprocessing
import netrc
import os
import queue
import selectors
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import traceback
from types import SimpleNamespace

import pytest

import farcall
from farcall.packing import check as check_module
from farcall.packing.context import Labelled
from farcall.packing.refusals.arguments import may_be_meant_to_be_shared, refuse_if_meant_to_be_shared


def held(lock):
    lock.acquire()
    return lock


def refusal(obj):
    with pytest.raises(farcall.PackError) as caught:
        farcall.dumps(obj)
    return caught.value


def in_transaction():
    db = sqlite3.connect(":memory:")
    db.execute("begin")
    return db


def pipe_end():
    reader, writer = os.pipe()
    os.close(writer)
    return open(reader, "rb")


UNSENDABLE = {
    "is held": lambda: held(threading.RLock()),
    "open for writing": tempfile.TemporaryFile,
    "pipe, socket": pipe_end,
    "socket is open": socket.socket,
    "a pipe is open": lambda: multiprocessing.Pipe()[0],
    "multiprocessing lock": multiprocessing.Lock,
    "open transaction": in_transaction,
    "under way": lambda: (n for n in range(3)),
    "belongs to this process": threading.current_thread,
    "child process": lambda: subprocess.Popen([sys.executable, "-Sc", ""]),
    "executor's workers": concurrent.futures.ThreadPoolExecutor,
    "never finish": concurrent.futures.Future,
    "event loop": asyncio.new_event_loop,
    "file descriptors": selectors.SelectSelector,
    "credentials": lambda: netrc.netrc(os.devnull),
    "cannot be copied": sys._getframe,
}


@pytest.mark.parametrize("reason", UNSENDABLE)
def test_what_has_no_copy_is_refused_by_name(reason):
    culprit = UNSENDABLE[reason]()
    error = refusal(SimpleNamespace(parts={"first": [culprit]}))
    assert error.path == "SimpleNamespace → .parts['first'][0]"
    assert reason in error.reason
    assert "(" in error.advice
    with contextlib.suppress(AttributeError):
        culprit.wait() if isinstance(culprit, subprocess.Popen) else culprit.close()


API = SimpleNamespace(state=(n for n in ()))


def test_paths_use_the_users_names():
    stream = API.state
    scope = {"api": API}
    exec("def train(): return [api for _ in range(1)]", scope)

    def with_default(source=stream): ...

    class Renamed:
        def __getstate__(self):
            return {"saved": self.items[0]}

    class Nested:
        def __reduce__(self):
            return str, (farcall.dumps(API),)

    class WithLabel:
        def __reduce__(self):
            return str, (Labelled("callback", API),)

    class Slotted:
        __slots__ = ("feed",)

    slotted = Slotted()
    slotted.feed = stream
    renamed = Renamed()
    renamed.items = [stream]
    for obj, path in [
        (scope["train"], "train → global api → .state"),
        (lambda: stream, "<lambda> → closure variable stream"),
        (with_default, "with_default → default of source"),
        (functools.partial(print, file=stream), "partial → argument file"),
        (collections.namedtuple("Row", "a b")(1, stream), "Row → .b"),
        (collections.OrderedDict(key=[stream]), "OrderedDict['key'][0]"),
        ({stream: 1}, "dict → a key"),
        (type("Config", (), {"source": stream})(), "Config → .source"),
        (slotted, "Slotted → .feed"),
        (renamed, "Renamed → .saved"),
        (Nested(), "Nested → SimpleNamespace → .state"),
        (WithLabel(), "WithLabel → callback → .state"),
        (ValueError(stream), "ValueError → .args[0]"),
        (farcall.per_worker(print, stream), "PerWorker → arguments[0]"),
    ]:
        assert refusal(obj).path == path


def test_what_a_getstate_leaves_out_is_not_blamed():
    class Careful:
        def __getstate__(self):
            return {"second": self.second}

    careful = Careful()
    careful.first, careful.second = held(threading.RLock()), API.state
    assert [problem.path for problem in farcall.check(careful).problems] == ["Careful → .second"]


def test_a_long_path_is_shortened():
    head = API
    for _ in range(5000):
        head = SimpleNamespace(next=head)
    assert refusal(head).path == "SimpleNamespace → .next (5000 times) → .state"


def test_a_recipe_that_needs_itself_is_refused():
    class Circular:
        def __reduce__(self):
            return str, (self,)

    assert "never ends" in refusal(Circular()).reason


def test_an_exception_travels_although_its_cause_cannot():
    error = RuntimeError("outer")
    error.__cause__ = ValueError("inner", API.state)
    error.__cause__.__context__ = error
    copy = farcall.loads(farcall.dumps(error))
    assert copy.args == ("outer",)
    assert "ValueError: ('inner'" in "".join(traceback.format_exception(copy))


def test_ambient_secrets_stay_out_of_payloads(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    data = farcall.dumps((os.environ, os.environ.get))
    assert b"made-up" not in data
    assert farcall.loads(data)[0] is os.environ
    session = pytest.importorskip("boto3").Session()
    key = pytest.importorskip("cryptography.hazmat.primitives.asymmetric.ed25519").Ed25519PrivateKey.generate()
    for holder in (
        session,
        session.get_credentials(),
        session.get_credentials().get_frozen_credentials(),
        key,
    ):
        assert "per_worker" in refusal(holder).advice


@pytest.mark.parametrize("make", [threading.Lock, threading.Event, queue.LifoQueue, asyncio.Queue])
def test_a_lock_or_queue_is_refused_as_an_argument(make):
    with pytest.raises(farcall.PackError, match=r"argument guard: .*separate copy"):
        refuse_if_meant_to_be_shared(make(), "argument guard")
    assert not may_be_meant_to_be_shared(list)


def test_check_lists_every_problem_and_the_largest_parts():
    job = SimpleNamespace(guard=held(threading.RLock()), table=bytes(50_000), rows=[API, list(range(5000))])
    report = farcall.check(job)
    assert not report.ok
    assert [p.path for p in report.problems] == [
        "SimpleNamespace → .guard",
        "SimpleNamespace → .rows[0] → .state",
    ]
    assert [p.path for p in report.largest] == ["SimpleNamespace → .table", "SimpleNamespace → .rows[1]"]
    assert "2 problems" in str(report)
    assert farcall.check(job.table).size == len(farcall.dumps(job.table))


class Loads:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def test_a_trial_reports_a_failure_crash_or_hang(monkeypatch):
    assert farcall.check(lambda: 1, trial=True).ok
    assert farcall.check(Loads(int, ("x",))).ok
    assert "invalid literal" in farcall.check(Loads(int, ("x",)), trial=True).problems[0].reason
    assert (
        "SIGKILL" in farcall.check(Loads(exec, ("import os; os.kill(os.getpid(), 9)",)), trial=True).problems[0].reason
    )
    monkeypatch.setattr(check_module, "TRIAL_SECONDS", 0.5)
    assert "hung" in farcall.check(Loads(threading.Event().wait, ()), trial=True).problems[0].reason


def test_a_load_failure_names_what_is_missing_and_where():
    with pytest.raises(farcall.UnpackError, match=rf"'no_such_module' is missing on .*{os.getpid()}") as caught:
        farcall.loads(b"cno_such_module\nthing\n.")
    assert isinstance(caught.value.__cause__, ModuleNotFoundError)
    with pytest.raises(farcall.UnpackError, match="no_such_name"):
        farcall.loads(b"cjson\nno_such_name\n.")


def test_the_path_goes_through_compiled_functions_and_classes():
    numba = pytest.importorskip("numba")
    items = (item for item in [1])
    inner = numba.njit(lambda: items)

    @numba.njit
    def outer():
        return inner()

    @numba.vectorize
    def each(x):
        return items

    @numba.experimental.jitclass([])
    class Model:
        def __init__(self):
            pass

        def step(self):
            return items

    paths = [problem.path for obj in (outer, {"k": each}, Model) for problem in farcall.check(obj).problems]
    assert [path.partition(" → ")[2] for path in paths] == [
        "outer → closure variable inner → <lambda> → closure variable items",
        "each → closure variable items",
        "step → closure variable items",
    ]


def test_a_mapped_class_that_cannot_be_imported_is_refused():
    sqlalchemy, orm = pytest.importorskip("sqlalchemy"), pytest.importorskip("sqlalchemy.orm")

    class User(orm.declarative_base()):
        __tablename__ = "users"
        id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)

    with pytest.raises(farcall.PackError, match="Define it in a module"):
        farcall.dumps(User(id=1))
