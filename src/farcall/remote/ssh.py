"""Opens a connection by the system's `ssh`, and starts the client's own farcall as the agent at its far end.

The host needs only `sh` and a Python. A shell script finds that Python, and a short program asks for farcall's source
unless the host has it cached.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import io
import re
import shlex
import signal
import subprocess
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from .. import __version__
from ..errors import FarcallError
from ..shipping.packages.copying import tools
from ..shipping.runtime import bootstrap_source
from ..system import private
from .channel import SshChannel
from .environments import TOOLS_FILE

# They find a dead connection, for a user whose own configuration does not.
_KEEPING_ALIVE = "ServerAliveInterval=10", "ServerAliveCountMax=3"
# For a login that hangs; for one at which a person may be typing; and for installing Python.
_LOGIN_SECONDS, _PROMPT_SECONDS, _INSTALL_SECONDS = 60, 300, 900
_SSH_FAILED = 255
# Start-up files may print anything before this.
_MARK = "farcall-agent: "

# The login shell may be any, so it is only asked to run `sh`. That reads all within the braces before it runs any.
_FIND_PYTHON = """{{
start_if() {{ "$1" -c "import sys; sys.exit(not sys.version_info[:2] $2)" </dev/null >/dev/null 2>&1 &&
    exec "$1" -P -c {boot}; }}
start_from_uv() {{ start_if "$("$uv" python find --system --no-project {minor} </dev/null 2>/dev/null)" '{same}'; }}
for python in python{minor} python3 python ~/.local/bin/python{minor} ~/.pyenv/versions/{minor}.*/bin/python; do
    start_if "$python" '{same}'
done
uv=$(PATH=$PATH:~/.local/bin:~/.cargo/bin; command -v uv) && start_from_uv
start_if python3 '{tolerated}'
if [ -n "$uv" ]; then
    printf '\\n{mark}installing\\n'
    UV_PYTHON_INSTALL_BIN=0 "$uv" python install {minor} </dev/null >&2 && start_from_uv
fi
printf '\\n{mark}none %s\\n' "$(python3 -V 2>/dev/null </dev/null)"
exit
}}
"""
_BOOT = """
import os, sys
cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
home = os.path.join(cache, "farcall", "versions", {digest!r})
private = {{"__name__": "private"}}
exec({private!r}, private)
try:
    private["make_private_folder"](os.path.join(cache, "farcall"))
except private["NotPrivate"] as error:
    sys.exit(f"farcall: {{error}}")
except OSError as error:
    sys.exit(f"farcall: cannot write in {{cache}}: {{error.strerror}}")
is_there = os.path.isdir(home)
print("\\n{mark}" + ("has" if is_there else "lacks"), flush=True)
if not is_there:
    bootstrap = {{"__name__": "bootstrap"}}
    exec({bootstrap!r}, bootstrap)
    try:
        os.makedirs(os.path.dirname(home), exist_ok=True)
        home = bootstrap["unpack"](sys.stdin.buffer.read({size}), home)
    except OSError as error:
        sys.exit(f"farcall: cannot write in {{cache}}: {{error.strerror}}")
