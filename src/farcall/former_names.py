"""Keeps the old modules of public objects that have moved, because stored payloads and journal keys name them.

A pickle refers to a class or function by its module, so that module must stay importable for as long as the pickle may
be loaded. A key hashes the same name, so keys go on using the old one.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_HOMES = {
    "farcall.planning.expressions": "farcall.work.expressions",
    "farcall.running.arrays": "farcall.api.arrays",
    "farcall.running.executor": "farcall.api.executor",
    "farcall.running.waiting": "farcall.api.waiting",
    "farcall.storage.reading": "farcall.journal.reading",
    "farcall.worker.host": "farcall.worker.supervisor.host",
}
_FORMER_PACKAGES = ("farcall.running", "farcall.storage")

# What a journal key calls a module that has moved.
NAME_IN_KEYS = {new: old for old, new in _NEW_HOMES.items()}


class _FormerModules:
    """An import hook that makes each former module on demand, from the members of its new home."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in _NEW_HOMES or name in _FORMER_PACKAGES:
            return ModuleSpec(name, self, is_package=name in _FORMER_PACKAGES)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if home := _NEW_HOMES.get(module.__name__):
            members = vars(importlib.import_module(home))
            vars(module).update({name: value for name, value in members.items() if not name.startswith("_")})


def keep_importable() -> None:
    sys.meta_path.append(_FormerModules())
