"""Says once when results are reused although a package that tasks import has another version."""

from collections.abc import Callable, Collection

from ..shipping.packages.surveying import versions_of
from ..system.event_log import log
from .database import Database


class Versions:
    """For the writer's thread. `imported` gives the modules that this run's tasks import."""

    def __init__(self, database: Database, imported: Callable[[], Collection[str]]) -> None:
        self._database, self._imported = database, imported
        self._recorded: dict[str, str] = dict(database.select("SELECT distribution, version FROM packages"))
        self._looked_at: set[str] = set()
        self._changed: dict[str, str] = {}

    def update(self, *, has_reused: bool) -> None:
        new = set(self._imported()) - self._looked_at
        self._looked_at |= new
        for name, version in versions_of(new).items():
            if name not in self._recorded:
                self._record(name, version)
            elif self._recorded[name] != version:
                self._changed[name] = version
        if has_reused and self._changed:
            changes = ", ".join(f"{name} {self._recorded[name]} (now {now})" for name, now in self._changed.items())
            log.warning(
                "results are reused that were computed with %s. `farcall forget` has a stage run again", changes
            )
            while self._changed:
                self._record(*self._changed.popitem())

    def _record(self, name: str, version: str) -> None:
        self._recorded[name] = version
        self._database.put("packages", name, version)
