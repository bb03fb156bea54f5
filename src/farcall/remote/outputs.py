"""On the host: finds the files that a journal's runs have written, and says where they belong on the client."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ..journal.merging.project import RecordedFiles, runs_made_here, unrecorded_inputs
from ..shipping import selection
from ..system.file_states import is_file, paths_below
from . import copies, launches
from .ledger import Ledger, SentStart
from .mirror import ROOT, real_place
from .transfer import FileEntry, FileOffer, output_offers


class RunsFolder:
    """The folder in which a journal's runs have worked, and the client's folder that stands for it.

    `clients_folder` names the client's working folder. If its copy is where the journal lies or the script started,
    each file belongs at its original's place. Any other folder stands for the project's folder, `root`.
    """

    def __init__(self, journal: str, clients_folder: str) -> None:
        self._journal, self._ledger = os.path.realpath(journal), Ledger.read()
        self._ledger.note_ends()
        beside = os.path.dirname(self._journal)
        self._runs, root = runs_made_here(journal) if os.path.exists(journal) else ([], "")
        self.root = os.path.realpath(root if os.path.isdir(root) else beside)
        self._starts = list(filter(self._has_used_the_journal, self._ledger.starts))
        if self._starts and not self._runs:
            self.root = os.path.dirname(os.path.realpath(self._starts[-1].script))
        # The folder whose files are offered, and how far above its working folder the client has that.
        self.path, self.steps_up = self.root, 0
        here = os.path.realpath(real_place(clients_folder))
        if here in (beside, *(os.path.realpath(start.folder) for start in self._starts)):
            if Path(here).is_relative_to(self.root) and _is_mirrored(self.root):
                self.steps_up = len(Path(here).relative_to(self.root).parts)
            else:
                self.path = here
        self._clients_name = PurePosixPath(clients_folder).parts[: -self.steps_up or None]

    def name_of(self, relative: str) -> str:
        """Return the ledger's name for the client's counterpart of a file."""
        return "/".join([*self._clients_name, relative])

    def agreed(self, relatives: list[str]) -> dict[str, str]:
        """Return the content that the client's counterparts had when they last crossed."""
        contents = self._ledger.contents()
        return {name: contents[self.name_of(name)] for name in relatives if self.name_of(name) in contents}

    def received(self, relatives: list[str]) -> list[str]:
        """Return those that last crossed from the client to the host."""
        received = self._ledger.received
        return [name for name, content in self.agreed(relatives).items() if received.get(self.name_of(name)) == content]

    def inputs(self) -> dict[str, FileEntry]:
        """Return what clients have sent to the folder, by relative path."""
        return {
            os.path.relpath(real_place(name), self.path): self._ledger.agreed[name]
            for name in self._ledger.inputs() & self._ledger.agreed.keys()
            if Path(real_place(name)).is_relative_to(self.path)
        }

    def outputs(self) -> dict[str, FileOffer]:
        """Offer what tasks are known to have written, and all else that has changed while the script ran."""
        written, digests = list(self._changed_meanwhile()), dict(self._ledger.digests())
        if os.path.exists(self._journal):
            recorded = RecordedFiles(self._journal, self.root)
            written += recorded.outputs
            digests |= recorded.digests
        paths = self._by_name(path for path in written if not copies.journal_of(path))
        offers, inputs = output_offers(paths, self.path, digests), self.inputs()
        for name in offers.keys() & inputs.keys():
            if selection.is_code(name) or offers[name].entry.content == inputs[name].content:
                del offers[name]
        return offers

    def unwatched_view(self) -> dict[str, Any]:
        """Describe the folder as tasks that were not watched have had it, by relative paths.

        `read` has the digests of the files that they may have read, `written` the runs' own files, and `listed` what
        came from `--file`.
        """
        written = self.written() | RecordedFiles(self._journal, self.root).outputs.keys()
        files = unrecorded_inputs(self._journal, self.root, self._ledger.digests())
        listed = {real_place(name) for names in self._ledger.listed.values() for name in names}
        return {
            "read": {name: files[path] for name, path in self._by_name(files.keys() - written).items()},
            "written": list(self._by_name(written)),
            "listed": list(self._by_name(listed)),
        }

    def written(self) -> set[str]:
        """Return the paths that have changed while the script ran, and that no client has sent as inputs."""
        return set(self._changed_meanwhile()) - {os.path.join(self.path, name) for name in self.inputs()}

    def _by_name(self, paths: Iterable[str]) -> dict[str, str]:
        return {os.path.relpath(path, self.path): path for path in paths if Path(path).is_relative_to(self.path)}

    def _has_used_the_journal(self, start: SentStart) -> bool:
        """A script may have opened it by itself, while its start had another."""
        if os.path.realpath(start.journal) == self._journal:
            return True
        has_a_run = any(start.began <= began <= (start.ended or math.inf) for began, _ in self._runs)
        return has_a_run and Path(os.path.realpath(start.script)).is_relative_to(self.root)

    def _changed_meanwhile(self) -> Iterator[str]:
        """The script is not watched, so its files and links are known by their times."""
        periods = [*self._runs, *((start.began, start.ended or math.inf) for start in self._starts)]
        ours = {real_place(name) for sent in self._ledger.sent.values() for name, path in sent.items() if not path}
        for start in self._ledger.starts:
            ours.update(os.path.realpath(beside(start.journal)) for beside in (launches.log_of, launches.record_of))
        # A folder that is not a copy may be the home, where every program keeps its hidden files.
        hidden = ".farcall" if _is_mirrored(self.path) else "."

        def is_wanted(path: str) -> bool:
            return not (path in ours or os.path.basename(path).startswith(hidden) or selection.is_environment(path))

        for path, state in paths_below(self.path, is_wanted):
            if is_file(state) or type(state) is str:
                times = (
                    [nanoseconds / 1e9 for nanoseconds in state[1:3]] if is_file(state) else [os.lstat(path).st_mtime]
                )
                if any(began <= time <= ended for time in times for began, ended in periods):
                    yield path


def _is_mirrored(path: str) -> bool:
    return Path(path).is_relative_to(real_place(ROOT))
