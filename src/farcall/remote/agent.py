"""The host's end of a connection: it serves one request of a client, and ends with the connection.

It starts with only the standard library, and gets the packages that it needs from the request.
"""

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tty
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..errors import FarcallError
from ..shipping.packages.needs import Needs
from ..system.private import private_opener
from . import environments, launches, login, mirror
from .channel import STDERR, STDIN, STDOUT, SshChannel, frame, whole_frames
from .ledger import Ledger, SentStart
from .mirror import on_host


def serve(home: str) -> None:
    """Serve one request on the standard streams, and exit. `home` is the folder with the client's farcall."""
    channel = SshChannel(sys.stdin.buffer, open(os.dup(1), "wb"))  # noqa: SIM115
    os.dup2(2, 1)
    try:
        request = channel.hear()
        if request["service"] == "run":  # What a script needs depends on the files that were listed before.
            project = request["project"]
            channel.say(remembered=Ledger.read().remembered(project["script"], project["folder"]))
            request |= channel.hear()
        if request["service"] != "executor":
            login.find_scheduler()
        with _ending_with_the_connection():
            environments.get_packages(Needs.from_json(request.pop("needs")), home, channel)
        services: dict[str, Callable[..., int]] = {"run": _run, "command": _command, "doctor": _doctor, "fetch": _fetch}
        services["executor"] = _executor
        channel.say(status=services[request.pop("service")](channel, on_host(request.pop("journal")), **request))
    except (FarcallError, OSError) as error:
        channel.say(error=str(error))
    except EOFError:
        pass
    os._exit(0)  # A thread may be reading from the client.


@contextlib.contextmanager
def _ending_with_the_connection() -> Iterator[None]:
    """Within, this process and the installers that it starts are killed once the client has gone."""
    poll, is_over = select.poll(), threading.Event()
    poll.register(sys.stdin, getattr(select, "POLLRDHUP", select.POLLHUP))

    def watch() -> None:
        while not is_over.wait(0.5):
            if any(not events & select.POLLNVAL for _, events in poll.poll(0)):
                os.killpg(os.getpid(), signal.SIGKILL)

    with contextlib.suppress(PermissionError):  # It leads its session, and so its group.
        os.setpgid(0, 0)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _run(
    channel: SshChannel,
    journal: str,
    *,
    address: str,
    script: str,
    options: list[str],
    arguments: list[str],
    detach: bool,
    scheduler: str | None,
    project: dict[str, str],
    import_folders: list[str],
) -> int:
    from .sending import ProjectReceiver, link_into_project  # It needs the packages.

    with Ledger.changing() as ledger:
        ledger.note_ends()  # Now, since the claim leaves no trace of the last launch.
    folder, its_script = on_host(project["folder"]), on_host(project["script"])
    with contextlib.ExitStack() as stack:
        spool = None
        with launches.claim(journal, address) as record:
            link_into_project(journal, on_host(project["journal"]))
            start = SentStart(journal, address, its_script, folder, began=launches.last_sign_of(journal))
            ProjectReceiver(channel, start, project["script"], project["folder"]).receive()
            python = environments.python_with(list(map(on_host, import_folders)))
            if not detach:
                spool = stack.enter_context(tempfile.TemporaryFile(dir=os.path.dirname(journal)))
            words = [*options, "--", script or its_script, *arguments]
            env = environments.variables_for(python)
            keeper = launches.start(
                record, journal, words, python=python, folder=folder, env=env, spool=spool, scheduler=scheduler
            )
        channel.say(started=True)
        if spool:
            _listen(channel, lambda *_: launches.note(journal, stop=True), lambda: os._exit(0))
            return _relay(keeper, spool, channel)
    status, output = launches.early_failure(keeper, journal)
    channel.write(frame(STDERR, output))
    return status


def _relay(keeper: "subprocess.Popen[bytes]", spool: IO[bytes], channel: SshChannel) -> int:
    sent = 0
    while True:
        status = keeper.poll()
        if frames := whole_frames(os.pread(spool.fileno(), 1 << 20, sent)):
            sent += len(frames)
            channel.write(frames)
        elif status is not None:
            return abs(status)
        else:
            time.sleep(launches.POLL_SECONDS)


def _command(
    channel: SshChannel, journal: str, *, words: list[str | None], as_the_run: bool, terminal: dict[str, str]
) -> int:
    """Run `farcall WORDS`, with the journal in place of None."""
    filled = [journal if word is None else word for word in words]
    if as_the_run and (launch := launches.latest_launch(journal)):
        return _run_farcall(channel, launch.python, filled, launch.folder, terminal)
    return _run_farcall(channel, environments.python_with(), filled, None, terminal)


def _doctor(channel: SshChannel, _: str, *, words: list[str], sites: str) -> int:
    """Run `farcall doctor` in a folder whose `farcall.toml` holds the client's site."""
    mirror.make_root()
    with tempfile.TemporaryDirectory(prefix="doctor-", dir=on_host(mirror.ROOT)) as folder:
        with open(os.path.join(folder, "farcall.toml"), "w", encoding="utf-8", opener=private_opener) as file:
            file.write(sites)
        return _run_farcall(channel, environments.python_with(), words, folder, {})


def _run_farcall(
    channel: SshChannel, python: str, words: list[str], folder: str | None, terminal: dict[str, str]
) -> int:
    """Run the command, with its input and output passed through the channel, and return its exit status."""
    output, its_output = pty.openpty() if terminal else os.pipe()
    if terminal:
        tty.setraw(its_output)
    process = subprocess.Popen(
        [python, "-P", "-m", "farcall", *words],
        stdin=subprocess.PIPE,
        stdout=its_output,
        stderr=subprocess.PIPE,
        cwd=folder,
        env=environments.variables_for(python) | terminal,
    )
    os.close(its_output)
    assert process.stderr

    def pass_on(kind: bytes, data: bytes) -> None:
        assert process.stdin
        with contextlib.suppress(OSError, ValueError):
            if kind != STDIN:
                process.send_signal(signal.SIGINT)
            elif data:
                process.stdin.write(data)
                process.stdin.flush()
            else:
                process.stdin.close()

    _listen(channel, pass_on, process.kill)
    channel.say(started=True)
    pipes = {output: STDOUT, process.stderr.fileno(): STDERR}
    while pipes:
        for pipe in select.select(list(pipes), [], [])[0]:
            data = b""
            with contextlib.suppress(OSError):  # How a terminal ends.
                data = os.read(pipe, 1 << 16)
            channel.write(frame(pipes[pipe] if data else pipes.pop(pipe), data))
    return process.returncode if process.wait() >= 0 else 128 - process.returncode


def _fetch(channel: SshChannel, journal: str, **request: Any) -> int:
    from .fetching import serve_fetch  # It needs the packages.

    serve_fetch(channel, journal, **request)
    return 0


def _executor(channel: SshChannel, _: str, **request: Any) -> int:
    from .servers.host import serve_executor  # It needs the packages.

    serve_executor(channel, **request)
    os._exit(0)  # The channel no longer carries JSON.


def _listen(channel: SshChannel, on_frame: Callable[[bytes, bytes], object], on_end: Callable[[], object]) -> None:
    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                on_frame(*channel.receive())
        on_end()

    threading.Thread(target=listen, daemon=True).start()
