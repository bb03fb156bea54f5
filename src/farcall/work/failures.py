"""This module says why tasks have failed.

An array can have millions of failures, of which few are ever looked at. So a failed row costs no memory of its own, and
its exception is built when somebody first asks for it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from ..blobs.spill import SpillRef
from ..blobs.store import Blob
from ..errors import DependencyFailed, UnpackError
from ..protocol.batches import Failure
from ..protocol.cells import Cell
from ..shipping.origins import installed_version


class Cause:
    """A cause is the first failure behind a failed task: the `name` of what failed, and its `error`."""

    def __init__(self, name: str, error: BaseException) -> None:
        self.name, self.error = name, error

    @property
    def summary(self) -> str:
        return f"{type(self.error).__name__}: {self.error}"

    def at(self, row: int) -> "Cause":
        """Return the cause of a row. Unlike a `CauseByRow`, this is the same for all."""
        return self


class Cancellation(Cause):
    """A cancellation is a cause that `return_exceptions` does not turn into a value."""

    summary = "it was cancelled"

    def __init__(self, name: str) -> None:
        super().__init__(name, CancelledError(f"{name} was cancelled"))


class FailurePage(NamedTuple):
    """A failure page holds the exceptions that one batch raised, packed, by their tasks' positions."""

    failures: SpillRef
    blobs: Mapping[int, Sequence[Blob]]
    worker: str
    decode: Callable[[Cell], Any]
    # Those that were built, so that each task has one exception however often it is asked for.
    built: dict[int, BaseException]

    def failure(self, position: int) -> Failure:
        return Failure._make(self.failures.load()[position])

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
            advice = (
                f"Worker {self.worker} lacks {missing}; the client has {version}. "
                'Install it on the workers, or use Executor(packages="match").'
            )
            if isinstance(error, UnpackError):
                error.args = (f"{error}\n{advice}",)
            else:
                error.add_note(advice)
        return error


class Raised(Cause):
    """This is the cause of a task that raised an exception on a worker."""

    def __init__(self, name: str, page: FailurePage, position: int) -> None:
        self.name, self._page, self._position = name, page, position

    @property
    def error(self) -> BaseException:  # type: ignore[override]
        return self._page.error(self._position)

    @property
    def summary(self) -> str:
        failure = self._page.failure(self._position)
        return f"{failure.type}: {failure.message[:500]}"


class CauseByRow:
    """This gives the causes of many rows, each when it is asked for.

    `find` takes a row. It returns the cause, or else the causes of an upstream stage and the row to ask them about.
    """

    def __init__(self, find: Callable[[int], "Cause | tuple[CauseByRow, int]"]) -> None:
        self._find = find

    def at(self, row: int) -> Cause:
        found = self._find(row)
        while isinstance(found, tuple):  # Not by recursion, because chains of arrays have any length.
            found = found[0]._find(found[1])
        return found

    def through(self, upstream_row: Callable[[int], int]) -> "CauseByRow":
        """Return the causes of the rows of a stage that needed these."""
        return CauseByRow(lambda row: (self, upstream_row(row)))


Causes = Cause | CauseByRow


def error_of(label: str, cause: Cause, own: bool, *, chained: bool = True) -> BaseException:
    """Return what a task fails with. Unless the cause is its `own`, it never ran."""
    if own:
        return cause.error
    error = DependencyFailed(f"{label} did not run, because {cause.name} failed: {cause.summary}")
    error.__cause__ = cause.error if chained else None
    return error


class Unbuilt(Exception):
    """A failed future holds this in place of its exception. The arguments are those of `error_of`."""

    @functools.cached_property
    def error(self) -> BaseException:
        return error_of(*self.args)
