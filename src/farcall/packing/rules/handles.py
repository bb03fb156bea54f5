"""Refuses, each with its own advice, things such as sockets and cursors that stand for something outside the object.

A finished future is the exception: it travels with its outcome.
"""

from typing import Any

from ...errors import PackError
from .. import pools
from ..registry import Rule

_CONNECT = "Connect on the worker instead: link = farcall.per_worker(socket.create_connection, address)"
_START = "Start it on the worker instead: helper = farcall.per_worker(start_helper)"
_SQLITE = 'db = farcall.per_worker(sqlite3.connect, "file.db")'
_MAPPED = ("a mapped class is tied to SQLAlchemy's registries", "Define it in a module: from tables import User")

# By name, so that none of these modules is imported for the sake of another.
_REFUSALS = {
    "_socket.socket": ("a socket is open in this process only", _CONNECT),
    "_ssl._SSLContext": (
        "an SSL context cannot be read back, and may hold a private key",
        "Build it on the worker instead: context = farcall.per_worker(ssl.create_default_context)",
    ),
    "_asyncio.Future": ("it belongs to an event loop of this process", "Send its result: await future"),
    "IPython.core.interactiveshell.InteractiveShell": (
        "a task has no IPython shell, which %magics, !commands and get_ipython() need",
        "Write it in plain Python, as with time.perf_counter() for %time and subprocess.run() for a command.",
    ),
    "mmap.mmap": (
        "a memory map belongs to this process",
        "Send its bytes, mapped[:], or map the file on the worker: farcall.per_worker(map_file, path)",
    ),
    "selectors.BaseSelector": ("a selector watches file descriptors of this process", _CONNECT),
    "sqlalchemy.orm.decl_api.registry": _MAPPED,
    "sqlalchemy.orm.instrumentation.ClassManager": _MAPPED,
    "sqlalchemy.orm.mapper.Mapper": _MAPPED,
    "sqlite3.Cursor": (
        "a cursor belongs to its connection",
        f"Send cursor.fetchall(), or connect there: {_SQLITE}",
    ),
    "subprocess.Popen": ("a child process belongs to its parent", _START),
}


def rule_for(cls: type) -> Rule | None:
    if pools.refusal_of(cls):
        return pools.reduce_pool
    for base in cls.__mro__:
        name = f"{base.__module__}.{base.__qualname__}"
        if name in _REFUSALS:
            return _refusing(*_REFUSALS[name])
        if name in _RULES:
            return _RULES[name]
    return None


def installed_rule_for(cls: type) -> Rule | None:
    """Cover only what a lock alone kept other picklers from copying. They can hand over some of the rest."""
    if any(base.__name__ in ("Popen", "Executor", "Future") for base in cls.__mro__):
        return rule_for(cls)
    return None


def _refusing(reason: str, advice: str) -> Rule:
    def refuse(obj: object) -> Any:
        raise PackError(reason, advice)

    return refuse


def _refuse_database(db: Any) -> Any:
    if db.in_transaction:
        raise PackError(
            "the SQLite connection has an open transaction, whose changes no other connection can see",
            f"Call db.commit(), and connect on the worker: {_SQLITE}",
        )
    raise PackError("an SQLite connection is open in this process only", f"Connect on the worker: {_SQLITE}")


def _reduce_future(future: Any) -> Any:
    if not future.done():
        raise PackError("the copy of an unfinished future would never finish", "Send future.result() instead.")
    if future.cancelled():
        return make_future, (True, None, None)
    error = future.exception()
    return make_future, (False, error, future.result() if error is None else None)


def make_future(cancelled: bool, error: BaseException | None, result: object) -> Any:
    from concurrent.futures import Future

    future: Future[object] = Future()
    if cancelled:
        future.cancel()
        future.set_running_or_notify_cancel()
    elif error is not None:
        future.set_exception(error)
    else:
        future.set_result(result)
    return future


_RULES: dict[str, Rule] = {
    "concurrent.futures._base.Future": _reduce_future,
    "sqlite3.Connection": _refuse_database,
}
