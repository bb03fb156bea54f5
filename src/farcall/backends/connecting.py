"""From what the user named to an open back end."""

import importlib
import re

from ..errors import BackendError
from .base import Backend, Settings

ENTRY_POINT_GROUP = "farcall.backends"

# Scheme -> module here, class, and the extra that installs its engine.
_BUILT_IN = {
    "local": ("local", "LocalBackend", ""),
    "dask": ("dask.backend", "DaskBackend", "dask"),
    "ray": ("ray.backend", "RayBackend", "ray"),
    "hq": ("hyperqueue.backend", "HyperQueueBackend", "hyperqueue"),
    "dispy": ("dispy.backend", "DispyBackend", "dispy"),
}
_REQUIREMENTS = {"dask": "dask[distributed]", "ray": "ray[client]"}
_FORMS = (
    '"local", "dask", "dask://host:port", a Dask client or cluster, "ray", "ray://host:port", '
    '"hq:///server/dir" or "dispy://host1,host2"'
)
_MEANT = {
    "tcp": 'For a Dask scheduler, write "dask://" in place of "tcp://".',
    "tls": "For a Dask scheduler with TLS, pass a Client that is connected to it.",
    "slurm": "For SLURM, pass a dask_jobqueue.SLURMCluster.",
}


def scheme_of(target: object) -> str:
    if isinstance(target, str):
        match = re.fullmatch(r"([A-Za-z][\w+.-]*)(://.*)?", target)
        if not match:
            raise BackendError(f"the back end's URL is malformed. Use {_FORMS}.")
        return match[1]
    if any(base.__module__.startswith(("distributed.", "dask_")) for base in type(target).__mro__):
        return "dask"
    raise BackendError(f"a {type(target).__name__} is not a back end. Use {_FORMS}.")


def require_known(scheme: str) -> None:
    if scheme not in _BUILT_IN:
        _from_entry_point(scheme)


def open_backend(settings: Settings) -> Backend:
    scheme = scheme_of(settings.target)
    if scheme not in _BUILT_IN:
        return _from_entry_point(scheme)(settings)
    module, name, extra = _BUILT_IN[scheme]
    try:
        backend: Backend = getattr(importlib.import_module(f".{module}", __package__), name)(settings)
    except ImportError as error:
        raise BackendError(
            f"the {scheme} back end needs a package that is not installed ({error}). "
            f'Install it, or farcall with its "{extra}" extra: pip install "{_REQUIREMENTS.get(extra, extra)}"'
        ) from error
    return backend


def _from_entry_point(scheme: str) -> type[Backend]:
    from importlib.metadata import entry_points  # Slow to import, and rarely needed.

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=scheme):
        try:
            found: type[Backend] = entry.load()
        except Exception as error:
            raise BackendError(f"the {scheme} back end ({entry.value}) failed to load: {error}") from error
        return found
    raise BackendError(f"there is no back end called {scheme!r}. " + _MEANT.get(scheme, f"Use {_FORMS}."))