sys.path.insert(0, home)
from farcall.remote.agent import serve
serve(home)
"""


def _start(command: list[str]) -> "subprocess.Popen[bytes]":
    # Ctrl-C is for this process to act on.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    finally:
        signal.signal(signal.SIGINT, handler)


@contextlib.contextmanager
def connect(
    host: str, *, same_python: bool, start: Callable[[list[str]], "subprocess.Popen[bytes]"] = _start
) -> Iterator[SshChannel]:
    """Give a channel to an agent on the host. By default what `ssh` says goes to the user, as do its prompts."""
    configured = _configuration(host)
    options = ["-oRemoteCommand=none"]
    if not configured.get("serveraliveinterval"):
        options += (f"-o{option}" for option in _KEEPING_ALIVE)
    try:
        ssh = start(["ssh", "-T", *options, "--", host, "sh"])
    except OSError as error:
        raise FarcallError(f"cannot run ssh to reach {host}: {error.strerror}. Install OpenSSH's client.") from error
    assert ssh.stdin and ssh.stdout
    channel = SshChannel(ssh.stdout, ssh.stdin)
    try:
        channel.write(_opening(same_python))
        if _greeting(ssh, ssh.stdout, host, configured.get("connecttimeout", 0)) == "lacks":
            channel.write(archive())
        yield channel
    except BaseException:
        ssh.terminate()
        raise
    finally:
        with contextlib.suppress(OSError):
            ssh.stdin.close()
        try:
            ssh.wait(5)
        except subprocess.TimeoutExpired:
            ssh.kill()


def _configuration(host: str) -> dict[str, int]:
    """Return the numbers in the user's configuration for a host. What is wrong with it is told on connecting."""
    try:
        shown = subprocess.run(["ssh", "-G", "--", host], stdin=subprocess.DEVNULL, capture_output=True).stdout
    except OSError:
        return {}
    return {name.decode(): int(number) for name, number in re.findall(rb"^(\w+) (\d+)\r?$", shown, re.MULTILINE)}


def _opening(same_python: bool) -> bytes:
    digest = hashlib.sha256(archive()).hexdigest()[:24]
    boot = _BOOT.format(
        digest=digest,
        size=len(archive()),
        bootstrap=bootstrap_source(),
        private=inspect.getsource(private),
        mark=_MARK,
    )
    same = f"== {sys.version_info[:2]}"
    tolerated = same if same_python else ">= (3, 11)"
    return _FIND_PYTHON.format(
        boot=shlex.quote(boot), minor=_minor(), same=same, tolerated=tolerated, mark=_MARK
    ).encode()


def _minor() -> str:
    return "{}.{}".format(*sys.version_info)


def _greeting(ssh: "subprocess.Popen[bytes]", lines: IO[bytes], host: str, seconds_to_connect: int) -> str:
    seconds = seconds_to_connect + (_PROMPT_SECONDS if sys.stderr.isatty() else _LOGIN_SECONDS)
    answer = _next_answer(ssh, lines, host, seconds)
    if answer == "installing":
        print(f"Installing Python {_minor()} on {host} with uv", file=sys.stderr)
        answer = _next_answer(ssh, lines, host, _INSTALL_SECONDS)
    if answer.startswith("none"):
        found = answer.removeprefix("none").strip()
        raise FarcallError(
            f"{host} has {f'{found}, but ' if found else ''}no Python {_minor()}, which this machine runs. "
            f"Put python{_minor()} or uv on the PATH of `ssh {host} COMMAND`, for example by a line at the top of "
            "~/.bashrc there; or run farcall here with the version that it has, if that is 3.11 or later."
        )
    return answer


def _next_answer(ssh: "subprocess.Popen[bytes]", lines: IO[bytes], host: str, seconds: float) -> str:
    is_late = threading.Event()

    def give_up() -> None:
        is_late.set()
        ssh.terminate()

    timer, last = threading.Timer(seconds, give_up), ""
    timer.start()
    try:
        while line := lines.readline(4096).decode(errors="replace"):
            if line.startswith(_MARK):
                return line.removeprefix(_MARK).strip()
            last = line.strip() or last
    finally:
        timer.cancel()
    if is_late.is_set():
        raise FarcallError(f"{host} did not answer within {seconds} s. Does `ssh {host} true` work?")
    if ssh.wait() == _SSH_FAILED:
        raise FarcallError(f"cannot connect to {host}, or log in there, for the reason that ssh gave above")
    raise FarcallError(f"the login on {host} ended with status {ssh.returncode}, and did not run `sh`. {last}".strip())


@functools.cache
def archive() -> bytes:
    """All of farcall, since the host is a client in its turn. Equal sources give equal bytes."""
    package = Path(__file__).parents[1]
    paths = sorted(path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    files = {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in paths}
    metadata = importlib.metadata.distribution("farcall").read_text("METADATA") or ""
    files |= {TOOLS_FILE: tools(), f"farcall-{__version__}.dist-info/METADATA": metadata.encode()}
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as zipped:
        for name, content in files.items():
            zipped.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    return out.getvalue()
