"""Merges a journal into its copy at the other end of a connection. Either end may give, and the other then takes."""

import contextlib
import io
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from ..display import text
from ..errors import JournalError
from ..journal import schema
from ..journal.files.project_folder import follow
from ..journal.merging.absorbing import receiving
from ..journal.merging.holdings import Holdings
from ..journal.merging.parcels import UnrelatedJournals, pack_parcel
from ..journal.merging.project import needs_a_snapshot
from ..shipping.packages.cache import cache_folder
from ..system.disk import replace, sync
from ..system.files import remove
from ..system.private import private_opener
from .channel import SshChannel

_OF_A_JOURNAL = re.compile(r"(\.values([/\\][^/\\]*)?|-wal|-shm|-journal|\.log|\.run)$")


class Merge(NamedTuple):
    """What a merge has done to the journal that took part in it. The first three are as in `Absorbed`."""

    results: int
    forgotten: int
    outdated: list[str]
    # The results that it had before are all below this id.
    earlier_ids: int

    def summary(self, journal: str) -> list[str]:
        """Return what to tell the user, who knows the journal by this name."""
        lines = []
        if self.results:
            lines.append(f"Added {text.counted(self.results, 'result')} to {journal}")
        if self.forgotten:
            lines.append(f"Dropped {text.counted(self.forgotten, 'result')} from {journal}, as `farcall forget` asked")
        return lines

    def warning(self) -> str:
        """Return what the user has to decide before a script runs, if anything."""
        if not self.outdated:
            return ""
        return (
            f"`farcall forget` was given {', '.join(self.outdated)} on one machine, but the other has done older work "
            "of that name, which is kept. To drop that too, give `farcall forget` again"
        )


def is_journal(path: str) -> bool:
    with contextlib.suppress(JournalError, OSError):
        schema.check_header(Path(path))
        return True
    return os.path.isfile(path) and os.path.exists(f"{path}.values/lock")  # It is damaged, or of a later release.


def journal_of(path: str) -> str | None:
    """Return the journal that this path is or belongs to, if there is one."""
    path = os.path.abspath(path)
    return next(filter(is_journal, dict.fromkeys([path, _OF_A_JOURNAL.sub("", path)])), None)


def give(journal: str, channel: SshChannel) -> None:
    """Send what the other end lacks of a journal, which may be live."""
    theirs, values = Holdings.from_json(channel.hear()["holdings"]), schema.values_folder(Path(journal).resolve())
    with tempfile.TemporaryDirectory(dir=cache_folder(), prefix="parcel-") as folder:
        parcel = Path(folder, "parcel")
        try:
            names = pack_parcel(journal, theirs, parcel)
        except UnrelatedJournals as error:
            channel.say(unrelated=str(error))
            raise
        sizes = {}
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[name] = (values / name).stat().st_size
        channel.say(values=sizes, needs_a_snapshot=needs_a_snapshot(journal))
        for path in [*(values / name for name in channel.hear()["wanted"]), parcel]:
            try:
                with open(path, "rb") as file:
                    channel.send_file(file)
            except FileNotFoundError:  # A live run has replaced a checkpoint.
                channel.send_file(io.BytesIO())


def take(journal: str, root: str, channel: SshChannel, doubt: str = "") -> Merge:
    """Add what the other end has to a journal, whose project is in the folder `root`.

    Each large value that has arrived stays, so an attempt that is cut short is not in vain. `doubt` is as for `absorb`.
    """
    with receiving(journal) as ours:
        channel.say(holdings=ours.holdings)
        theirs, draft = channel.hear(), ours.values / "arriving"
        if "unrelated" in theirs:
            raise UnrelatedJournals(theirs["unrelated"])
        paths = {name: ours.values / os.path.basename(name) for name in theirs["values"]}
        wanted = [name for name, path in paths.items() if _size_of(path) != theirs["values"][name]]
        channel.say(wanted=wanted)
        try:
            for name in wanted:
                _receive(draft, channel)
                if _size_of(draft) == theirs["values"][name]:
                    sync(draft)
                    replace(draft, paths[name])
            _receive(draft, channel)
            if theirs["needs_a_snapshot"]:
                follow(ours.values, root)
            absorbed = ours.absorb(draft, doubt)
        finally:
            remove(draft)
        return Merge(*absorbed, ours.holdings.next_id)


def _receive(path: Path, channel: SshChannel) -> None:
    with open(path, "wb", opener=private_opener) as file:
        channel.receive_file(file)


def _size_of(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None
