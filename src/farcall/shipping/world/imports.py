"""Notes what each import of one of the user's modules leaves behind, in that module and in others.

What it leaves in its own module becomes the baseline. What it leaves in another, as an entry in a registry, joins that
module's baseline, and a worker gets it by making the same import.
"""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Iterator, Sequence

from . import caches, circumstances, libraries
from .baselines import Assumption, Baseline, baselines, current_baseline
from .changes import Change, change_of
from .edits import ATTRIBUTE
from .owners import is_own_module, name_of, namespace_of
from .states import GlobalState, whole_value


class _Importing(threading.local):
    """Holds the state of one thread's outermost import."""

    def __init__(self) -> None:
        # The modules that it is within, from the outermost on.
        self.modules: list[types.ModuleType] = []
        # What the script had changed before it.
        self.earlier: dict[tuple[str, str], Change | None] = {}
        # Whether a task has been submitted within it. Such a module is a program, and no worker should import it.
        self.has_submitted = False


importing = _Importing()
# How often a baseline has been made or amended.
count = 0


@contextlib.contextmanager
def watching(module: types.ModuleType, text: bytes) -> Iterator[None]:
    """Around running the module's code, which is `text`."""
    name, left_over = name_of(module), dict(namespace_of(module))
    caches.count_clearings()  # Before the module can take the method from one of its caches.
    if not importing.modules:
        importing.has_submitted, importing.earlier = False, {}
        with sparing_the_import():
            for baseline in _all_but(name):
                for changed in baseline.changed_names():
                    importing.earlier[baseline.module, changed] = change_of(baseline, changed)
    elif not importing.has_submitted:
        with sparing_the_import():  # What the outer module has done so far is not this one's doing.
            _note_effects(name_of(importing.modules[-1]), namespace_of(importing.modules[-1]))
    importing.modules.append(module)
    try:
        with circumstances.recording(name, namespace_of(module)):
            yield
    finally:
        importing.modules.pop()
    if sys.modules.get(name) is module and is_own_module(name):
        with sparing_the_import():
            _note_end(name, text, left_over)
    if not importing.modules:
        importing.earlier = {}


def sparing_the_import() -> contextlib.suppress:
    """An object that cannot be looked at must not break an import. It is looked at again if a task can reach it."""
    return contextlib.suppress(Exception)


def _note_end(module: str, text: bytes, left_over: dict[str, object]) -> None:
    """`left_over` has the globals from before a reload."""
    if module in baselines:
        _send_tables_whole(module)
    baseline = note_import(module, text, [baselines[other].state(each) for other, each in importing.earlier])
    baseline.earlier = {link: change for link, change in importing.earlier.items() if change}
    # A reload leaves what the source does not bind, and a worker will not have that.
    for name in baseline.names():
        if name in left_over and left_over[name] is baseline.value(name) and name not in baseline.code.co_names:
            baseline.disown(name)
    if not importing.has_submitted:
        _note_effects(module, baseline.namespace)


def _send_tables_whole(reloaded: str) -> None:
    """A worker imports a plug-in only once, so its registries would not come out as they have after a reload."""
    for baseline in _all_but(reloaded):
        for name, modules in baseline.extended_by.items():
            if reloaded in modules:
                edits = functools.partial(whole_value, ((ATTRIBUTE, name),))
                baseline.assumptions.setdefault(name, Assumption(edits, assigned=frozenset()))


def note_import(module: str, text: bytes, older: Sequence[GlobalState] = ()) -> Baseline:
    global count
    baseline = baselines[module] = Baseline(module, text, older)
    count += 1
    for library in libraries.loaded():
        libraries.changed(library)
    return baseline


def _all_but(module: str) -> list[Baseline]:
    return [baseline for name in list(baselines) if name != module and (baseline := current_baseline(name))]


def _note_effects(module: str, namespace: dict[str, object]) -> None:
    """What an import has changed in other modules is not the script's doing: a worker imports the module too.

    An inner import answers for the modules that it holds something of, and the outermost one for all the rest.
    """
    others = _all_but(module)
    if importing.modules:
        values = list(namespace.values())
        held = {
            *map(name_of, values),
            *(v.__module__ for v in values if issubclass(type(v), type | types.FunctionType)),
        }
        others = [baseline for baseline in others if baseline.module in held]
    for baseline in others:
        for name in baseline.changed_names():
            if (baseline.module, name) not in importing.earlier:
                baseline.accept(name)
                baseline.extended_by.setdefault(name, set()).add(module)
