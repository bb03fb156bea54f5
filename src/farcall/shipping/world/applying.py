"""Gives a worker's process the parts of the script's world, and takes back those that no longer hold.

A part waits until its module is imported, so nothing is imported for it. A module that the client has imported is
imported here as it was there: without the edits that the script made later.
"""

import contextlib
import functools
import importlib
import pickle
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from ...errors import UnpackError
from ...packing.hooks.on_import import when_import_ends, when_imported
from ...packing.parts import unpack
from ...packing.pickler import this_process
from . import edits, libraries, unseen_draws
from .owners import MACHINERY, is_library, library_of
from .payloads import load_edits
from .reenacting import as_on_the_client

# A bundle that starts with this is a part of the world.
MARK = b"farcall world\n"

# The payload is a pickle of the edits to one global of the user's module, or of one patch to an installed module.
EDITS, PATCH = "edits", "patch"
# The payload is a pickle of a library's settings.
SETTINGS = "settings"
# The payload names a module to import after this one. The worker may lack one that the script merely imports.
PLUG_IN, UNUSED_IMPORT = "plug-in", "unused import"
# The payload lists the user's modules that the client has imported.
IMPORTED = "imported"
# The payload lists the encoded edits that were in force when the client imported this module.
EARLIER = "earlier"
# The payload says how often the script has changed something that the executor's tasks could reach. It has no module.
REVISION = "revision"
# The payload says the same of what the initializer and the factories of `per_worker` objects can reach, and whether
# they may read variables.
SET_UP = "set-up"
# The payload has, by module, the client's import of it: a `reenacting.ClientsImport` as a plain tuple.
CIRCUMSTANCES = "circumstances"
# The payload has checksums of the globals of a module that the client imported before farcall.
CHECKSUMS = "checksums"


class WorldPart(NamedTuple):
    """A part of the world is one change, one library's settings or the like, which travels as a blob of its own.

    So a worker keeps the parts that stay the same when the script changes another. The calls that a journal keeps for
    `replay` hold these among their bundles, so this is a stored format.
    """

    kind: str
    module: str
    payload: Any

    def encode(self) -> bytes:
        return MARK + pickle.dumps(tuple(self), 5)

    @classmethod
    def decode(cls, data: bytes | memoryview) -> "WorldPart":
        return cls(*pickle.loads(data[len(MARK) :]))


class _Given:
    """Tracks a part that this process has. It is due once its module is there, then loaded, then in force."""

    def __init__(self, part: WorldPart) -> None:
        self.part = part
        self.is_due = self.is_loaded = self.is_in_force = False
        # While it is in force, what it replaced; and otherwise what it will put in place.
        self.other: Any = None

    def load(self) -> None:
        if self.part.kind in (PLUG_IN, UNUSED_IMPORT):
            _import_plug_in(self.part)
            self.is_in_force = True
        elif self.part.kind == CHECKSUMS:
            unseen_draws.check(self.part.module, self.part.payload)
            self.is_in_force = True
        elif self.part.kind != SETTINGS:
            self.other = load_edits(self.part.payload)
        self.is_loaded = True

    def swap(self) -> None:
        """Put the edits in force, or take them out. What a task has put in their place comes back with them."""
        made: list[edits.Edit] = []
        for edit in self.other:
            try:
                made.insert(0, edits.make(self.part.module, edit, is_undoing=self.is_in_force))
            except (LookupError, AttributeError, TypeError, ValueError) as error:
                if self.is_in_force:
                    continue  # A task has removed the object, and the edit with it.
                for undoing in made:
                    edits.make(self.part.module, undoing, is_undoing=True)
                name = edits.describe(self.part.module, edit.path)
                raise UnpackError(
                    f"the script has changed {name}, and the same change fails on {this_process()}: {error!r}"
                ) from error
        self.other, self.is_in_force = made, not self.is_in_force


