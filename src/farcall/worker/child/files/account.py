"""Works out, when a task has ended, which files its result depends on, and which of them later tasks may too."""

import os
from collections.abc import Iterable, Iterator

from ....protocol.files import Kind, Seen, Write
from ....system.file_states import Stamp, is_folder, stamp_of, tree_of
from .memory import Code, Memory, ReadLog
from .mentions import Mentions
from .states import States
from .trail import Access, Step


class _Use:
    """What a task did with one path. `before` is its stamp at first sight."""

    is_read = is_written = is_appended = is_passed_on = is_imported = False
    # As a `Path` among its arguments, and in its result; and as text in its result.
    is_given = is_returned = is_spelled_out = False
    # A word of a command, or a file in a folder that went to code which is not watched.
    is_mentioned = is_within = False
    # Its stamp when the task read it, unless it was passed on afterwards.
    when_read: Stamp | None = None

    def __init__(self, before: Stamp | None) -> None:
        self.before = before


class Account:
    """Of one task, which `began` at that time in nanoseconds."""

    def __init__(self, states: States, memory: Memory, code: Code, arguments: Mentions, began: int) -> None:
        self._states, self._memory, self._code, self._began = states, memory, code, began
        self._uses: dict[str, _Use] = {}
        self._trees: dict[str, dict[str, Stamp] | None] = {}
        self._listings: list[tuple[str, Step]] = []
        self._made_folders: set[str] = set()
        self._ran_others = False
        self.own: list[Seen] = []
        self.writes: list[tuple[Write, str, object]] = []
        # What it read, left unchanged, and has in its code's log: by path, the time of the last change.
        self.usual: dict[str, int] = {}
        states.relative.clear()
        self._texts = arguments.texts
        for use in self._uses_of(arguments.paths):
            use.is_given = True
        self._folders = {path for path, use in self._uses.items() if use.is_given}
        # A bare word is as likely a label that happens to be a folder's name.
        self._folders.update(self._normal(text) for text in self._texts if os.sep in text)

    def look_into(self, folder: str) -> None:
        """Before code that is not watched gets it."""
        if self._counts_whole(folder := self._states.absolute(folder)) and folder not in self._trees:
            self._trees[folder] = self._states.tree(folder)

    def follow(self, steps: Iterable[Step]) -> None:
        for access, spelled, found, is_import in steps:
            if not self._states.is_the_users(path := self._states.absolute(spelled)):
                continue
            if access is Access.LIST:
                self._listings.append((path, Step(access, spelled, found, is_import)))
                continue
            if access is Access.MAKE:
                self._made_folders.update([path] * (found is None))
                continue
            use = self._uses.get(path) or self._uses.setdefault(path, _Use(found))
            use.is_imported |= is_import
            if access in (Access.READ, Access.UPDATE) and not use.is_written:
                use.is_read, use.when_read = True, found
            use.is_written |= access in (Access.WRITE, Access.UPDATE)
            use.is_appended |= access is Access.APPEND
            if access >= Access.PASS_ON:
                use.is_passed_on |= access is Access.PASS_ON
                use.is_mentioned, use.when_read, self._ran_others = True, None, True

    def inputs_so_far(self) -> Iterator[Seen]:
        """What it has found and not changed."""
        for path, use in self._uses.items():
            is_input = use.before and not (use.is_written or use.is_appended or is_folder(use.before))
            if is_input and use.before and (stamp := stamp_of(path)) == use.before and stamp[2] < self._began:
                yield self._states.seen(Kind.FILE if use.is_read else Kind.GIVEN, path, stamp, in_full=True)
            elif is_input and use.when_read:
                yield self._states.seen(Kind.FILE, path, use.when_read, in_full=True)

    def close(self, result: Mentions) -> list[ReadLog]:
        """Returns the logs of the folders that it was given."""
        for use in self._uses_of(result.paths):
            use.is_returned = True
        self._folders.update(path for path, use in self._uses.items() if use.is_returned)
        for text in result.texts if self._uses else ():
            if spelled_out := self._uses.get(self._normal(text)):
                spelled_out.is_spelled_out = True
        touched = {folder for path in self._uses for folder in _above(path)} | {path for path, _ in self._listings}
        for path, use in list(self._uses.items()):
            if os.path.isdir(path) and (
                use.is_mentioned or use.is_returned or (path not in touched and not use.is_read)
            ):
                self._judge_folder(path, use)
        self._listed = {path for path, _ in self._listings}
        for path, use in self._uses.items():
            self._judge_file(path, use)
        removed = {path for path, use in self._uses.items() if use.is_written and not os.path.lexists(path)}
        for path, step in self._listings:
            self._judge_listing(path, step, removed)
        for folder in self._folders.intersection(above for _, path, _ in self.writes for above in _above(path)):
            self._note_filled(folder)
        return self._recall()

    def _recall(self) -> list[ReadLog]:
        """A task that names a file without opening it may have used what an earlier one read."""
        for name in self._memory.named.keys() & {*self._texts, *self._folders}:
            for path, seen in self._memory.named[name].items():
                if not ((use := self._uses.get(path)) and (use.is_read or use.is_written or use.is_mentioned)):
                    self.own.append(seen)
        return [self._memory.in_folder[folder] for folder in self._folders if folder in self._memory.in_folder]

    def _uses_of(self, paths: Iterable[str]) -> Iterator[_Use]:
        for path in (self._states.absolute(spelled) for spelled in paths if "\0" not in spelled):
            if not path.startswith(("/proc/", "/sys/")) and self._states.is_the_users(path):
                yield self._uses.get(path) or self._uses.setdefault(path, _Use(stamp_of(path)))

    def _normal(self, text: str) -> str:
        return os.path.normpath(os.path.join(self._states.folder, text))

    def _counts_whole(self, folder: str) -> bool:
        return folder not in self._code.outputs and not self._states.holds_the_work(folder)

    def _judge_folder(self, folder: str, use: _Use) -> None:
        """Compiled code or a program may have read or written any file in it."""
        if not self._counts_whole(folder):
            return
        after = tree_of(folder) if use.is_mentioned or use.is_returned else self._states.tree(folder)
        if after is None:
            self.own.append(self._states.seen(Kind.TOO_LARGE, folder, None))
            return
        before = self._trees.get(folder)
        if before is None:
            before = {name: stamp for name, stamp in after.items() if use.before and stamp[2] < self._began}
        if before == after and not use.is_returned:
            self._keep_input(folder, use, self._states.seen_tree(folder, after), self._names_of(folder, use))
            return
        # File by file, since more may be added to an output.
        for name in after:
            inner = self._uses.setdefault(os.path.join(folder, name), _Use(before.get(name)))
            inner.is_within = inner.is_within or use.is_given or use.is_returned
            inner.is_mentioned = True
        if before != after:
            self._note_filled(folder)

    def _note_filled(self, folder: str) -> None:
        change = Write.MADE, folder, self._began
        if change not in self.writes:
            self.writes.append(change)
            (self._code.outputs if folder in self._code.filled else self._code.filled).add(folder)

    def _judge_file(self, path: str, use: _Use) -> None:
        after, names = stamp_of(path), self._names_of(path, use)
        is_held = use.is_given or use.is_returned or use.is_spelled_out
        is_named = bool(is_held or names or use.is_within or not self._folders.isdisjoint(_above(path)))
        is_seen = use.is_read or use.is_written
        kind = Kind.RETURNED if use.is_returned else Kind.FILE if is_seen else Kind.GIVEN
        kind = Kind.SPELLED_OUT if use.is_spelled_out else kind
        if is_folder(after) or (after is None and not is_held and self._was_temporary(path, use)):
            self.own += [self._states.seen(kind, path, after)] if is_held else []
        elif use.is_appended and not is_seen:
            self.writes.append((Write.SHARED, path, None))
            self.own += [self._states.seen(Kind.LOG, path, after)] if use.is_returned else []
        elif use.is_written or use.is_appended:
            if after and (is_named or os.path.dirname(path) in self._listed):
                self.writes.append((Write.MADE, path, after))
            if is_held or (use.is_read and use.before) or (is_named and after):
                self.own.append(self._states.seen(kind, path, after))
        elif use.when_read and use.when_read[:2] != (after and after[:2]):
            self._keep_input(path, use, self._states.seen(Kind.UNCLEAR, path, None), names)
        elif (use.before and use.before[:2]) != (after and after[:2]):
            self.writes.append((Write.SUSPECTED if use.before and not use.is_returned else Write.MADE, path, after))
            kind = Kind.GIVEN if kind is Kind.FILE else kind
            self.own += [self._states.seen(kind, path, after)] if is_named else []
        elif after and self._ran_others and after[2] >= self._began:  # A program of its own made it.
            self.writes.append((Write.MADE, path, after))
            self.own.append(self._states.seen(Kind.GIVEN if kind is Kind.FILE else kind, path, after))
        elif use.is_read or use.is_passed_on or (after and use.is_mentioned and not use.is_within):
            self._keep_input(path, use, self._states.seen(kind, path, after), names)
        elif after or is_held:
            self.own.append(self._states.seen(kind, path, after))

    def _was_temporary(self, path: str, use: _Use) -> bool:
        is_made = path in self._made_folders or not self._made_folders.isdisjoint(_above(path))
        return is_made or bool(use.before and use.before[2] >= self._began and use.when_read is None)

    def _judge_listing(self, folder: str, step: Step, removed: set[str]) -> None:
        pattern, names = step.found
        if folder in self._made_folders or not self._made_folders.isdisjoint(_above(folder)):
            return
        if names is not None and not os.path.isdir(folder):  # It has tidied up.
            return
        names = [name for name in names or () if os.path.join(folder, name) not in removed]
        stamp = None if step.found[1] is None else (-1, 0, 0)
        use = _Use(None)
        use.is_imported = step.is_import
        seen = Seen(int(Kind.LISTING), self._states.recorded_path(folder), stamp, (pattern, *names))
        self._keep_input(folder, use, seen, [])

    def _names_of(self, path: str, use: _Use) -> list[str]:
        """The arguments that stand for this very file."""
        names = [path] if use.is_given or path in self._folders else []
        return names + [end for above in _above(path) if (end := path[len(above) + 1 :]) in self._texts]

    def _keep_input(self, path: str, use: _Use, seen: Seen, names: list[str]) -> None:
        memory, constants = self._memory, self._code.constants
        folder = next((place for place in (path, *_above(path)) if place in self._folders), "")
        # One task's own input may also be the reference of all.
        is_constant = not constants.isdisjoint([path, seen.path, *[os.path.basename(path)] * bool(names)])
        if use.is_imported:
            memory.everywhere.add(seen)
        elif is_constant or not (names or folder) or (not names and self._states.holds_the_work(folder)):
            self._code.log.add(seen)
            if seen.stamp and seen.stamp[2] and use.is_read:
                self.usual[path] = seen.stamp[2]
        elif not names:
            (memory.in_folder.get(folder) or memory.in_folder.setdefault(folder, ReadLog())).add(seen)
        if names:
            self.own.append(seen)
        for name in names:
            memory.named.setdefault(name, {})[path] = seen


def _above(path: str) -> Iterator[str]:
    while path := path.rpartition(os.sep)[0]:
        yield path
