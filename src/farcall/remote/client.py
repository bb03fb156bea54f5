"""The client's end of a connection: it has another host run a script or a command, or send its journal."""

import os
import shlex
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import IO, Any

from ..backends.sites.files import as_toml
from ..backends.sites.site import Site
from ..display import text
from ..errors import FarcallError
from ..shipping.packages.copying import write_copy
from . import ssh
from .addresses import RunAddress, checked_host
from .channel import MESSAGE, STDIN, STDOUT, HostsError, SshChannel, frame, message_in
from .copies import is_journal
from .fetching import JournalFetcher
from .lacking import MissingModules, checked_packages, still_installed
from .launches import default_journal
from .mirror import mirrored
from .project import SentProject, extras_for, needs_of
from .sending import ProjectSender

_CONNECTION_LOST = 255


def run_on(
    host: str,
    script: str,
    arguments: list[str],
    *,
    backend: str | None,
    journal: str | None,
    listed: Sequence[str],
    packages: Sequence[str],
    detach: bool,
    scheduler: str | None = None,
    sites: Sequence[Site] = (),
) -> tuple[int, RunAddress]:
    """Send a script's project to a host and run it there. Return its exit status, as far as known, and its address."""
    address = RunAddress(checked_host(host), journal or default_journal(mirrored(script)))
    own_journal, packages = _counterpart(journal) if journal else default_journal(script), checked_packages(packages)

    def describe(channel: SshChannel, message: dict[str, Any]) -> None:
        """Say what the script needs, with all that the host remembers having been sent for it."""
        remembered, given = message["remembered"], set(map(os.path.abspath, listed))
        entries = [*listed, *(path for path in remembered["listed"] if path not in given and os.path.exists(path))]
        earlier = set(filter(os.path.isfile, remembered["sent"]))
        added = sorted({*packages, *still_installed(remembered["packages"])})
        project = SentProject(script, entries, backend, arguments, host, sites, packages=added, earlier=earlier)
        journals = {path: mirrored(path) for path in project.journals}
        if is_journal(own_journal):
            journals[os.path.abspath(own_journal)] = address.journal
        elif not journal and len(journals) == 1:
            ((path, name),) = journals.items()
            _note(f"The address of {os.path.basename(path)} is {RunAddress(address.host, name)}")
        sender = ProjectSender(project, journals, host, _note)
        talk.handlers["ready"] = lambda channel, message: sender.send(channel, message["nearby"])
        channel.say(needs=project.needs, import_folders=project.import_folders)

    talk = _Talk(address, {"remembered": describe}, passes_interrupts=not detach)
    try:
        status = talk.ask(
            "run",
            address=str(address),
            project={"script": mirrored(script), "folder": mirrored(os.curdir), "journal": mirrored(own_journal)},
            script="" if os.path.isabs(script) else script,
            options=[f"--backend={backend}"] if backend else [],
            arguments=arguments,
            detach=detach,
            scheduler=scheduler,
        )
    except (FarcallError, KeyboardInterrupt, BrokenPipeError) as error:
        if not talk.has_started:
            raise
        cause, name = error if isinstance(error, FarcallError) else "left the run", shlex.quote(str(address))
        _note(f"farcall: {cause}. The run goes on:\n  farcall logs --follow {name}\n  farcall cancel {name}")
        status = 130 if isinstance(error, KeyboardInterrupt) else _CONNECTION_LOST
    return status, address


def _counterpart(journal: str) -> str:
    """Return the journal here that goes with one on a host: that of the same relative path, or what `fetch` makes."""
    is_here = not os.path.isabs(journal) and is_journal(journal)
    return journal if is_here else _name_of(journal)


def _name_of(journal: str) -> str:
    return os.path.basename(journal.rstrip("/"))


