"""This module defines how a task knows the cell of a notebook that has submitted it."""

import dataclasses


@dataclasses.dataclass(eq=False)
class CellRun:
    """A cell run is one execution of a notebook's cell."""

    # It is the same object for all the runs of one cell.
    cell: object = dataclasses.field(default_factory=object)
    text: str = ""
    # Whether its cell has been run again since.
    is_outdated: bool = False
