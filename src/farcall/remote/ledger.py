"""Keeps a host's record of what clients have sent to it, and of the scripts that they have started there."""

import contextlib
import dataclasses
import json
import os
import posixpath
from collections.abc import Iterator

from ..errors import FarcallError
from ..system.files import publish
from ..system.turns import turn_at
from . import launches
from .mirror import ROOT, make_root, on_host, real_place
from .transfer import FileEntry, KnownDigests

_FILE = f"{ROOT}/.ledger.json"


@dataclasses.dataclass
class SentStart:
    """One start of a script by `farcall run --on`. Its paths are the host's."""

    journal: str
    address: str
    script: str
    folder: str
    # By the clock of the file system. The end is filled in when a later command finds it over.
    began: float
    ended: float | None = None
    # Until then: the content of each file that it was sent, by name.
    files: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Ledger:
    """The host's record. A file's *name* is the client's path as `mirrored` spells it."""

    # By name: the host's entry for the content that both sides last had.
    agreed: dict[str, FileEntry]
    # By a script's name: the client's path for the name of each file that went with it, or "" for one of farcall's.
    sent: dict[str, dict[str, str]]
    # By a working folder's name: the same for each `--file` that was given there.
    listed: dict[str, dict[str, str]]
    # By a working folder's name: each `--package` that was given there.
    packages: dict[str, list[str]]
    starts: list[SentStart]
    # By name: the content that the host last got from a client.
    received: dict[str, str]

    @classmethod
    def read(cls) -> "Ledger":
        try:
            with open(on_host(_FILE), "rb") as file:
                fields = json.load(file)
            agreed = {name: FileEntry.from_json(entry) for name, entry in fields["agreed"].items()}
            starts = [SentStart(**each) for each in fields["starts"]]
            return cls(agreed, fields["sent"], fields["listed"], fields["packages"], starts, fields["received"])
        except FileNotFoundError:
            return cls({}, {}, {}, {}, [], {})
        except (ValueError, LookupError, TypeError) as error:
            raise FarcallError(f"{on_host(_FILE)} is damaged. Delete it, and give each --file again.") from error

    @classmethod
    @contextlib.contextmanager
    def changing(cls) -> Iterator["Ledger"]:
        """Give the block the ledger to itself, and store it afterwards. The block must not wait for the client."""
        make_root()
        with turn_at(on_host(f"{_FILE}.lock")):
            yield (ledger := cls.read())
            publish(on_host(_FILE), [json.dumps(ledger, default=vars).encode()])

    def note_ends(self) -> None:
        """Find out which starts are over."""
        for start in self.starts:
            if start.ended is None and not launches.is_claimed(start.journal):
                start.ended, start.files = launches.last_sign_of(start.journal), {}

    def remembered(self, script: str, folder: str) -> dict[str, list[str]]:
        """Return the client's paths of what must be kept up to date for a script, for as long as the host has it.

        The packages that were added in its working folder come with them.
        """
        tables = {"listed": self.listed.get(folder, {}), "sent": self.sent.get(script, {})}
        return {"packages": self.packages.get(folder, [])} | {
            kind: [path for name, path in table.items() if path and os.path.lexists(on_host(name))]
            for kind, table in tables.items()
        }

    def nearby(self, script: str, folder: str) -> list[str]:
        """Return the names of all the files that have crossed, and that a script may come upon without saying so.

        They lie in its folder, in its working folder, or in an earlier working folder that holds one of these.
        """
        own = f"{folder}/", f"{posixpath.dirname(script)}/"
        above = [f"{name}/" for name in self.listed if any(each.startswith(f"{name}/") for each in own)]
        return [name for name in self.agreed if name.startswith((*own, *above)) and os.path.isfile(on_host(name))]

    def inputs(self) -> set[str]:
        """Return the names of the user's files that have gone with any script."""
        return {name for sent in self.sent.values() for name, path in sent.items() if path}

    def contents(self) -> dict[str, str]:
        return {name: entry.content for name, entry in self.agreed.items()}

    def digests(self) -> KnownDigests:
        return {
            key: digest
            for name, entry in self.agreed.items()
            for key, digest in entry.digests_at(real_place(name)).items()
        }
