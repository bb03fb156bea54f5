"""What a task finds around it in its process, as the client had it at the call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .cells import Cell


class WarningFilter(NamedTuple):
    """An entry of `warnings.filters`, in a form that needs no import."""

    action: str
    # Patterns, with their flags; a module may also be a plain name.
    message: tuple[str, int] | None
    module: tuple[str, int] | str | None
    # By module and name, so that the worker need not import it.
    category: tuple[str, str]
    line: int


class Surroundings(NamedTuple):
    """What a child takes on of the client's process: its folder, variables, arguments, logging and warnings."""

    # Workers on other machines get it only if the script has left the folder in which it made the executor.
    folder: str | None
    # Only for workers on the client's machine.
    environ: Mapping[str, str] | None
    authkey: bytes | None
    # The variables that the script has set, with None for one that it has removed.
    variables: Mapping[str, str | None]
    argv: Sequence[str]
    recursion_limit: int
    # By logger, and the level that `logging.disable` was given.
    log_levels: Mapping[str, int]
    logging_disabled: int
    warning_filters: Sequence[WarningFilter]
    # For imports that the client made earlier: what the script's variables were then, as `former_values` gives it; and
    # the client's folder in which it made the executor.
    former_variables: Sequence[Mapping[str, str | None]] = ()
    first_folder: str | None = None
    # Whether `display` is a built-in name, as in IPython.
    has_display: bool = False


class ChildSetup(NamedTuple):
    """What a child does once. Tasks that differ in it get different children."""

    # Of a function and its arguments, if there is one.
    initializer: Cell
    most_tasks: int | None