class AppliedWorld:
    """Holds the parts of the script's world that one process has, and keeps them in force around its imports."""

    def __init__(self) -> None:
        self._held: dict[object, _Given] = {}
        # By library: the settings that an initializer has made, which hold whatever the client has.
        self._fixed: dict[str, libraries.SettingValues] = {}
        self._lock = threading.RLock()
        self._callbacks: dict[str, Callable[[], None]] = {}
        self._earlier: list[_Given] = []
        self._depth = 0
        self._is_settled = True
        # It goes around an import that the client has made too. A child replaces it.
        self.repeating: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext

    @property
    def revision(self) -> int:
        return max((held.part.payload for held in self._held.values() if held.part.kind == REVISION), default=0)

    @property
    def set_up(self) -> tuple[int, bool]:
        return max((held.part.payload for held in self._held.values() if held.part.kind == SET_UP), default=(0, False))

    def add(self, name: object, data: bytes | memoryview) -> None:
        """Take a part. It has no effect until `settle`."""
        self._held[name] = _Given(WorldPart.decode(data))
        self._is_settled = False

    def keep_only(self, names: Iterable[object]) -> set[object]:
        """Take back all other parts, and return their names. Those that stay are out of force until `settle`."""
        with self._lock:
            if gone := self._held.keys() - set(names):
                self._is_settled = False
                self._take_out(self._in_force(EDITS, PATCH))
                for held in map(self._held.pop, gone):
                    if held.part.kind == SETTINGS and held.is_in_force:
                        libraries.put(held.part.module, held.other | self._fixed.get(held.part.module, {}))
            return gone

    def settle(self) -> None:
        """Put in force the parts whose modules have been imported, and have the others wait for theirs."""
        if self._is_settled:
            return
        with self._paused():
            for held in list(self._held.values()):
                if not held.is_due and held.part.kind not in (IMPORTED, EARLIER, CIRCUMSTANCES, REVISION, SET_UP):
                    module = held.part.module
                    when_imported(module, self._callbacks.setdefault(module, functools.partial(self._arrived, module)))
        self._is_settled = True

    def import_what_it_waits_for(self) -> None:
        """Prepare for tasks that run at the same time, of which one could import a module under the others' feet.

        Edits are out of force during such an import, and a library's settings would reach only that task's thread.
        """
        parts = [held.part for held in self._held.values()]
        modules = [part.module for part in parts if part.kind == SETTINGS]
        if any(part.kind == EDITS for part in parts):
            modules += [part.module for part in parts if part.kind in (EDITS, PATCH)]
            modules += [module for part in parts if part.kind == IMPORTED for module in part.payload]
        for module in modules:
            with contextlib.suppress(Exception):  # A task that needs it gets the error.
                importlib.import_module(module)

    def give_this_thread_the_settings(self) -> None:
        """Put the settings in force here. Some libraries keep theirs for each thread."""
        with self._lock:
            for held in self._in_force(SETTINGS):
                library = held.part.module
                if libraries.changed(library) != unpack(held.part.payload) | self._fixed.get(library, {}):
                    self._put_settings(held)

    @contextlib.contextmanager
    def importing(self, module: str) -> Iterator[None]:
        """Around the import of one of the user's modules."""
        parts = [held.part for held in self._held.values()]
        records = [part.payload[module] for part in parts if part.kind == CIRCUMSTANCES and module in part.payload]
        fixed = {part.module: self._fixed.get(part.module, {}) for part in parts if part.kind == SETTINGS}
        if any(part.kind == IMPORTED and module in part.payload for part in parts):
            earlier = [
                data for part in parts if part.kind == EARLIER and part.module == module for data in part.payload
            ]
            with self._paused(), self._as_it_was(earlier), as_on_the_client(module, records, fixed), self.repeating():
                yield
            for held in self._in_force(SETTINGS):  # The module may have made its own, which the script then changed.
                self._put_settings(held)
        else:
            yield  # A plain call would import it now, into the world as it is.
        self._arrived(module)

    @contextlib.contextmanager
    def _as_it_was(self, encoded: list[bytes]) -> Iterator[None]:
        """Within, these edits are in force in place of those of the import around this one."""
        outer, self._earlier = self._earlier, []
        self._take_out(outer)
        try:
            earlier = [_Given(WorldPart.decode(data)) for data in encoded]
            for held in earlier:
                importlib.import_module(held.part.module)
                held.load()
            for held in earlier:
                held.swap()
                self._earlier.append(held)
            yield
        finally:
            self._take_out(self._earlier)
            self._earlier = outer
            for held in outer:
                held.swap()

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """The parts that are added within are taken back at the end."""
        kept = list(self._held)
        try:
            yield
        finally:
            self.keep_only(kept)

    @contextlib.contextmanager
    def initializing(self) -> Iterator[None]:
        """Around the executor's initializer."""
        yield
        sent = {held.part.module: unpack(held.part.payload) for held in self._in_force(SETTINGS)}
        for name in libraries.loaded(sent):
            given = sent.get(name, {})
            self._fixed[name] = {key: new for key, new in libraries.changed(name).items() if given.get(key) != new}

    def _arrived(self, module: str) -> None:
        waiting = [held for held in self._held.values() if held.part.module == module and held.part.kind != EARLIER]
        if all(held.is_due for held in waiting) or module not in sys.modules:
            return
        # The script found the libraries whole, and the code in its patches and plug-ins may need them so.
        if (outer := _outermost_library_import()) and when_import_ends(outer, functools.partial(self._arrived, module)):
            waiting = [held for held in waiting if held.part.kind == SETTINGS]
        with self._paused():
            for held in waiting:
                held.is_due = True
            # The module that is importing this library may use it at once.
            self._catch_up(SETTINGS, PATCH)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Within, the user's modules are as their imports left them. The outermost end applies all that is due."""
        with self._lock:
            if not self._depth:
                self._take_out(self._in_force(EDITS))
            self._depth += 1
        try:
            yield
        finally:
            with self._lock:
                try:
                    if self._depth == 1:
                        self._catch_up(SETTINGS, PATCH, PLUG_IN, UNUSED_IMPORT, CHECKSUMS, EDITS)
                except BaseException:
                    self._is_settled = False  # The next batch fails too, and does not run without the part.
                    raise
                finally:
                    self._depth -= 1

    def _catch_up(self, *kinds: str) -> None:
        # Loading may import further modules, whose parts then come due. So all is loaded before any edit is made.
        postponed: list[_Given] = []
        while waiting := [held for held in self._due(kinds) if not held.is_loaded and held not in postponed]:
            held = waiting[0]
            held.is_due = False  # So that an import which it causes does not come back to it.
            try:
                held.load()
            except UnpackError:
                if PLUG_IN in kinds:  # This is the outermost end, and the last chance.
                    raise
                postponed.append(held)  # It may hold something of a module whose import has not ended.
            finally:
                held.is_due = True
        for held in self._due(kinds):
            if held.part.kind == SETTINGS and not held.is_in_force:
                held.other, held.is_in_force = self._put_settings(held), True
            elif held.is_loaded and not held.is_in_force:
                held.swap()

    def _put_settings(self, held: _Given) -> libraries.SettingValues:
        library = held.part.module
        try:
            return libraries.put(library, unpack(held.part.payload) | self._fixed.get(library, {}))
        except Exception as error:
            raise UnpackError(f"the script's settings of {library} fail on {this_process()}: {error!r}") from error

    def _due(self, kinds: tuple[str, ...]) -> list[_Given]:
        return [held for held in self._held.values() if held.is_due and held.part.kind in kinds]

    def _in_force(self, *kinds: str) -> list[_Given]:
        return [held for held in self._held.values() if held.is_in_force and held.part.kind in kinds]

    def _take_out(self, in_force: list[_Given]) -> None:
        for held in reversed(in_force):
            held.swap()


def _outermost_library_import() -> ModuleSpec | None:
    """Of the imports of installed modules that have led here, the one that the user's code or a payload began."""
    spec = None
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "<module>" and (name := frame.f_globals.get("__name__")) in sys.modules:
            if not is_library(frame.f_globals) or library_of(str(name)) in MACHINERY:
                break
            spec = frame.f_globals.get("__spec__") or spec
        frame = frame.f_back
    return spec


def _import_plug_in(part: WorldPart) -> None:
    try:
        importlib.import_module(part.payload)
    except Exception as error:
        text = f"the script imports {part.payload}, which fails on {this_process()}: {error!r}"
        if part.kind == PLUG_IN:
            raise UnpackError(text) from error
        print(f"farcall: {text}", file=sys.stderr)


world = AppliedWorld()
