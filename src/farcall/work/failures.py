"""The exceptions of tasks. Most of an array's are never looked at, so each is built when it is first asked for."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from ..blobs.shelf import Kept, Shelf
from ..blobs.store import Blob
from ..errors import DependencyFailed, UnpackError
from ..planning.causes import Cause
from ..protocol.batches import Failure
from ..protocol.cells import Cell
from ..shipping.origins import installed_version


class Cancellation(Cause):
    is_cancellation = True

    def __init__(self, name: str) -> None:
        super().__init__(name, CancelledError(f"{name} was cancelled"))

    @property
    def summary(self) -> str:
        return "it was cancelled"


class FailurePage(NamedTuple):
    """The failures of one batch, by position, and those of their exceptions that were built."""

    kept: Kept
    blobs: Mapping[int, Sequence[Blob]]
    worker: str
    shelf: Shelf
    decode: Callable[[Cell], Any]
    built: dict[int, BaseException]

    def failure(self, position: int) -> Failure:
        return Failure._make(self.shelf.load(self.kept)[position])

    def error(self, position: int) -> BaseException:
        if position not in self.built:
            self.built.setdefault(position, self._build(self.failure(position)))
        return self.built[position]

    def _build(self, failure: Failure) -> BaseException:
        try:
            error: BaseException = self.decode(failure.cell)
        except Exception as unpacking:
            error = UnpackError(
                f"the task failed, and its exception cannot be rebuilt here ({unpacking}):\n{failure.traceback}"
            )
        missing = failure.missing_module
        if version := missing and installed_version(missing.partition(".")[0]):
            advice = f"Worker {self.worker} lacks {missing}; the client has {version}. "
            advice += 'Install it on the workers, or use Executor(packages="match").'
            if isinstance(error, UnpackError):
                error.args = (f"{error}\n{advice}",)
            else:
                error.add_note(advice)
        return error


class Raised(Cause):
    """An exception that came from a worker."""

    def __init__(self, name: str, page: FailurePage, position: int) -> None:
        self.name, self._page, self._position = name, page, position

    @property
    def error(self) -> BaseException:
        return self._page.error(self._position)

    @property
    def summary(self) -> str:
        failure = self._page.failure(self._position)
        return f"{failure.type}: {failure.message[:500]}"


def dependency_failed(label: str, cause: Cause) -> DependencyFailed:
    return DependencyFailed(f"{label} did not run, because {cause.name} failed: {cause.summary}")


def error_of(label: str, cause: Cause, own: bool) -> BaseException:
    """What a task fails with. Unless `cause` is its `own`, it never ran."""
    if own:
        return cause.error
    error = dependency_failed(label, cause)
    error.__cause__ = cause.error
    return error


class Unbuilt(Exception):
    """What a failed future holds. Its arguments are those of `error_of`."""

    @functools.cached_property
    def error(self) -> BaseException:
        return error_of(*self.args)
