"""This module tells the user why recorded results are not reused."""

import shlex
import sys
from pathlib import Path

from ..system.event_log import log
from ..work.nodes import Node


class Explainer:
    """The explainer logs one warning for each name. It belongs to the thread of lookups."""

    def __init__(self, journal: Path) -> None:
        self._journal, self._explained = journal, set[str]()

    def explain(self, name: str, news: str) -> None:
        """Say what is the matter with the tasks of a name. The news follows the name, to make a sentence."""
        if name not in self._explained:
            self._explained.add(name)
            log.warning("%s %s", name, news)

    def explain_change(self, name: str, news: str, *, can_be_kept: bool = True) -> None:
        """Explain a change that the user may know to be harmless, and say how to keep the results."""
        command = shlex.join(["farcall", "keep", str(self._journal), name])
        advice = f" If the old results still hold, `{command}` has the next run take them."
        if hasattr(sys, "ps1"):
            advice += " Shut the executor down first."
        self.explain(name, news + advice if can_be_kept else news)

    def explain_files(self, node: Node, rows: range, finding: str) -> None:
        """Explain rows whose results were found, and no longer hold."""
        if node.name not in self._explained:
            news = f"runs again where what it used has changed. For {node.label(rows[0])}, {finding}."
            self.explain_change(node.name, news)
