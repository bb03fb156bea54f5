"""Why tasks failed."""

from collections.abc import Callable


class Cause:
    """The first failure behind a failed task: who failed, and with what."""

    is_cancellation = False

    def __init__(self, name: str, error: BaseException) -> None:
        self.name, self._error = name, error

    @property
    def error(self) -> BaseException:
        return self._error

    @property
    def summary(self) -> str:
        return f"{type(self.error).__name__}: {self.error}"

    def at(self, row: int) -> "Cause":
        return self


class CauseByRow:
    """The causes of many rows, each made when it is asked for, so that a failed row costs no memory of its own."""

    def __init__(self, find: Callable[[int], "Cause | tuple[CauseByRow, int]"]) -> None:
        """`find` may refer to a row of an upstream stage."""
        self._find = find

    def at(self, row: int) -> Cause:
        found = self._find(row)
        while isinstance(found, tuple):  # Not by recursion, because chains of arrays have any length.
            found = found[0]._find(found[1])
        return found

    def through(self, upstream_row: Callable[[int], int]) -> "CauseByRow":
        return CauseByRow(lambda row: (self, upstream_row(row)))


Causes = Cause | CauseByRow
