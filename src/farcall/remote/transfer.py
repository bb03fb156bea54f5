"""Moves files between a client and a host, in either direction. The sender offers them, and the receiver chooses.

To tell which side has changed a file, the receiver needs the content that both last had. The host's ledger keeps that.
"""

import contextlib
import dataclasses
import enum
import glob
import hashlib
import io
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import IO, Any, NamedTuple

from ..system.file_states import FOLDER, PathState, dependable, digest_of, digest_of_bytes, is_file, state_of
from ..system.files import atomic_write, link_or_copy, remove
from .channel import SshChannel

_FOLDER, _LINK = "folder", "link to "
_NO_STAMP = 0, 0, 0

# By a file's path and its stamp, the digests that need not be worked out again.
KnownDigests = Mapping[tuple[str, tuple[int, int, int]], bytes]


class FileEntry(NamedTuple):
    """What one side has at a path."""

    # A file's digest in hex, or the words for a folder or a link. It is empty if it could not be read to its end.
    content: str
    # A file's size and times. Those are 0 if they do not vouch for the content.
    stamp: tuple[int, int, int] = _NO_STAMP
    is_executable: bool = False

    @classmethod
    def from_json(cls, fields: Any) -> "FileEntry":
        content, stamp, is_executable = fields
        return cls(content, tuple(stamp), is_executable)

    @property
    def is_file(self) -> bool:
        return self.content not in ("", _FOLDER) and self.link is None

    @property
    def link(self) -> str | None:
        return self.content.removeprefix(_LINK) if self.content.startswith(_LINK) else None

    def digests_at(self, path: str) -> KnownDigests:
        return {(path, self.stamp): bytes.fromhex(self.content)} if self.is_file and self.stamp[2] else {}


class FileRole(enum.StrEnum):
    """Says what happens to an offered file if the receiver has changed its own."""

    # It is replaced.
    CODE = "code"
    # It is replaced if the sender has changed it too.
    INPUT = "input"
    # It stays.
    OUTPUT = "output"


class FileOffer(NamedTuple):
    """A file that the sender has."""

    entry: FileEntry
    role: FileRole

    @classmethod
    def from_json(cls, fields: Any) -> "FileOffer":
        return cls(FileEntry.from_json(fields[0]), FileRole(fields[1]))


def entry_at(path: str, known: KnownDigests) -> FileEntry | None:
    """Describe a file, a folder or a link, or return None if the path has none of these."""
    state = dependable(path, state_of(path))
    if not is_file(state):
        return entry_without_content(state)
    digest = state[3] or known.get((path, state[:3])) or digest_of(path, state) or b""
    return FileEntry(digest.hex(), state[:3], os.access(path, os.X_OK))


def entry_without_content(state: PathState) -> FileEntry | None:
    """Describe a link or a folder."""
    return FileEntry(_LINK + state) if type(state) is str else FileEntry(_FOLDER) if state == FOLDER else None


def changed_files(digests: Mapping[str, str]) -> Iterator[str]:
    """Yield those of these paths at which there is a file that does not have the digest."""
    for path, digest in digests.items():
        if os.path.isfile(path) and (entry := entry_at(os.path.realpath(path), {})) and entry.content != digest:
            yield path


def entry_of(content: bytes) -> FileEntry:
    return FileEntry(digest_of_bytes(content).hex(), (len(content), 0, 0))


def output_offers(paths: Mapping[str, str], project: str, known: KnownDigests) -> dict[str, FileOffer]:
    """Offer those of the outputs, given by name, that exist. A link is offered only if it stays in the project."""
    entries = {name: entry for name, path in paths.items() if (entry := entry_at(path, known))}
    return {
        name: FileOffer(entry, FileRole.OUTPUT)
        for name, entry in entries.items()
        if entry.link is None or _stays_within(project, paths[name], entry.link)
    }


def _stays_within(folder: str, path: str, link: str) -> bool:
    target = os.path.normpath(os.path.join(os.path.dirname(path), link))
    return not os.path.isabs(link) and PurePath(target).is_relative_to(folder)


def send_wanted(channel: SshChannel, wanted: list[str], sources: Mapping[str, str | bytes]) -> None:
    """Send the content of these files. One that has gone meanwhile arrives empty, and fails its digest."""
    for name in wanted:
        file: IO[bytes] = io.BytesIO(source if isinstance(source := sources[name], bytes) else b"")
        if isinstance(source, str):
            with contextlib.suppress(FileNotFoundError):
                file = open(source, "rb")  # noqa: SIM115
        with file:
            channel.send_file(file)


