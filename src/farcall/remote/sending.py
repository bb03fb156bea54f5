"""Brings a host's copy of a project up to date for `farcall run --on`: its journals first, and then its files.

`ProjectSender` is the client's side, and `ProjectReceiver` the host's. Journals go first, so that after a kill no
file is there whose writer the journal does not know.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..display import text
from ..errors import FarcallError
from ..journal.merging.parcels import UnrelatedJournals
from ..journal.merging.project import RecordedFiles, note_copies, settle_folder, unrecorded_inputs
from ..journal.roots import root_for
from ..shipping import selection
from ..system.files import remove
from . import copies, launches
from .channel import SshChannel
from .ledger import Ledger, SentStart
from .mirror import ROOT, mirrored, name_of, on_host, original_of, real_place
from .outputs import RunsFolder
from .products import Products, mixed_warning, remove_outputs
from .project import SentProject
from .transfer import (
    Delivery,
    FileOffer,
    FileRole,
    changed_files,
    entry_at,
    entry_of,
    output_offers,
    remove_bytecode,
    save_copies,
    send_wanted,
    some_of,
)


class ProjectSender:
    """The client's side. `journals` has for each journal here the path of its copy on the host."""

    def __init__(
        self, project: SentProject, journals: Mapping[str, str], host: str, note: Callable[[str], None]
    ) -> None:
        self._project, self._journals, self._host, self._note = project, journals, host, note
        self._sources: dict[str, str | bytes] = dict(project.files)
        self._offers: dict[str, FileOffer] = {}
        # The names of the outputs that the user has changed.
        self._edited: list[str] = []
        self._digests: dict[tuple[str, tuple[int, int, int]], bytes] = {}

    def send(self, channel: SshChannel, nearby: list[str]) -> None:
        """`nearby` names the files that have crossed earlier, and which the host must not keep in an old version."""
        project = self._project
        channel.say(journals=list(self._journals.values()))
        for journal in self._journals:
            if channel.hear()["is_free"]:
                self._send_journal(journal, channel)
            else:
                self._note(f"Not merging {os.path.basename(journal)}, which a run on {self._host} has open.")
        self._offers |= {name: self._input_offer(name, source) for name, source in project.files.items()}
        spare = self._spare_offers(nearby)
        for path in project.left_out:
            self._note(f"Not sending {path}, which may be a secret. Name it with --file to send it.")
        channel.say(
            offers=self._offers | spare,
            packages=project.packages,
            spare=list(spare),
            edited=self._edited,
            folders=project.folders,
            sent={name: os.path.abspath(path) if isinstance(path, str) else "" for name, path in project.files.items()},
            listed={mirrored(path): os.path.abspath(path) for path in project.listed},
        )
        if wanted := channel.hear()["wanted"]:
            self._note(f"Sending {text.counted(len(wanted), 'file')} to {self._host}")
        send_wanted(channel, wanted, self._sources)

    def _send_journal(self, journal: str, channel: SshChannel) -> None:
        """Merge a journal into the host's, and offer the files that its tasks have written."""
        root, doubt = root_for(Path(journal).resolve(), self._project.script, os.curdir), ""
        if not launches.has_client(journal) and not settle_folder(journal, root):
            doubt = "the project may have changed while jobs were at work"
        inputs = unrecorded_inputs(journal, root, {})
        channel.say(doubt=doubt, read={mirrored(path): digest for path, digest in inputs.items()})
        try:
            copies.give(journal, channel)
        except UnrelatedJournals as error:
            self._note(f"Not sending the results in {os.path.basename(journal)}: {error}.")
            return
        recorded, outputs = RecordedFiles(journal, root), {}
        self._digests |= recorded.digests
        for path in recorded.outputs:
            if mirrored(path) in self._project.files or copies.journal_of(path):
                continue
            if _may_be_secret(path):
                self._project.left_out.append(path)
            else:
                outputs[mirrored(path)] = path
        self._sources |= outputs
        offers, products = output_offers(outputs, root, self._digests), Products(recorded)
        for name, offer in offers.items():
            is_elsewhere = recorded.outputs[path := outputs[name]]
            if products.is_as_left(path, offer.entry) or (recorded.is_of_a_script(path) and not is_elsewhere):
                self._offers[name] = offer
            elif not is_elsewhere:
                self._offers[name] = offer
                self._edited.append(name)

    def _spare_offers(self, names: list[str]) -> dict[str, FileOffer]:
        """Offer those of these files that the script is not known to need. Like outputs, they replace no edit."""
        paths = {name: path for name in names if name not in self._offers and (path := original_of(name))}
        paths = {name: path for name, path in paths.items() if os.path.isfile(path) and not copies.journal_of(path)}
        self._sources |= paths
        return output_offers({name: os.path.realpath(path) for name, path in paths.items()}, "", self._digests)

    def _input_offer(self, name: str, source: str | bytes) -> FileOffer:
        if isinstance(source, bytes):
            return FileOffer(entry_of(source), FileRole.CODE)
        entry = entry_at(os.path.realpath(source), self._digests)
        if not entry or not entry.content:
            raise FarcallError(f"cannot read {source}, or it is still being written")
        is_code = selection.is_code(source) or name == mirrored(self._project.script)
        return FileOffer(entry, FileRole.CODE if is_code else FileRole.INPUT)


