"""Run any Python function on any cluster, and finish."""

import importlib as _importlib
import typing as _typing

from . import former_names as _former_names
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
from .packing import randomness as _randomness  # noqa: F401 (It notices the seeds that the script sets.)
from .packing.hooks.on_import import when_imported as _when_imported
from .shipping.world import recording as _recording

if _typing.TYPE_CHECKING:
    from .api.arrays import Array
    from .api.executor import Executor
    from .api.replaying import replay
    from .api.waiting import cancel, wait
    from .integrations.install import install
    from .journal.notebook.table import records
    from .journal.reading import read_journal
    from .packing.check import check
    from .packing.pickler import dumps, loads
    from .packing.registry import register
    from .packing.residents import per_worker, share
    from .shipping.placement import locate
    from .work.expressions import index
    from .worker.checkpoints import checkpoint, restore

__version__ = "0.2.0"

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
    "cancel",
    "check",
    "checkpoint",
    "dumps",
    "index",
    "install",
    "loads",
    "locate",
    "per_worker",
    "read_journal",
    "records",
    "register",
    "replay",
    "restore",
    "share",
    "wait",
]

# Loaded on first use: a worker needs only the lower layers, and may have none of the client's dependencies.
_HOMES = {
    "Array": "api.arrays",
    "Executor": "api.executor",
    "cancel": "api.waiting",
    "checkpoint": "worker.checkpoints",
    "restore": "worker.checkpoints",
    "check": "packing.check",
    "dumps": "packing.pickler",
    "index": "planning.expressions",
    "install": "integrations.install",
    "loads": "packing.pickler",
    "locate": "shipping.placement",
    "per_worker": "packing.residents",
    "read_journal": "journal.reading",
    "records": "journal.notebook.table",
    "register": "packing.registry",
    "replay": "api.replaying",
    "share": "packing.residents",
    "wait": "api.waiting",
}


def _watch(library: str, rule_file: str) -> None:
    _when_imported(library, lambda: _importlib.import_module(f".packing.rules.{rule_file}", __name__).watch())


_former_names.keep_importable()
_recording.start()

# Some handles can travel only if farcall saw them being made.
_watch("pyenergyplus.api", "energyplus_strays")
_watch("numba.core.ccallback", "numba_pointers")

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            value = globals()[name] = getattr(_importlib.import_module(f".{_HOMES[name]}", __name__), name)
        except ModuleNotFoundError as error:
            return _unusable(name, error)
        return value

    def _unusable(name: str, cause: ModuleNotFoundError) -> type:
        """Stand in for a name, so that a worker can import a module with `from farcall import Executor`."""

        def refuse(*_: object, **__: object) -> None:
            raise ModuleNotFoundError(f"farcall.{name} needs the package {cause.name}", name=cause.name) from cause

        return type(name, (), {"__new__": refuse, "__class_getitem__": lambda cls, _: cls})

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
