"""`dumps` and `loads`: cloudpickle's C pickler, with farcall's rules asked first.

Most objects are pickled once, in C. Three things take another pass: a weak reference, which must know what else the
payload holds; arrays that share memory; and a failure, which the slow pickler in `refusals/tracer.py` repeats to find
the path to the culprit.
"""

import contextlib
import copyreg
import io
import os
import pickle
import sys
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import cloudpickle

from ..errors import PackError, UnpackError
from ..system.validation import wrong_type
from . import registry
from .context import number_checks
from .reducers import Reducer, WeakReferenceFound, reducer_for
from .refusals.advice import fitted
from .refusals.paths import PER_WORKER_ADVICE, describe
from .refusals.tracer import Tracer, check_number
from .views.overlaps import Overlaps, find_overlaps

Roots = Callable[[], Sequence[tuple[str, object]]]

# Before 3.12, only the recursion limit keeps the C pickler from overflowing the stack.
SAFE_RECURSION_LIMIT = 10_000 if sys.version_info < (3, 12) else sys.maxsize

reducers: dict[type, Reducer | None] = registry.new_cache()
c_dump = pickle.Pickler.dump


def learn(cls: type) -> Reducer | None:
    reducer = reducers[cls] = reducer_for(cls)
    return reducer


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that applies farcall's rules, and can start again when one pass is not enough."""

    # cloudpickle's own table is folded into `reducers`, which is much quicker to ask than its ChainMap.
    dispatch_table = copyreg.dispatch_table
    # The ids of what the payload holds strongly, which decides what its weak references must keep alive.
    held: Container[int] | None = ()
    surveying = False
    # A `persistent_id` of the caller's.
    substitute: Callable[[object], object] | None = None
    # Says of a module's name whether its functions get the receiver's own globals, and no copies.
    receiver_has: Callable[[str], bool] | None = None
    in_band: Callable[[pickle.PickleBuffer], bool] | None = None

    def __init__(self, file: Any, protocol: int = 5, buffer_callback: Any = None) -> None:
        pickle.Pickler.__init__(self, file, protocol, buffer_callback=buffer_callback)
        self.globals_ref: dict[int, Any] = {}
        self.cells: dict[int, Any] = {}
        self.proto = protocol
        # The arrays and the like that were met; and what they share, once that is known.
        self.views: list[Any] = []
        self.overlaps: Overlaps | None = None

    def reducer_override(self, obj: Any) -> Any:
        try:
            reducer = reducers[type(obj)]
        except KeyError:
            reducer = learn(type(obj))
        return NotImplemented if reducer is None else reducer(self, obj)

    def start_again(self) -> None:
        """Forget the objects seen so far. A subclass also discards what it has written."""
        self.memo: Any = {}
        self.globals_ref.clear()
        self.cells.clear()
        self.views.clear()

    def dump_guarded(self, obj: object) -> None:
        """Dump `obj`, checking numbers for addresses if a rule asks for that, and without overflowing the C stack."""
        if number_checks:
            self.persistent_id: Any = self._check_and_substitute if self.substitute else check_number
        if sys.getrecursionlimit() <= SAFE_RECURSION_LIMIT:
            c_dump(self, obj)
        else:
            with _lower_recursion_limit():
                c_dump(self, obj)

    def _check_and_substitute(self, obj: object) -> object:
        check_number(obj)
        return self.substitute(obj) if self.substitute else None

    def recover(self, obj: object, failure: type[Exception], roots: Roots | None) -> bytes | None:
        """After a failed dump: dump `obj` after all and return None, or return its stream, or raise."""
        if failure is WeakReferenceFound:
            self.held = ()
            with contextlib.suppress(Exception):
                self.held = self._survey(obj)
                self.start_again()
                self.dump_guarded(obj)
                return None
        self.held = self.held or ()
        self.start_again()
        tracer = Tracer(self.reducer_override, self.in_band)
        tracer.trace(obj)
        if tracer.problems:
            chain, error = tracer.problems[0]
            cause = error.__cause__ if isinstance(error, PackError) else error
            raise explain(chain, error, roots() if roots else ()) from cause
        return bytes(tracer.data)

    def finds_overlaps(self) -> bool:
        """After a dump: whether the memory of some views overlaps. If so, the next dump keeps what they share."""
        self.overlaps = find_overlaps(self.views, self.memo.copy)
        return self.overlaps is not None

    def dump_anew(self, obj: object, roots: Roots | None) -> bytes | None:
        """Discard what was written and dump `obj`. The answer is as that of `recover`."""
        self.start_again()
        try:
            self.dump_guarded(obj)
            return None
        except MemoryError:
            raise
        except Exception as error:
            failure = type(error)
        return self.recover(obj, failure, roots)

    def _survey(self, obj: object) -> Container[int]:
        """Dump `obj` without its weak references, and return the ids of all that it holds strongly."""
        self.start_again()
        self.surveying = True
        try:
            self.dump_guarded(obj)
            held: dict[int, Any] = self.memo.copy()
            return held
        finally:
            self.surveying = False


