"""What a rule may tell the `pack` call that it is running under."""

import threading


class Notes:
    def __init__(self) -> None:
        self.single_use = False
        self.modules: set[str] = set()
        self.libraries: set[str] = set()


class _Current(threading.local):
    notes: Notes | None = None


current = _Current()


def mark_single_use() -> None:
    """The object can be used once only, so whatever holds it must be rebuilt for each task."""
    if current.notes:
        current.notes.single_use = True


def needs_module(name: str) -> None:
    """The rebuild function imports `name`, which may be one of the user's own modules."""
    if current.notes:
        current.notes.modules.add(name)


def needs_library(path: str) -> None:
    """The rebuild function opens the shared library at `path`, which may be one of the user's own."""
    if current.notes:
        current.notes.libraries.add(path)