def _may_be_secret(path: str) -> bool:
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return is_readable and (selection.may_be_secret(path) or selection.is_secret(path))


class ProjectReceiver:
    """The host's side, for a start that has claimed its journal. `script` and `folder` are the ledger's names."""

    def __init__(self, channel: SshChannel, start: SentStart, script: str, folder: str) -> None:
        self._channel, self._start, self._script, self._folder = channel, start, script, folder
        # What the user is to be told, once the client listens again.
        self._notes: list[str] = []

    def receive(self) -> None:
        channel, start = self._channel, self._start
        os.makedirs(start.folder, exist_ok=True)
        channel.say(ready=True, nearby=Ledger.read().nearby(self._script, self._folder))
        merges = self._take_journals(channel.hear()["journals"])
        project = channel.hear()
        known = {journal: Products(RecordedFiles(journal, self._root_of(journal))) for journal in merges}
        before = Ledger.read()
        delivery = self._choose(project, known.values(), before)
        offered = set(map(real_place, delivery.offers))
        removed = [path for products in known.values() for path in products.to_remove(offered)]
        deleted = self._deleted(before, project["sent"])
        self._refuse_to_replace_a_journal(delivery)
        with Ledger.changing() as ledger:
            self._enter(ledger, delivery, [*deleted, *map(name_of, removed)], project)
            remove_outputs(removed)
            self._delete(deleted, before.inputs())
        self._save_the_hosts_versions(delivery, before.contents())
        for name in project["folders"]:
            os.makedirs(on_host(name), exist_ok=True)
        try:
            delivery.receive(channel, mode=0o700)
        finally:
            with Ledger.changing() as ledger:
                ledger.agreed |= delivery.equal
                arrived = delivery.wanted.keys() & delivery.equal.keys()
                ledger.received |= {name: delivery.equal[name].content for name in arrived}
        self._report(delivery)
        for journal, merge in merges.items():
            shared = {*map(real_place, delivery.equal), *removed}
            if mixed := known[journal].mixed_folders(shared, offered):
                shared.difference_update(mixed)
                self._notes.append(mixed_warning([self._shown(name_of(path)) for path in mixed], "on the host"))
            note_copies(journal, self._root_of(journal), delivery.digests(), shared)
            settle_folder(journal, self._root_of(journal), merge.earlier_ids)
        for note in self._notes:
            channel.say(note=note)
        for merge in merges.values():
            if merge.outdated:
                raise FarcallError(f"{merge.warning()}, for {start.address}. To use it, repeat this command.")

    def _choose(self, project: Mapping[str, Any], known: Iterable[Products], ledger: Ledger) -> Delivery:
        offers = {name: FileOffer.from_json(offer) for name, offer in project["offers"].items()}
        for products in known:
            offers = products.without_removed(offers, real_place)
        delivery = Delivery(offers, real_place)
        delivery.choose(ledger.contents(), ledger.digests())
        if edited := [name for name in project["edited"] if name in delivery.wanted]:
            # Its task would run again and overwrite it, and the next fetch would then replace the edit.
            delivery.decline(edited)
            names = some_of(list(map(self._shown, edited)))
            self._notes.append(f"Not sending {names}, changed since a task wrote it. Name it with --file to send it.")
        return delivery

    def _take_journals(self, journals: list[str]) -> dict[str, copies.Merge]:
        merges: dict[str, copies.Merge] = {}
        for journal in (os.path.realpath(on_host(name)) for name in journals):
            is_free = journal == os.path.realpath(self._start.journal) or not launches.is_live(journal)
            self._channel.say(is_free=is_free)
            if is_free:
                theirs = self._channel.hear()
                doubt = theirs["doubt"] or self._own_input(journal, theirs["read"])
                with contextlib.suppress(UnrelatedJournals):
                    merge = copies.take(journal, self._root_of(journal), self._channel, doubt)
                    merges.setdefault(journal, merge)
                    self._notes += merge.summary(f"the host's {os.path.basename(journal)}")
        return merges

    def _own_input(self, journal: str, read: Mapping[str, str]) -> str:
        """Tell of a file that the host has in a version of its own, if a task at home may have read it unseen."""
        if not read:
            return ""
        agreed, written = Ledger.read().contents(), RunsFolder(journal, self._folder).written()
        for name, digest in read.items():
            path = real_place(name)
            if path not in written and all(any(changed_files({path: each})) for each in (agreed.get(name, ""), digest)):
                return f"{self._shown(name)} is not as it was on the client"
        return ""

    def _root_of(self, journal: str) -> str:
        return root_for(Path(journal), self._start.script, self._start.folder)

    def _deleted(self, ledger: Ledger, sent: Mapping[str, str]) -> list[str]:
        """Return the names of the files that went with this script before, and that the client no longer has.

        Those that were listed in this folder count too. One that has been changed here stays, and so does one that
        farcall has made for another script as well.
        """
        own = ledger.sent.get(self._script, {})
        listed = tuple(f"{name}/" for name in ledger.listed.get(self._folder, {}))
        others = {name for script, files in ledger.sent.items() if script != self._script for name in files}
        earlier = {name for name, path in own.items() if path or name not in others}
        unused = (earlier | {name for name in others if f"{name}/".startswith(listed)}) - sent.keys()
        entries = {name: entry_at(on_host(name), {}) for name in unused if name in ledger.agreed}
        present = {name: entry.content for name, entry in entries.items() if entry}
        if own_versions := [self._shown(name) for name in present if present[name] != ledger.agreed[name].content]:
            self._notes.append(f"Not deleting {some_of(own_versions)}, which is gone here but changed on the host.")
        return [name for name in present if present[name] == ledger.agreed[name].content]

    def _delete(self, names: list[str], inputs: set[str]) -> None:
        """Data is kept aside, since the user may have deleted it at home only to make room."""
        if data := [name for name in names if name in inputs and not selection.is_code(name)]:
            self._save(data, "Removing {}, gone at home.")
        for path in map(on_host, names):
            remove(path)
            remove_bytecode(path)
            with contextlib.suppress(OSError):  # An empty folder would still be a package.
                os.removedirs(os.path.dirname(path))

    def _refuse_to_replace_a_journal(self, delivery: Delivery) -> None:
        for name in delivery.wanted:
            if journal := copies.journal_of(on_host(name)):
                raise FarcallError(f"{self._shown(name)} would replace a file of the journal {journal}. Rename it.")

    def _enter(self, ledger: Ledger, delivery: Delivery, deleted: list[str], project: Mapping[str, Any]) -> None:
        """Enter this start in the ledger, unless it would change what a live run was sent."""
        start = self._start
        spare = set(project["spare"])
        start.files = {name: offer.entry.content for name, offer in delivery.offers.items() if name not in spare}
        for other in ledger.starts:
            if held := list(spare & delivery.wanted.keys() & other.files.keys()):
                delivery.decline(held)
                self._notes.append(f"Not updating {some_of(list(map(self._shown, held)))}, which {other.address} uses.")
            changes = (name for name in [*delivery.wanted, *deleted] if name in other.files)
            if names := [self._shown(name) for name in changes if other.files[name] != start.files.get(name)]:
                raise FarcallError(
                    f"this would change {some_of(names)} under {other.address}, which is still running. Wait for its "
                    "end, stop it with `farcall cancel`, or work in a copy of your folder."
                )
        ledger.starts.append(start)
        ledger.sent[self._script], ledger.listed[self._folder] = project["sent"], project["listed"]
        ledger.packages[self._folder] = project["packages"]

    def _save_the_hosts_versions(self, delivery: Delivery, agreed: Mapping[str, str]) -> None:
        """Keep a copy of each file that is to be replaced, unless it is as a client has had it."""
        own = [name for name, had in delivery.wanted.items() if had and had.is_file and had.content != agreed.get(name)]
        if own:
            self._save(own, "Replacing {}, changed on the host.")

    def _save(self, names: list[str], note: str) -> None:
        paths = {name.removeprefix(f"{ROOT}/"): real_place(name) for name in names}
        saved = save_copies(paths, on_host(f"{ROOT}/.replaced"))
        self._notes.append(f"{note.format(some_of(list(map(self._shown, names))))} The host's are kept in {saved}.")

    def _report(self, delivery: Delivery) -> None:
        if names := list(map(self._shown, delivery.unsteady)):
            if any(delivery.offers[name].role is not FileRole.OUTPUT for name in delivery.unsteady):
                raise FarcallError(f"{some_of(names)} changed on the way here. Give the command again.")
            self._notes.append(f"Not sending {some_of(names)}, which cannot be read or is still being written.")
        if names := list(map(self._shown, delivery.kept)):
            self._notes.append(
                f"Not replacing {some_of(names)}, changed on the host. To send yours, delete the host's."
            )

    def _shown(self, name: str) -> str:
        return os.path.relpath(name, self._folder)


def link_into_project(journal: str, place: str) -> None:
    """Have a new journal lie at `place` in the project's copy, with a link at its own path, if that is above the copy.

    The project's folder would else be the one with the journal, such as the home, and unlike the client's.
    """
    folder = os.path.dirname(journal)
    if not os.path.lexists(journal) and Path(place).parent.is_relative_to(folder) and os.path.dirname(place) != folder:
        os.makedirs(os.path.dirname(place), exist_ok=True)
        os.symlink(os.path.relpath(os.path.realpath(place), os.path.realpath(folder)), journal)
