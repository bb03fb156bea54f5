"""This module defines every error that farcall raises of its own."""

import pickle


class FarcallError(Exception):
    """This is the base of farcall's errors. A task's own exception is never wrapped in one."""


class PackError(FarcallError, pickle.PicklingError):
    """An object has no faithful copy. `path` leads to it, `reason` says why and `advice` what to do."""

    def __init__(self, reason: str, advice: str = "", path: str = "") -> None:
        super().__init__(reason, advice, path)
        self.reason, self.advice, self.path = reason, advice, path

    def __str__(self) -> str:
        head = f"cannot send {self.path}: {self.reason}" if self.path else self.reason
        return f"{head}\n{self.advice}" if self.advice else head


class UnpackError(FarcallError, pickle.UnpicklingError):
    """A payload cannot be rebuilt here: a package, library, symbol or file is missing or different."""


class WorkerLost(FarcallError):
    """A task ended the process that ran it, each time that it was tried."""


class TaskTimeout(FarcallError, TimeoutError):
    """A task ran past its `timeout=` and was stopped."""


class DependencyFailed(FarcallError):
    """A task did not run because one that it needs failed. `__cause__` is the first failure."""


class ResourceError(FarcallError, ValueError):
    """A resource request is malformed, or no worker can ever meet it."""


class BackendError(FarcallError):
    """The engine is missing, unreachable or unable to do what was asked."""


class JournalError(FarcallError):
    """The journal cannot be opened, read or written."""
