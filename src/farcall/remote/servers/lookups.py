"""Fills a copy as its tasks look into it, so that they find what they would find at home.

A name that a task asks about or lists gets a placeholder: a file with the right size, time and permissions. Its content
comes when the task opens it. So a program that only looks at a large file, or writes it anew, costs no transfer.
Where not all accesses can be seen, a placeholder could be read as zeros, and so each gets its content at once.
"""

import collections
import contextlib
import os
import time
from collections.abc import Collection

from ...errors import FarcallError
from ...shipping.selection import contains
from ...system.file_states import FOLDER, identity_of
from ...worker.child.watching.trail import Access
from .accesses import NEEDS_CONTENT, is_in
from .contents import HostStamp
from .copies import HostCopy
from .home import OUTSIDE, CopyPlan, NotSent
from .versions import side_by_side

_MOST_LINKS = 40
_SECONDS_BETWEEN_TRIES = 0.05
_AS_TEXT = (
    "the task used {path}, which is a path on the client and not on this host. Give it to the task as a pathlib.Path, "
    "which is translated, or make it relative."
)


class WatchedCopy(HostCopy):
    """A copy that is told of each access just before it happens. Paths are the client's, as the task spells them."""

    def before(self, access: int, spelled: str, follows: bool, row: int) -> None:
        """Get ready for an access by the task at this position."""
        if not (path := self._look_up(spelled, follows)):
            return
        if path in self._refused:
            raise NotSent(self._refused[path])
        if access == Access.MAKE:
            self._claim(path)
        if (here := self._present(path)) == FOLDER:
            if access & Access.READ and access & Access.REMOVE:  # It is being renamed.
                self._bring_below(path)
            elif access & (Access.READ | Access.REMOVE | Access.MOVE):
                self._list(path)
            elif access == Access.MENTION and self._is_blind and not is_in(self._whole, path):
                self._fill(self._client.call("describe_for_unseen_use", path))
                self._whole.add(path)
        elif access & NEEDS_CONTENT:
            # A task that has read the file may still have it open, and must see its own changes there.
            if access & (Access.UPDATE | Access.MENTION) and path not in self._accesses.read:
                self._unshare(path)
            self._complete(path)
        elif access == Access.APPEND:
            self._will_append(path)
        elif access & Access.REPLACES and path in self._appended_from:
            self._complete(path, is_given=True)  # Its inode alone would no longer show that it is a placeholder.
        elif access == Access.WRITE:
            self._unshare(path)  # It is not emptied here, since the task's call may yet fail.
        is_empty = type(here) is HostStamp and not here.size
        self._accesses.note(path, access, row, is_there=here is not None, is_empty=is_empty)

    def before_listing(self, spelled: str) -> None:
        if (path := self._look_up(spelled, True)) and self._present(path) == FOLDER:
            if self._is_always_blind and not contains(self._project, path) and contains(path, self._project):
                raise NotSent(OUTSIDE.format(path=path, project=self._project))
            self._list(path)

    def before_inspection(self, spelled: str, opens: bool) -> None:
        """Get ready for a program that follows no link, and so wants the file itself and not only its content.

        `gzip` refuses a file that has other names, and `tar` minds if a folder changes while it reads that.
        """
        if not (path := self._look_up(spelled, False)):
            return
        self._unshare(path)
        if opens and self._present(path) == FOLDER:
            self._list(path)
            for name in os.listdir(self._root + path):
                self._unshare(f"{path}/{name}")

    def before_own_path(self, access: int, path: str, follows: bool) -> None:
        """Refuse a whole path of the client's project, unless it leads to that very folder or into this host's home."""
        if contains(self._project, os.path.expanduser("~")) and os.path.lexists(path):
            return
        is_used = follows or access & Access.CHANGES
        if is_used and self._client.call("is_missed", path, bool(access & Access.CHANGES), identity_of(self._project)):
            raise FarcallError(_AS_TEXT.format(path=path))

    def before_locking(self, path: str) -> None:
        """Wait until no other copy has the lock on a file."""
        self._has_locks |= self.is_in_a_batch
        while self.is_in_a_batch and not self._client.call("lock", self._root, path):
            time.sleep(_SECONDS_BETWEEN_TRIES)
        if not self.is_in_a_batch:  # The child may have ended meanwhile.
            self.end_batch()
        self._absent = set()  # The last holder may have made any of them.

    def go_blind(self) -> None:
        self._is_blind = True
        self._complete_all(list(self._placeholders))

    def _look_up(self, spelled: str, follows: bool) -> str:
        """Put what home has on the way to a path into the copy. Return where it leads, if it can lead anywhere."""
        names, path, links = collections.deque(spelled.split("/")), "", 0
        while names and links <= _MOST_LINKS:
            name = names.popleft()
            if name in ("", os.curdir, os.pardir):
                path = path.rpartition("/")[0] if name == os.pardir else path
                continue
            path += f"/{name}"
            try:
                here = self._present(path)
            except (OSError, ValueError):  # The task's own call will fail in the same way.
                return ""
            if here is None and self._may_be_at_home(path):
                self._ask_about(path, "/".join([path, *names]).rstrip("/"))
                here = self._present(path)
            if type(here) is str and (names or follows):
                if os.path.isabs(here) and not os.readlink(self._root + path).startswith(self._root):
                    return ""  # A task has made a link to a path of this host's.
                names.extendleft(reversed(here.split("/")))
                path, links = "" if os.path.isabs(here) else path.rpartition("/")[0], links + 1
            elif here != FOLDER and any(names):
                return ""
        return path if links <= _MOST_LINKS else ""

    def _may_be_at_home(self, path: str) -> bool:
        is_known = path in self._synced or path in self._refused or is_in(self._absent, path)
        return not (is_known or os.path.dirname(path) in self._listed or "__pycache__" in path)

    def _ask_about(self, path: str, whole: str) -> None:
        """Ask home about a path, and to save round trips also about the rest of the `whole` one that it starts."""
        plan: CopyPlan = self._client.call("placeholder", [path, whole], False)
        made = self._fill(plan, as_placeholders=True)
        self._absent |= {path, whole}
        self._absent -= plan.versions.keys()
        if self._is_blind:
            self._complete_all(made)

    def _claim(self, path: str) -> None:
        """Make a new folder at home first, so that of several tasks only one finds that it has made it."""
        here = self._present(path)
        is_new = here is None and path not in self._synced and path not in self._claimed
        # A task that waits for a lock tries again and again.
        is_tried_again = here == FOLDER and path in self._synced and _is_empty(self._root + path)
        if "__pycache__" in path or not (is_new or is_tried_again):
            return
        if self._client.call("claim", self._root, path):
            self._claimed.add(path)
            if is_tried_again:
                os.rmdir(self._root + path)
                del self._synced[path]
        elif is_new:
            self._ask_about(path, path)

    def _list(self, folder: str) -> None:
        if folder in self._listed or is_in(self._absent, folder) or "__pycache__" in folder:
            return
        made = self._fill(self._client.call("placeholder", [folder], True), as_placeholders=True)
        self._listed.add(folder)
        if self._is_blind:
            self._complete_all(made)

    def _bring_below(self, folder: str) -> None:
        self._list(folder)
        paths = [f"{folder}/{name}" for name in os.listdir(self._root + folder)]
        side_by_side(self._store.transfers, lambda path: self._complete(path, is_given=True), paths)
        for path in paths:
            if self._present(path) == FOLDER:
                self._bring_below(path)

    def _complete_all(self, paths: Collection[str]) -> None:
        """Give placeholders their content. Those that may not have it go, and are refused when a task names them."""

        def complete(path: str) -> None:
            with contextlib.suppress(NotSent):
                self._complete(path)

        side_by_side(self._store.transfers, complete, paths)

    def _complete(self, path: str, *, is_given: bool = False) -> None:
        if not self._is_placeholder(path):
            return
        placeholder, is_given = self._placeholders[path], is_given or is_in(self._asked, path)
        try:
            version = (
                placeholder.version if placeholder.source else self._client.call("describe_opened", path, is_given)
            )
            self._give_content(path, version)
        except Exception as error:
            # Whatever the task makes of the missing file must not replace the one at home.
            self._refused[path] = str(error) if isinstance(error, NotSent) else f"{path} could not be sent: {error}"
            os.unlink(self._root + path)
            del self._synced[path], self._placeholders[path]
            raise NotSent(self._refused[path]) from None

    def _will_append(self, path: str) -> None:
        """Have only the new bytes go home, so that lines which tasks add on several hosts all reach the file there."""
        here, synced = self._present(path), self._synced.get(path)
        if self._accesses.is_rewritten(path):
            self._complete(path, is_given=True)  # The call that was to replace it may have failed.
        elif path not in self._appended_from and (here == (synced and synced.here) or self._is_placeholder(path)):
            self._unshare(path)
            if self._is_placeholder(path):
                self._placeholders[path].is_growing = True
            here = self._present(path)
            self._add_from(path, here.size if type(here) is HostStamp else 0)


def _is_empty(folder: str) -> bool:
    with os.scandir(folder) as entries:
        return next(entries, None) is None
