"""Shows how a run is going."""

import sys
from collections.abc import Sequence

from ..storage.tally import Tally


class Progress:
    """Called from the driver's thread only, except for the constructor."""

    def __init__(self, setting: bool | None) -> None:
        self._setting = setting

    def update(self, tallies: Sequence[Tally], waiting: str) -> None:
        """Called a few times a second with the stages that are unfinished or have changed."""

    def printed(self, task: str, stream: str, text: str) -> None:
        getattr(sys, stream).write("".join(f"[{task}] {line}\n" for line in text.splitlines()))

    def close(self) -> None:
        pass
