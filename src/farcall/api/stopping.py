"""This module sees to it that a script hears of a run that was cut short, even if it never looks at a future."""

from concurrent.futures import CancelledError

from ..driver.mailbox import Mailbox
from ..work.failures import Cancellation, Cause
from ..work.nodes import Node, Task


class _RunFailure(Cause):
    """This is the error that has stopped a run, as the cause of its tasks. It notes whether anybody asks for it."""

    def __init__(self, error: BaseException) -> None:
        self.name, self.unseen, self._error = "the run", True, error

    @property
    def error(self) -> BaseException:  # type: ignore[override]
        self.unseen = False
        return self._error


class EarlyEnd:
    """This gives the tasks that a stopped run leaves their causes, and `shutdown` what it must raise for them.

    Without that, a script whose tasks write files would go on to use the few that were written, and exit with 0.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        self._failure: _RunFailure | None = None
        # Whether `farcall cancel` has stopped the run, and whether that has cost any task.
        self.was_asked_for = self._has_cancelled = False

    def cause_of(self, node: Node) -> Cause:
        if self._mailbox.error:
            self._failure = self._failure or _RunFailure(self._mailbox.error)
            return self._failure
        self._has_cancelled = self.was_asked_for
        return Cancellation(node.label() if isinstance(node, Task) else node.name)

    def take_unseen_error(self) -> BaseException | None:
        """Return, once, what the script has yet to hear of."""
        has_cancelled, self._has_cancelled = self._has_cancelled, False
        if self._failure and self._failure.unseen:
            return self._failure.error
        return CancelledError("the run was stopped by `farcall cancel`") if has_cancelled else None
