"""This module gives a pool its spool: that of an earlier run with the same journal, or else a new one."""

import hashlib
import json
import os
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

from ....shipping import runtime
from ...base import Settings
from ..spool.client import Spool
from ..spool.file_calls import write_whole
from .earlier import About, EarlierSpool
from .options import PoolOptions


class Inheritance:
    """An inheritance is the spools that the earlier runs of a journal have left. Without a journal it is empty.

    `generation` is the run's number in the journal, which has the spools that are `known`. It is told of a new one
    through `register`, before that has any order.
    """

    def __init__(
        self,
        journal: Path = Path(),
        generation: int = 0,
        known: Iterable[Path] = (),
        register: Callable[[Path], object] = bool,
    ) -> None:
        self._journal, self.generation, self._register = journal, generation, register
        self.spools = [spool for path in known if (spool := EarlierSpool.open(path, journal))]
        # The names of a journal's spools start alike, so that they are found even after it was deleted.
        self._prefix = f"farcall-{_digest(os.fsencode(journal))[:8]}-" if generation else "farcall-"
        self._new: set[Path] = set()
        # Whether a pool has asked for a spool, so that this run's batches may outlive it.
        self.is_used = False

    def offer_to(self, scratch: Path) -> None:
        """Make this the inheritance of the back ends that are opened for the run with this scratch folder."""
        _offered[scratch] = self

    def to_take_over(self, launch: object) -> EarlierSpool | None:
        """Return a spool whose jobs were launched in this way, if there is one."""
        self.is_used = True
        alike = (earlier for earlier in self.spools if earlier.about.launch == _digest(ascii(launch).encode()))
        older = (earlier for earlier in alike if earlier.spool.generation < self.generation)
        return next((earlier for earlier in older if earlier.can_be_taken_over()), None)

    def new_spool(self, options: PoolOptions, run: str) -> Spool:
        """Return a spool that is yet to be created. Others of this journal's beside it are added to `spools`."""
        self.is_used = True
        if self.generation:
            found = set(options.shared_folder.glob(f"{self._prefix}*"))
            for path in found - self._new - {earlier.spool.path for earlier in self.spools}:
                if earlier := EarlierSpool.open(path, self._journal):
                    earlier.about = earlier.about._replace(launch="")
                    self._register(path)
                    self.spools.append(earlier)
        return Spool(options.shared_folder / f"{self._prefix}{run}", options.file_wait, self.generation)

    def create(self, spool: Spool, dialect_address: str = "", launch: object = None) -> None:
        if not self.generation:
            spool.create()
            return
        self._register(spool.path)
        self._new.add(spool.path)
        spool.create()
        digests = runtime.digest(), _digest(ascii(launch).encode())
        about = About(str(self._journal), dialect_address, spool.file_wait, *digests)
        with spool.writing():
            write_whole(f"{spool.path}/about", json.dumps(about._asdict()).encode())


# `Settings` has no field for this, because only pools have a use for it, and other packages unpack that tuple.
_offered: "weakref.WeakValueDictionary[Path, Inheritance]" = weakref.WeakValueDictionary()


def inheritance_for(settings: Settings) -> Inheritance:
    """Return the inheritance of a back end's run. A member of a list has its folder within the run's."""
    return _offered.get(settings.folder) or _offered.get(settings.folder.parent) or Inheritance()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
