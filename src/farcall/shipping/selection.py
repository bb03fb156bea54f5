"""Decides which files of a folder may be sent with the user's code.

Hidden files, caches, environments and journals are skipped. Secrets come in two degrees. Private keys and stores of
credentials never go. A file that only has a suspicious name may be data that a package needs, so it goes to workers,
but not unasked to a host that runs the whole script, where the copy would stay.
"""

import os
import re
from collections.abc import Iterator

from ..system.foreign_paths import relative

_SKIPPED_NAME = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|dask-worker-space|.*\.(egg-info|dist-info)|.*~"
    r"|.*\.farcall([-.].*)?"  # A journal changes in every run.
)
_SECRET_NAME = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)(_sk)?|.*\.(p12|pfx|ppk|jks|keystore|keytab)|credentials(\.json)?",
    re.IGNORECASE,
)
_SUSPICIOUS_NAME = re.compile(
    r"(.*[._-])?(token|secrets?|credentials|passwords?|api_?key)(\.(txt|json|ya?ml|toml|ini))?|.*\.(key|env)",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+(?:[\w+/]{4}|Proc-Type)")
_CODE_NAME = re.compile(r".*\.(py|so(\.\d+)*)")


def is_code(path: str) -> bool:
    return _CODE_NAME.fullmatch(path) is not None


def is_secret(path: str) -> bool:
    """Return whether the file is a private key or a store of credentials, by its name or by its first 64 KiB."""
    if _SECRET_NAME.fullmatch(os.path.basename(path)):
        return True
    if is_code(path):
        return False
    with open(path, "rb") as file:
        return _PRIVATE_KEY.search(file.read(64 * 1024)) is not None


def may_be_secret(path: str) -> bool:
    """Return whether the file's name, such as `token.txt` or `prod.env`, suggests that it holds a secret."""
    return not is_code(path) and _SUSPICIOUS_NAME.fullmatch(os.path.basename(path)) is not None


def is_environment(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, mark)) for mark in ("pyvenv.cfg", "conda-meta"))


def contains(folder: str, path: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def is_working_folder(folder: str) -> bool:
    """Whether the run takes place in or under `folder`, which then holds much besides what code needs."""
    real = os.path.realpath(folder)
    return contains(real, os.getcwd()) or contains(real, os.path.realpath(os.path.expanduser("~")))


def may_send(path: str, anchor: str) -> bool:
    """Whether a file or folder that was reached from the folder `anchor`, and not listed by name, may go."""
    for start, end in (anchor, path), (os.path.realpath(anchor), os.path.realpath(path)):
        steps = relative(end, start).split(os.sep)
        if any(_SKIPPED_NAME.fullmatch(step) for step in steps if step not in (os.curdir, os.pardir)):
            return False
    return _is_sendable(path)


def _is_sendable(path: str) -> bool:
    if os.path.isdir(path):
        return not is_environment(path)
    return os.path.isfile(path) and os.access(path, os.R_OK) and not is_secret(path)


def files_under(folder: str, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """The files to send for `folder`, in a fixed order. Links are followed, unless they lead back up."""
    above = (*_above, os.path.realpath(folder))
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    for entry in entries:
        if _SKIPPED_NAME.fullmatch(entry.name) or _is_of_a_journal(entry.path):
            continue
        if not (may_send(entry.path, folder) if entry.is_symlink() else _is_sendable(entry.path)):
            continue
        if not entry.is_dir():
            yield entry.path
        elif not entry.is_symlink() or not _leads_up(os.path.realpath(entry.path), above):
            yield from files_under(entry.path, above)


def _is_of_a_journal(path: str) -> bool:
    """Return whether the path is a journal or one of its files. Whatever its name, a journal has a lock in the folder
    beside it.
    """
    return os.path.exists(re.sub(r"(\.values|-wal|-shm|-journal)$", "", path) + ".values/lock")


def _leads_up(target: str, above: tuple[str, ...]) -> bool:
    return any(contains(target, folder) for folder in (*above, os.getcwd()))