def command_on(
    address: RunAddress, words: Sequence[str | None], *, output: IO[bytes] | None = None, as_the_run: bool = False
) -> int:
    """Run `farcall WORDS` there, with the journal for None. `as_the_run` gives it the run's packages, and our input."""
    terminal = {}
    if not output and sys.stdout.isatty():
        columns, lines = shutil.get_terminal_size()
        terminal = {"COLUMNS": str(columns), "LINES": str(lines), "TERM": os.environ.get("TERM", "dumb")}
    talk = _Talk(address, {"started": _pass_input} if as_the_run else {}, output=output, passes_interrupts=True)
    return talk.ask("command", needs=needs_of(), words=words, as_the_run=as_the_run, terminal=terminal)


def doctor_on(site: Site, timeout: float | None) -> int:
    """Have a site's host run `farcall doctor` for it."""
    talk = _Talk(RunAddress(checked_host(site.host or site.name), ""), {}, passes_interrupts=True)
    words = ["doctor", *([f"--timeout={timeout}"] if timeout else []), "--", site.name]
    sites = as_toml({site.name: site.table_for_its_host()})
    return talk.ask("doctor", needs=needs_of(extras=extras_for(site.backends)), words=words, sites=sites)


def fetch(address: RunAddress, *, outputs: bool) -> int:
    """Merge another host's journal into the one in the working folder, and bring its log and perhaps its outputs."""
    fetcher = JournalFetcher(_name_of(address.journal), str(address.host), _note, outputs=outputs)
    return _Talk(address, {"ready": fetcher.fetch}).ask("fetch", needs=needs_of(), **fetcher.request)


class _Talk:
    """One request to an agent, from connecting to its exit status.

    It shows the agent's output and notes itself. `handlers` take further messages, by their first key.
    """

    def __init__(
        self,
        address: RunAddress,
        handlers: dict[str, Callable[[SshChannel, dict[str, Any]], None]],
        *,
        output: IO[bytes] | None = None,
        passes_interrupts: bool = False,
    ) -> None:
        self._address, self.handlers, self._passes_interrupts = address, handlers, passes_interrupts
        self._output = output or sys.stdout.buffer
        self._missing, self.has_started = MissingModules(), False

    def ask(self, service: str, **request: object) -> int:
        host = str(self._address.host)
        with ssh.connect(host, same_python=service in ("run", "doctor")) as channel:
            channel.say(service=service, journal=self._address.journal, **request)
            try:
                while (status := self._take(channel, *channel.receive())) is None:
                    pass
            except EOFError:
                raise FarcallError(f"the connection to {host} was lost") from None
            except HostsError as error:
                raise FarcallError(f"on {host}: {error}") from None
        if self._output is sys.stdout.buffer and (advice := self._missing.advice(host)):
            _note(advice)
        return status

    def _take(self, channel: SshChannel, kind: bytes, data: bytes) -> int | None:
        if kind != MESSAGE:
            stream = self._output if kind == STDOUT else sys.stderr.buffer
            stream.write(data)
            stream.flush()
            self._missing.read(data)
            return None
        message = message_in(data)
        topic, content = next(iter(message.items()))
        if topic == "note":
            _note(content)
        elif topic == "wanted":
            _send_packages(content, channel)
        elif topic == "started":
            self.has_started = True
            if self._passes_interrupts:
                _pass_next_interrupt(channel)
        if topic in self.handlers:
            self.handlers[topic](channel, message)
        return int(content) if topic == "status" else None


def _send_packages(names: list[str], channel: SshChannel) -> None:
    _note(f"Copying {', '.join(names)} from this machine")
    for name in names:
        with tempfile.TemporaryFile() as file:
            write_copy(name, file)
            file.seek(0)
            channel.send_file(file)


def _pass_next_interrupt(channel: SshChannel) -> None:
    """The first Ctrl-C goes to what runs there, and the second ends this process."""

    def pass_on(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        channel.say(interrupt=True)

    signal.signal(signal.SIGINT, pass_on)


def _pass_input(channel: SshChannel, _: object) -> None:
    def pass_on() -> None:
        while channel.write(frame(STDIN, data := os.read(0, 1 << 16))) and data:
            pass

    threading.Thread(target=pass_on, daemon=True).start()


def _note(words: str) -> None:
    print(text.harmless(words), file=sys.stderr, flush=True)
