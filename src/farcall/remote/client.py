"""The client's end of a connection: it has another host run a script or a command, or send its journal."""

import contextlib
import json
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
from . import copies, ssh
from .addresses import RunAddress, checked_host
from .channel import MESSAGE, STDIN, STDOUT, SshChannel, frame
from .launches import default_journal
from .mirror import digest_of, mirrored
from .project import SentProject, extras_for, needs_of

_CONNECTION_LOST = 255


def run_on(
    host: str,
    script: str,
    arguments: list[str],
    *,
    backend: str | None,
    journal: str | None,
    listed: Sequence[str],
    detach: bool,
    scheduler: str | None = None,
    sites: Sequence[Site] = (),
) -> tuple[int, RunAddress]:
    """Send a script's project to a host and run it there. Return its exit status, as far as known, and its address."""
    address = RunAddress(checked_host(host), journal or default_journal(mirrored(script)))
    project = SentProject(script, listed, backend, arguments, host, sites)
    for path in project.left_out:
        _note(f"Not sending {path}, which may be a secret. Name it with --file to send it.")
    files = {
        name: (digest_of(project.open(name)), project.is_executable(name), _path_of(source))
        for name, source in project.files.items()
    }

    def send_changes(channel: SshChannel, message: dict[str, Any]) -> None:
        channel.say(deleted=[name for name, path in message["unused"].items() if not os.path.isfile(path)])
        if changed := message["changed"]:
            _note(f"Sending {text.counted(len(changed), 'file')} to {host}")
        for name in changed:
            with project.open(name) as file:
                channel.send_file(file)

    talk = _Talk(address, {"changed": send_changes}, passes_interrupts=not detach)
    layout = {"script": mirrored(script), "folders": project.folders, "import_folders": project.import_folders}
    try:
        status = talk.ask(
            "run",
            needs=project.needs,
            address=str(address),
            script="" if os.path.isabs(script) else script,
            options=[f"--backend={backend}"] if backend else [],
            arguments=arguments,
            detach=detach,
            scheduler=scheduler,
            project={"files": files, **layout},
        )
    except (FarcallError, KeyboardInterrupt, BrokenPipeError) as error:
        if not talk.has_started:
            raise
        cause, name = error if isinstance(error, FarcallError) else "left the run", shlex.quote(str(address))
        _note(f"farcall: {cause}. The run goes on:\n  farcall logs --follow {name}\n  farcall cancel {name}")
        status = 130 if isinstance(error, KeyboardInterrupt) else _CONNECTION_LOST
    return status, address


def _path_of(source: str | bytes) -> str:
    return os.path.abspath(source) if isinstance(source, str) else ""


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


def fetch(address: RunAddress) -> int:
    """Copy a journal from another host into the working folder, with its values and its log."""
    arrival = copies.Arrival(os.path.basename(address.journal.rstrip("/")))
    with contextlib.closing(arrival):
        talk = _Talk(address, {"file": lambda channel, message: arrival.receive(message["file"], channel)})
        talk.ask("fetch", needs=needs_of(), **arrival.held())
        _note(f"Fetched {' and '.join(arrival.finish())}")
    return 0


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
        self._address, self._handlers, self._passes_interrupts = address, handlers, passes_interrupts
        self._output = output or sys.stdout.buffer
        self.has_started = False

    def ask(self, service: str, **request: object) -> int:
        host = str(self._address.host)
        with ssh.connect(host, same_python=service in ("run", "doctor")) as channel:
            channel.say(service=service, journal=self._address.journal, **request)
            try:
                while (status := self._take(channel, *channel.receive())) is None:
                    pass
            except EOFError:
                raise FarcallError(f"the connection to {host} was lost") from None
        return status

    def _take(self, channel: SshChannel, kind: bytes, data: bytes) -> int | None:
        if kind != MESSAGE:
            stream = self._output if kind == STDOUT else sys.stderr.buffer
            stream.write(data)
            stream.flush()
            return None
        message = json.loads(data)
        topic, content = next(iter(message.items()))
        if topic == "error":
            raise FarcallError(f"on {self._address.host}: {content}")
        if topic == "note":
            _note(content)
        elif topic == "wanted":
            _send_packages(content, channel)
        elif topic == "started":
            self.has_started = True
            if self._passes_interrupts:
                _pass_next_interrupt(channel)
        if topic in self._handlers:
            self._handlers[topic](channel, message)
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
    print(words, file=sys.stderr, flush=True)
