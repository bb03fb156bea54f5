"""Run any Python function on any cluster, and finish."""

import importlib as _importlib
import typing as _typing

from .errors import (
    BackendError,
    DependencyFailed,
    FarcallError,
    JournalError,
    PackError,
    ResourceError,
    TaskTimeout,
    UnpackError,
    WorkerLost,
)
from .packing.import_hooks import when_imported as _when_imported

if _typing.TYPE_CHECKING:
    from .integrations.install import install
    from .packing.check import check
    from .packing.pickler import dumps, loads
    from .packing.registry import register
    from .packing.residents import per_worker, share
    from .planning.expressions import index
    from .running.arrays import Array
    from .running.executor import Executor
    from .running.waiting import wait
    from .shipping.placement import locate
    from .storage.reading import read_journal

__version__ = "0.1.0"

__all__ = [
    "Array",
    "BackendError",
    "DependencyFailed",
    "Executor",
    "FarcallError",
    "JournalError",
    "PackError",
    "ResourceError",
    "TaskTimeout",
    "UnpackError",
    "WorkerLost",
    "check",
    "dumps",
    "index",
    "install",
    "loads",
    "locate",
    "per_worker",
    "read_journal",
    "register",
    "share",
    "wait",
]

# Loaded on first use: a worker has only the lower layers, and none of the client's dependencies.
_HOMES = {
    "Array": "running.arrays",
    "Executor": "running.executor",
    "check": "packing.check",
    "dumps": "packing.pickler",
    "index": "planning.expressions",
    "install": "integrations.install",
    "loads": "packing.pickler",
    "locate": "shipping.placement",
    "per_worker": "packing.residents",
    "read_journal": "storage.reading",
    "register": "packing.registry",
    "share": "packing.residents",
    "wait": "running.waiting",
}


def _watch(library: str, rule_file: str) -> None:
    _when_imported(library, lambda: _importlib.import_module(f".packing.rules.{rule_file}", __name__).watch())


# Some handles can travel only if farcall saw them being made.
_watch("pyenergyplus.api", "energyplus_strays")
_watch("numba.core.ccallback", "numba_pointers")

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
