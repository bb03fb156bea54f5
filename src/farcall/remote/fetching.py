"""Brings a host's journal, its log and the files that its runs wrote to the client, for `farcall fetch`.

`serve_fetch` is the host's side, and `JournalFetcher` the client's.
"""

import hashlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..display import text
from ..errors import FarcallError
from ..journal import schema
from ..journal.files.places import Places
from ..journal.files.project_folder import files_in
from ..journal.merging.parcels import UnrelatedJournals
from ..journal.merging.project import RecordedFiles, needs_a_snapshot, note_copies, settle_folder
from ..shipping import selection
from ..system.private import private_opener
from . import copies, launches
from .channel import SshChannel
from .ledger import Ledger
from .mirror import mirrored
from .outputs import RunsFolder
from .products import Products, mixed_warning, remove_outputs
from .transfer import Delivery, FileEntry, FileOffer, changed_files, entry_at, save_copies, send_wanted, some_of


def serve_fetch(channel: SshChannel, journal: str, clients_folder: str, *, outputs: bool) -> None:
    """On the host, send what a client lacks. A script that has not opened its journal has only a log and files."""
    has_journal = os.path.exists(journal) or not launches.latest_launch(journal)
    if has_journal:
        with schema.as_journal_error(Path(journal), "read"):
            schema.check_header(Path(journal))
    folder, log = RunsFolder(journal, clients_folder), launches.log_of(journal)
    channel.say(
        ready=True,
        has_journal=has_journal,
        has_log=(has_log := os.path.isfile(log)),
        steps_up=folder.steps_up,
        is_the_projects=folder.path == folder.root,
        inputs=folder.inputs(),
        unwatched=folder.unwatched_view() if needs_a_snapshot(journal) else None,
    )
    if has_journal:
        copies.give(journal, channel)
    if has_log:
        _send_log(log, channel)
    if outputs:
        offers = folder.outputs()
        channel.say(offers=offers, agreed=folder.agreed(list(offers)), received=folder.received(list(offers)))
        send_wanted(channel, channel.hear()["wanted"], {name: os.path.join(folder.path, name) for name in offers})
        equal = channel.hear()["equal"]
        with Ledger.changing() as ledger:
            ledger.agreed |= {folder.name_of(name): offers[name].entry for name in equal}


def _send_log(log: str, channel: SshChannel) -> None:
    """Send what follows the client's copy, or all if the log does not start with that."""
    theirs, hasher = channel.hear(), hashlib.sha256()
    with open(log, "rb") as file:
        while part := file.read(min(1 << 20, theirs["size"] - file.tell())):
            hasher.update(part)
        if not (continues := hasher.hexdigest() == theirs["digest"]):
            file.seek(0)
        channel.say(continues=continues)
        channel.send_file(file)


