"""The back end for `ssh://ada,me@bee`, which is a list of back ends with a `SshServer` for each host."""

import contextlib
import math
import os
import shutil
import threading
from collections.abc import Sequence

from ...backends.base import Backend, Settings
from ...backends.several.backend import HeldBatch, Several
from ...backends.several.member import Member
from ...errors import BackendError, FarcallError
from ...journal.roots import copied_folder
from ...shipping.origins import installed_origin
from .. import ssh
from ..addresses import checked_host
from ..project import needs_of
from .arrivals import WritableHome
from .server import SshServer


class SshBackend(Several):
    """Connects to all hosts at once, and is open as soon as one of them is ready."""

    def __init__(self, settings: Settings) -> None:
        hosts = _hosts_of(settings.target)
        if settings.options:
            raise TypeError(f"the ssh back end has no option {next(iter(settings.options))!r}")
        if os.name != "posix":
            raise BackendError(
                'on Windows, farcall starts no Dask cluster. Use "dask://HOST:PORT", or farcall run --on'
            )
        if not installed_origin("distributed"):  # Hosts get the client's version.
            raise ImportError("No module named 'distributed'")
        if not shutil.which("ssh"):
            raise BackendError("there is no ssh on the PATH. Install OpenSSH's client.")
        if (project := copied_folder()) == os.sep:
            raise BackendError("hosts get a copy of the project's folder, which cannot be /. Work in another folder.")
        self._request = {"needs": needs_of(packages=["distributed"]), "project": project, "first_folder": os.getcwd()}
        self._home = WritableHome(project)
        self._servers: list[SshServer] = []
        self._has_news = threading.Event()
        super().__init__(settings._replace(target=[f"ssh://{host}" for host in hosts]), patience=math.inf)
        try:
            ssh.archive()  # Once, and not by each host's thread.
            for server in self._servers:
                server.start()
            self._await_a_host()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for server in self._servers:
            server.ask_to_close()
        super().close()
        self._home.close()

    def _open(self, settings: Settings) -> Backend:
        self._servers.append(server := SshServer(settings, self._home, self._request, self._take_news))
        return server

    def _leave_with_a_member(self, held: HeldBatch, others: Sequence[Member], fitting: Sequence[Member]) -> None:
        """A batch waits here for the first free slot, unless it is to avoid every host that could run it."""
        if not fitting and (able := [member for member in others if member.meets(held.batch.resources)]):
            self._send(held, able[0])

    def _take_news(self) -> None:
        with contextlib.suppress(BackendError):  # Every member is closed.
            self.workers()
        self._has_news.set()

    def _await_a_host(self) -> None:
        while not any(server.workers() for server in self._servers):
            if all(server.trouble for server in self._servers):
                raise BackendError(f"no host can be used. {self.waiting_for()}")
            self._has_news.wait()
            self._has_news.clear()


def _hosts_of(url: str) -> list[str]:
    """Return the hosts of a URL as `ssh` takes them, each once."""
    names = [name.strip().removeprefix("ssh://") for name in url.removeprefix("ssh").removeprefix("://").split(",")]
    hosts = [name.removesuffix("/") for name in names if name]
    if not hosts:
        raise BackendError('the URL names no host. Write it as "ssh://ada,me@bee".')
    for host in hosts:
        if host.count(":") == 1:
            raise BackendError(
                f"{host!r} is not a host. Give NAME or USER@NAME; ports and options go in ~/.ssh/config."
            )
    try:
        return list(dict.fromkeys(map(checked_host, hosts)))
    except FarcallError as error:
        raise BackendError(str(error)) from None