@dataclasses.dataclass
class Delivery:
    """The receiver's side of one transfer. `place` gives the path for each name that is offered."""

    offers: Mapping[str, FileOffer]
    place: Callable[[str], str]
    # By name: what the receiver has that equals the offer, and what it has that is to be replaced.
    equal: dict[str, FileEntry] = dataclasses.field(default_factory=dict)
    wanted: dict[str, FileEntry | None] = dataclasses.field(default_factory=dict)
    # The names of the receiver's own files that stay, although the user may expect the sender's.
    kept: list[str] = dataclasses.field(default_factory=list)
    # The names of those that could not be read, or that changed at the sender on the way.
    unsteady: list[str] = dataclasses.field(default_factory=list)

    def choose(self, agreed: Mapping[str, str], known: KnownDigests) -> None:
        """Sort the offers. `agreed` has for each name the content that both sides last had."""
        for name, (offered, role) in self.offers.items():
            present, base = self._present(name, known), agreed.get(name)
            if not offered.content:
                self.unsteady.append(name)
            elif present and present.content == offered.content:
                self.equal[name] = present
            elif not present or _gives_way(present.content, offered.content, base, role):
                self.wanted[name] = present
            elif role is FileRole.INPUT or offered.content != base:
                self.kept.append(name)

    def decline(self, names: list[str]) -> None:
        for name in names:
            del self.wanted[name]

    def receive(self, channel: SshChannel, *, mode: int) -> None:
        """Ask for the wanted files, and put each in its place once it is whole. New files get this `mode` at most."""
        files = [name for name in self.wanted if self.offers[name].entry.is_file]
        channel.say(wanted=files)
        _remove_drafts(list(map(self.place, self.wanted)))
        for name in [*files, *sorted(self.wanted.keys() - {*files})]:
            path = self.place(name)
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._receive(name, path, channel, mode)
            except _LeftAsItIs:
                pass
            except OSError as error:
                raise OSError(error.errno, error.strerror, path) from None
        for name, present in self.equal.items():
            offered, role = self.offers[name]
            if role is not FileRole.OUTPUT and present.is_executable != offered.is_executable:
                os.chmod(self.place(name), mode if offered.is_executable else mode & 0o666)

    def digests(self) -> KnownDigests:
        """Return the digests of the files that both sides have now, for the stamps of both."""
        found: dict[tuple[str, tuple[int, int, int]], bytes] = {}
        for name, present in self.equal.items():
            for entry in present, self.offers[name].entry:
                found.update(entry.digests_at(self.place(name)))
        return found

    def _present(self, name: str, known: KnownDigests) -> FileEntry | None:
        """The user may have put a link in the place of a file or a folder, to keep it on another disk."""
        path = self.place(name)
        is_followed = self.offers[name].entry.link is None and os.path.islink(path)
        return entry_at(os.path.realpath(path) if is_followed else path, known)

    def _receive(self, name: str, path: str, channel: SshChannel, mode: int) -> None:
        offered, role = self.offers[name]
        if offered.content == _FOLDER:
            os.makedirs(path, exist_ok=True)
            self.equal[name] = offered
            return
        with atomic_write(path, stem=_stem_of_drafts(path)) as draft:
            if offered.link is not None:
                os.symlink(offered.link, draft)
            elif _write(draft, channel, mode if offered.is_executable else mode & 0o666) != offered.content:
                self.unsteady.append(name)
                raise _LeftAsItIs
            if role is FileRole.OUTPUT and self._has_changed_meanwhile(name):
                self.kept.append(name)
                raise _LeftAsItIs
            remove_bytecode(path)
        self.equal[name] = offered._replace(stamp=state[:3]) if is_file(state := state_of(path)) else offered

    def _has_changed_meanwhile(self, name: str) -> bool:
        before = self.wanted[name]
        now = self._present(name, before.digests_at(self.place(name)) if before else {})
        return (now and now.content) != (before and before.content)


def _gives_way(present: str, offered: str, agreed: str | None, role: FileRole) -> bool:
    """Say whether the receiver's content is to be replaced by other content."""
    if role is FileRole.OUTPUT:
        return present == agreed and _FOLDER not in (present, offered)
    return role is FileRole.CODE or offered != agreed


class _LeftAsItIs(Exception):
    """Raised to give up a draft."""


def _stem_of_drafts(path: str) -> str:
    """The file's own name may be too long to add to."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".farcall-{digest_of_bytes(os.fsencode(name)).hex()[:12]}")


def _remove_drafts(paths: list[str]) -> None:
    """Remove what has arrived of these files in a transfer that was killed."""
    stems = set(map(_stem_of_drafts, paths))
    for folder in set(map(os.path.dirname, paths)):
        for draft in glob.glob(os.path.join(glob.escape(folder), ".farcall-*.part")):
            if draft.rsplit(".", 2)[0] in stems:
                remove(draft)


def _write(draft: "os.PathLike[str]", channel: SshChannel, mode: int) -> str:
    """Write a file that is being sent, and return its digest."""
    hasher = hashlib.sha256()
    with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
        for part in channel.parts():
            hasher.update(part)
            file.write(part)
    # A later write then changes its stamp, even within the same tick of the clock.
    os.utime(draft, ns=(earlier := os.stat(draft).st_mtime_ns - 1, earlier))
    return hasher.digest()[:16].hex()


def save_copies(paths: Mapping[str, str], folder: str) -> str:
    """Keep files that are about to go, under these names, in a new folder in `folder`. Return that one."""
    os.makedirs(folder, 0o700, exist_ok=True)
    saved = tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-"), dir=folder)
    for name, path in paths.items():
        os.makedirs(os.path.dirname(copy := os.path.join(saved, name)), exist_ok=True)
        link_or_copy(os.path.realpath(path), copy)
    return saved


def remove_bytecode(path: str) -> None:
    """Remove a source's bytecode, which Python would take for current after an edit of equal size within one second."""
    if path.endswith(".py"):
        folder = os.path.join(os.path.dirname(path), "__pycache__")
        for stale in glob.glob(os.path.join(glob.escape(folder), f"{glob.escape(PurePath(path).stem)}.*.pyc")):
            remove(stale)
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def some_of(names: list[str]) -> str:
    """Return the first few names, for a message."""
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more
