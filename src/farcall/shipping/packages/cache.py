"""Keeps farcall's own folder on a machine, which holds packages and environments from one run to the next.

Many processes use it at once, and any may be killed halfway, so each entry appears whole or not at all.
"""

import contextlib
import glob
import hashlib
import json
import os
import platform
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence

from ...system.private import make_private_folder
from ...system.turns import turn_at
from ..bootstrap import private_folder

# By this name, what lies in a folder is known not to be the user's own.
_INSTALLED = "site-packages"


def cache_folder() -> str:
    """The cache in the user's home; or one among the temporary files, if that is not the user's alone to write."""
    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "farcall")
    with contextlib.suppress(OSError):
        if os.path.isabs(folder):
            make_private_folder(folder)
            if os.access(folder, os.W_OK):
                return folder
    return private_folder()


def platform_name() -> str:
    """Return a name for this Python and system, under which its entries are kept. Unlike machines may share a home."""
    python = f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}"
    return "-".join([python, sysconfig.get_platform(), *filter(None, platform.libc_ver())])


def place(kind: str, name: str) -> str:
    folder = os.path.join(cache_folder(), platform_name(), kind)
    os.makedirs(folder, exist_ok=True)
    return os.path.join(folder, name)


def name_for(*content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]


def make_once(folder: str, fill: Callable[[str], object]) -> str:
    """Make `folder` unless it exists, and return it.

    `fill` makes a folder at the path that it is given. Nobody sees that until it is whole.
    """
    if os.path.isdir(folder):
        return folder
    with turn_at(f"{folder}.lock") as is_alone:
        if is_alone:
            for abandoned in glob.glob(f"{glob.escape(folder)}.draft-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if not os.path.isdir(folder):
            draft = f"{folder}.draft-{os.urandom(6).hex()}"
            try:
                fill(draft)
                os.rename(draft, folder)
            except OSError:
                if not os.path.isdir(folder):  # Where locks do not work, another may have been first.
                    raise
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def joined(folders: Sequence[str]) -> str:
    """One folder with the content of all. Packages reach each other's libraries by relative paths."""

    def fill(draft: str) -> None:
        for folder in folders:
            target = os.path.join(draft, _INSTALLED)
            shutil.copytree(folder, target, ignore=_not_packages_of(folder), copy_function=_link, dirs_exist_ok=True)

    return os.path.join(make_once(place("joined", name_for(sorted(map(os.path.basename, folders)))), fill), _INSTALLED)


def _not_packages_of(top: str) -> Callable[[str, list[str]], list[str]]:
    """Return a filter of what must not be copied: commands, and backports that would hide the standard library."""
    unwanted = {"bin", *sys.stdlib_module_names}
    return lambda folder, names: [name for name in names if folder == top and name.removesuffix(".py") in unwanted]


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        pass
    except OSError:
        shutil.copy2(source, target)