class _BytesPickler(Pickler):
    """The pickler of `dumps`, which writes everything to one buffer."""

    held = None

    def __init__(self) -> None:
        self.out = io.BytesIO()
        super().__init__(self.out)

    def start_again(self) -> None:
        super().start_again()
        self.out.seek(0)
        self.out.truncate()


_limit_lock = threading.Lock()
_limits_to_restore: list[int] = []


@contextlib.contextmanager
def _lower_recursion_limit() -> Iterator[None]:
    with _limit_lock:
        limit = max([sys.getrecursionlimit(), *_limits_to_restore])
        sys.setrecursionlimit(SAFE_RECURSION_LIMIT)
        _limits_to_restore.append(limit)
    try:
        yield
    finally:
        with _limit_lock:
            _limits_to_restore.pop()
            if not _limits_to_restore:
                sys.setrecursionlimit(limit)


def explain(chain: Sequence[Any], error: Exception, roots: Sequence[tuple[str, object]] = ()) -> PackError:
    """Return the error for the user, given the chain of objects from the root to the one that raised `error`."""
    path = describe(chain, roots)
    if isinstance(error, PackError):
        # An error that has a path already comes from a rule that packed its parts itself.
        path = f"{path} → {error.path}" if error.path else path
        return PackError(error.reason, fitted(error.advice or PER_WORKER_ADVICE, chain, roots), path)
    cls = type(chain[-1])
    is_iterator = issubclass(cls, Iterator) and not issubclass(cls, io.IOBase)
    advice = "Send its items: list(items)" if is_iterator else fitted(PER_WORKER_ADVICE, chain, roots)
    name = cls.__qualname__ if cls.__module__ == "builtins" else f"{cls.__module__}.{cls.__qualname__}"
    return PackError(f"this {name} cannot be copied ({type(error).__name__}: {error})", advice, path)


def dumps(obj: object) -> bytes:
    """Pickle `obj` faithfully, or raise `PackError` with the path to what cannot travel."""
    registry.notice_new_reducers()
    pickler = _BytesPickler()
    stream = pickler.dump_anew(obj, None)
    if pickler.views and pickler.finds_overlaps():
        stream = pickler.dump_anew(obj, None)
    return stream or pickler.out.getvalue()


def loads(data: bytes) -> Any:
    """Rebuild what `dumps` made, or raise `UnpackError`."""
    try:
        return pickle.loads(data)
    except (UnpackError, MemoryError):
        raise
    except Exception as error:
        try:
            memoryview(data)
        except TypeError:
            raise UnpackError(str(wrong_type("data", "the bytes that dumps returned", data))) from None
        return load_again(data, (), error)


def load_again(data: Any, buffers: Sequence[Any], error: Exception) -> Any:
    """Deal with an `error` of loading: load a pickle that only holds another system's `Path`, or raise
    `UnpackError`.
    """
    if isinstance(error, NotImplementedError):
        from .paths import has_foreign_paths, load_foreign  # Slow to import

        try:
            if has_foreign_paths(data):
                return load_foreign(data, buffers)
        except UnpackError as refusal:
            raise refusal from None
        except Exception as another:
            error = another
    raise unpack_error(error) from error


def this_process() -> str:
    import socket

    return f"{socket.gethostname()} (pid {os.getpid()})"


def unpack_error(error: Exception) -> UnpackError:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return UnpackError(f"the module {error.name!r} is missing on {this_process()}")
    return UnpackError(f"cannot rebuild the payload on {this_process()}: {type(error).__name__}: {error}")
