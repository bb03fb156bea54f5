"""Folders and files that only this user can open, under names that another user could have taken first.

This module also travels to SSH hosts as source text, so it imports only the standard library.
"""

import os
import shlex
import stat
import sys


class NotPrivate(PermissionError):
    """Raised if another user owns a folder or a file, or could have changed what it holds."""


def make_private_folder(path: "str | os.PathLike[str]") -> None:
    """Make a folder that only this user can open, or check the one that is there.

    One that others could only read is closed. One that they could write is refused, since it may hold code of theirs.
    """
    os.makedirs(path, 0o700, exist_ok=True)
    if sys.platform == "win32":
        return  # Access lists decide there, and a folder inherits those of the user's profile.
    status = os.stat(path)
    _check_owner(path, os.lstat(path))  # A link may lead somewhere else a moment later.
    _check_owner(path, status)
    if _others_may_write(status):
        raise NotPrivate(
            f"other users can write in {path}. Delete it, or if you trust what it holds, "
            f"run: chmod 700 {shlex.quote(os.fspath(path))}"
        )
    if status.st_mode & 0o077:
        os.chmod(path, stat.S_IMODE(status.st_mode) & ~0o077)
        if os.stat(path).st_mode & 0o077:
            raise NotPrivate(f"the file system of {path} cannot keep other users out of it")


def is_private_folder(path: str) -> bool:
    """Whether this is a folder, and not a link to one, that only this user can open."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    if sys.platform == "win32":
        return stat.S_ISDIR(status.st_mode)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open` that creates the file if need be, and leaves it open to this user alone."""
    if sys.platform == "win32":
        return os.open(path, flags | os.O_CREAT)
    if os.path.islink(path):
        _check_owner(path, os.lstat(path))
    descriptor = os.open(path, flags | os.O_CREAT, 0o600)
    try:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):  # The user may have linked a log to /dev/null.
            _check_owner(path, status)
            if status.st_mode & 0o077:
                os.fchmod(descriptor, 0o600)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def others_may_change(status: os.stat_result) -> bool:
    """Return whether any user but this one and root can write the file that has this status."""
    if sys.platform == "win32":
        return False  # Access lists decide there, and a file inherits those of the user's profile.
    return status.st_uid not in (os.geteuid(), 0) or _others_may_write(status)


def _check_owner(path: "str | os.PathLike[str]", status: os.stat_result) -> None:
    # Sites make links from a home to a larger disk as root.
    is_sites_link = stat.S_ISLNK(status.st_mode) and status.st_uid == 0
    if status.st_uid != os.geteuid() and not is_sites_link:
        raise NotPrivate(f"{path} belongs to another user (uid {status.st_uid}). Have it removed, or choose another.")


def _others_may_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_personal_group(status.st_gid)


def _is_personal_group(gid: int) -> bool:
    """Return whether this group holds only the user.

    Many systems give each user a group of the same name, and let that group write in every new folder.
    """
    import grp
    import pwd

    try:
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
