"""Turns what the user named, a URL or a cluster object, into an open back end.

An adapter's module is imported only when it is asked for, so that no engine has to be installed but the one in use.
"""

import contextlib
import importlib
import re
from collections.abc import Iterator

from ..errors import BackendError
from .base import Backend, Settings

ENTRY_POINT_GROUP = "farcall.backends"

# Scheme -> module here, class, and the extra that installs its engine.
_BUILT_IN = {
    "local": ("local", "LocalBackend", ""),
    "dask": ("dask.backend", "DaskBackend", "dask"),
    "ray": ("ray.backend", "RayBackend", "ray"),
    "slurm": ("slurm.backend", "SlurmBackend", ""),
    "gridengine": ("gridengine.backend", "GridEngineBackend", ""),
    "hq": ("hyperqueue.backend", "HyperQueueBackend", "hyperqueue"),
    "dispy": ("dispy.backend", "DispyBackend", "dispy"),
    # It builds on `farcall run --on`, and so is plugged in from a layer above.
    "ssh": (".remote.servers.backend", "SshBackend", "dask"),
}
_REQUIREMENTS = {"dask": "dask[distributed]", "ray": "ray[client]"}
_FORMS = (
    '"local", "dask", "dask://host:port", a Dask client or cluster, "ray", "ray://host:port", '
    '"slurm", "gridengine", "hq:///server/dir", "dispy://host1,host2", "ssh://host1,host2", or a list of these'
)
_MEANT = {
    "tcp": 'For a Dask scheduler, write "dask://" in place of "tcp://".',
    "tls": "For a Dask scheduler with TLS, pass a Client that is connected to it.",
}


def scheme_of(target: object) -> str:
    """Return the name of the back end that a URL or an object stands for."""
    if isinstance(target, str):
        match = re.fullmatch(r"([A-Za-z][\w+.-]*)(://.*)?", target)
        if not match:
            raise BackendError(f"the back end's URL is malformed. Use {_FORMS}.")
        return match[1]
    if any(base.__module__.startswith(("distributed.", "dask_")) for base in type(target).__mro__):
        return "dask"
    raise BackendError(f"a {type(target).__name__} is not a back end. Use {_FORMS}.")


def starts_its_workers(target: object) -> bool:
    """Return whether farcall itself starts all workers, which then begin with the client's environment."""
    if isinstance(target, list | tuple):
        return all(map(starts_its_workers, target))
    return isinstance(target, str) and (target in ("local", "dask", "ray", "hq") or is_batch_scheduler(target))


def schemes_of(target: object) -> set[str]:
    return set(map(scheme_of, target if isinstance(target, list | tuple) else [target]))


def is_batch_scheduler(url: str) -> bool:
    return scheme_of(url) in ("slurm", "gridengine")


def is_built_in(scheme: str) -> bool:
    return scheme in _BUILT_IN


def backend_names() -> list[str]:
    """Return the schemes of farcall's back ends, and of those that other packages have registered."""
    from importlib.metadata import entry_points  # Slow to import, and rarely needed.

    return [*_BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names]


def require_known(scheme: str) -> None:
    """Raise `BackendError` if there is no such back end, without importing a built-in one."""
    if scheme not in _BUILT_IN:
        _from_entry_point(scheme)


def backend_class(scheme: str) -> type[Backend]:
    if scheme not in _BUILT_IN:
        return _from_entry_point(scheme)
    module, name, _ = _BUILT_IN[scheme]
    with _naming_what_to_install(scheme):
        found: type[Backend] = getattr(importlib.import_module(f".{module}", __package__), name)
    return found


def open_backend(settings: Settings) -> Backend:
    scheme = scheme_of(settings.target)
    with _naming_what_to_install(scheme):
        return backend_class(scheme)(settings)


@contextlib.contextmanager
def _naming_what_to_install(scheme: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if not (extra := scheme in _BUILT_IN and _BUILT_IN[scheme][2]):
            raise
        raise BackendError(
            f"the {scheme} back end needs a package that is not installed ({error}). "
            f'Install it, or farcall with its "{extra}" extra: pip install "{_REQUIREMENTS.get(extra, extra)}"'
        ) from error


def _from_entry_point(scheme: str) -> type[Backend]:
    from importlib.metadata import entry_points  # Slow to import, and rarely needed.

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=scheme):
        try:
            found: type[Backend] = entry.load()
        except Exception as error:
            raise BackendError(f"the {scheme} back end ({entry.value}) failed to load: {error}") from error
        return found
    advice = _MEANT.get(scheme, f"Use {_FORMS}. No farcall.toml here has a site of that name.")
    raise BackendError(f"there is no back end called {scheme!r}. {advice}")
