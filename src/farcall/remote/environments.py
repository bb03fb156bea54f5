"""Builds on the host a virtual environment with the client's farcall and packages, ahead of the host's own."""

import os
import shlex
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path

from ..errors import FarcallError
from ..shipping.packages import cache
from ..shipping.packages.building import Builder
from ..shipping.packages.needs import Needs
from ..shipping.packages.requirements import Rules
from .channel import SshChannel

# In the home of the client's farcall.
TOOLS_FILE = "tools.zip"


def get_packages(needs: Needs, home: str, channel: SshChannel) -> None:
    """Get the packages that `needs` asks for, and put them on this process's path, after `home`."""
    rules, copies, told = Rules(os.path.join(home, TOOLS_FILE)), dict[str, str](), set[str]()

    def tell(names: str) -> None:
        if not told:
            channel.say(note=f"Building the environment: {names}")
        told.add(names)

    with tempfile.TemporaryDirectory(dir=cache.cache_folder(), prefix="copies-") as folder:
        while (built := Builder(needs, rules, copies, tell).build()).wanted:
            channel.say(wanted=built.wanted)
            for name in built.wanted:
                copies[name] = os.path.join(folder, name)
                with open(copies[name], "wb") as file:
                    channel.receive_file(file)
    if built.failures:
        raise FarcallError("\n".join(dict.fromkeys(built.failures.values())))
    if built.folder:
        sys.path.insert(sys.path.index(home) + 1, built.folder)


def python_with(own_folders: Sequence[str] = ()) -> str:
    """An interpreter that imports from those folders, and then as this process does. Batch jobs can start it too."""
    folders = [*own_folders, *filter(os.path.isdir, sys.path)]
    final = cache.place("environments", cache.name_for(sys.executable, sys.version, folders))
    python = os.path.join(final, "bin", "python")

    def fill(draft: str) -> None:
        venv.create(draft, symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": draft})
        Path(packages, "farcall.pth").write_text(f"import site; list(map(site.addsitedir, {folders!a}))\n")
        command = Path(draft, "bin", "farcall")
        command.write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.quote(python)} -m farcall "$@"\n'))
        command.chmod(0o755)

    cache.make_once(final, fill)
    return python


def variables_for(python: str) -> dict[str, str]:
    """Return the environment variables with which to start this interpreter.

    The host's PYTHONPATH is in the environment already, behind the client's packages.
    """
    path = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)])
    return {**{name: value for name, value in os.environ.items() if name != "PYTHONPATH"}, "PATH": path}