class JournalFetcher:
    """The client's side. It merges into `journal`, in the working folder."""

    def __init__(self, journal: str, host: str, note: Callable[[str], None], *, outputs: bool) -> None:
        self._journal, self._host, self._note, self._wants_outputs = journal, host, note, outputs
        self.request = {"clients_folder": mirrored(os.curdir), "outputs": outputs}

    def fetch(self, channel: SshChannel, theirs: dict[str, Any]) -> None:
        journal = self._journal
        self._folder = os.path.abspath(os.path.join(os.curdir, *[os.pardir] * theirs["steps_up"]))
        inputs = {self._place(name): FileEntry.from_json(entry) for name, entry in theirs["inputs"].items()}
        merge = self._take_journal(channel, inputs, theirs) if theirs["has_journal"] else None
        if theirs["has_log"]:
            self._take_log(channel)
        recorded = RecordedFiles(journal, self._folder) if merge else None
        delivery = Delivery({}, self._place)
        products = Products(recorded) if recorded and theirs["is_the_projects"] and self._wants_outputs else None
        if removed := products.to_remove(inputs) if products else []:
            remove_outputs(removed)
            self._note(f"Removed {some_of(list(map(os.path.relpath, removed)))}, as tasks on {self._host} have")
        if self._wants_outputs:
            delivery = self._take_outputs(channel, recorded, products)
        if merge and recorded:
            digests = dict(delivery.digests())
            for path, entry in inputs.items():
                digests.update(entry.digests_at(path))
            shared = {*map(self._place, delivery.equal), *removed}
            if products and (mixed := products.mixed_folders(shared, [*map(self._place, delivery.offers), *inputs])):
                shared.difference_update(mixed)
                self._note(mixed_warning(list(map(os.path.relpath, mixed)), "here"))
            if theirs["is_the_projects"]:
                note_copies(journal, self._folder, digests, shared)
            settle_folder(journal, self._folder, merge.earlier_ids, shared)
            if not self._wants_outputs and any(recorded.outputs.values()):
                self._note(f"Files that tasks wrote are still on {self._host}. Add --outputs to fetch them too.")

    def _place(self, name: str) -> str:
        if os.path.isabs(name) or os.pardir in Path(name).parts or os.path.splitdrive(name)[0]:
            raise FarcallError(f"{self._host} has offered {name}, which is outside the project's folder")
        return os.path.join(self._folder, os.path.normpath(name))

    def _take_journal(self, channel: SshChannel, inputs: dict[str, FileEntry], theirs: dict[str, Any]) -> copies.Merge:
        differing = self._differing(inputs, **theirs["unwatched"]) if theirs["unwatched"] else None
        doubt = f"{os.path.relpath(differing)} is not as it was on {self._host}" if differing else ""
        try:
            merge = copies.take(self._journal, self._folder, channel, doubt)
        except UnrelatedJournals as error:
            raise FarcallError(f"{error}. Move {self._journal}, or fetch in another folder.") from None
        for line in merge.summary(self._journal) or [f"{self._journal} has all the results already"]:
            self._note(line)
        if merge.outdated:
            self._note(f"{merge.warning()}, for {self._journal}.")
        return merge

    def _differing(
        self, inputs: dict[str, FileEntry], read: dict[str, str], written: list[str], listed: list[str]
    ) -> str | None:
        """Return a file that differs here from what a task on the host may have read unseen. See `unwatched_view`."""
        digests = {self._place(name): digest for name, digest in read.items()}
        known, folders = {*digests, *map(self._place, written)}, list(map(self._place, listed))
        missing = (path for path in digests.keys() & inputs.keys() if not os.path.exists(path))
        counted = set(map(Places(self._folder).actual, files_in(self._folder))) - known
        added = (
            path
            for folder in folders
            for path in selection.files_under(folder)
            if path in counted and not selection.may_be_secret(path)
        )
        return next(itertools.chain(missing, added, changed_files(digests)), None)

    def _take_log(self, channel: SshChannel) -> None:
        """If the script has also run detached here, the log of that stays."""
        has_own = launches.read_launch(self._journal)
        log = launches.log_of(f"{self._journal}.{self._host}" if has_own else self._journal)
        with open(log, "a+b", opener=private_opener) as file:
            file.seek(0)
            channel.say(digest=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())
            if not channel.hear()["continues"]:
                file.truncate(0)
            channel.receive_file(file)
        self._note(f"Fetched {log}")

    def _take_outputs(self, channel: SshChannel, recorded: RecordedFiles | None, products: Products | None) -> Delivery:
        theirs = channel.hear()
        names = [name for name in theirs["offers"] if not copies.journal_of(self._place(name))]
        offers = {name: FileOffer.from_json(theirs["offers"][name]) for name in names}
        if products:
            offers = products.without_removed(offers, self._place)
        delivery = Delivery(offers, self._place)
        delivery.choose(theirs["agreed"], recorded.digests if recorded else {})
        # What came from here and is no task's work exists nowhere else. And a script may add to its file in each run.
        sent = {name: entry for name in theirs["received"] if (entry := delivery.wanted.get(name)) and entry.is_file}
        own = [name for name, entry in sent.items() if not (products and products.is_as_left(self._place(name), entry))]
        self._save([*own, *(self._want_the_scripts_files(delivery, recorded) if recorded else ())])
        delivery.receive(channel, mode=0o777)
        channel.say(equal=list(delivery.equal))
        files = [name for name in delivery.wanted if name in delivery.equal and offers[name].entry.is_file]
        self._note(f"Fetched {text.counted(len(files), 'output file')}")
        if delivery.kept:
            self._note(f"Not replacing {some_of(delivery.kept)}, changed here. To get the host's, move yours away.")
        if delivery.unsteady:
            self._note(f"Not fetching {some_of(delivery.unsteady)}, which cannot be read or is still being written.")
        return delivery

    def _want_the_scripts_files(self, delivery: Delivery, recorded: RecordedFiles) -> list[str]:
        """Want the host's newer version of what only the script has written here, and return those names."""
        for name in delivery.kept:
            path, offered = self._place(name), delivery.offers[name].entry
            is_the_scripts = path not in recorded.outputs and recorded.is_of_a_script(path)
            if is_the_scripts and offered.is_file and offered.stamp[1] > os.stat(path).st_mtime_ns:
                delivery.wanted[name] = entry_at(path, {})
        wanted = [name for name in delivery.kept if name in delivery.wanted]
        delivery.kept = [name for name in delivery.kept if name not in delivery.wanted]
        return wanted

    def _save(self, names: list[str]) -> None:
        if names:
            folder = schema.values_folder(Path(self._journal)) / "replaced"
            saved = os.path.relpath(save_copies({name: self._place(name) for name in names}, str(folder)))
            self._note(f"Replacing {some_of(names)}, which the run has written anew. Yours are kept in {saved}.")
