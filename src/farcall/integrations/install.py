"""`install()`: hooks the picklers of this process, and of the workers that each engine starts for it."""

import functools
import multiprocessing
import operator
import pickle
import sys
import threading
from typing import Any

from ..packing.hooks.on_import import when_imported
from ..packing.install import hook_picklers
from ..packing.native.standins import CallOnArrival
from ..system.validation import wrong_type

_first_call = threading.Lock()


def install(client: Any = None) -> None:
    """Let Dask, Ray, joblib, multiprocessing and pickle send and return native handles.

    Given a Dask client, raise `BackendError` if its cluster cannot be hooked, where otherwise it warns.
    """
    distributed = sys.modules.get("distributed")
    if client is not None and not (distributed and isinstance(client, distributed.Client)):
        raise wrong_type("client", "a dask.distributed.Client or None", client)
    hook_picklers()
    if _first_call.acquire(blocking=False):
        # Each child process, loky's too, gets a copy of these settings, pickled unless it is forked.
        multiprocessing.current_process()._config["farcall"] = _InheritedHooks()  # type: ignore[attr-defined]
        when_imported("distributed", _hook_dask)
        for module in "ray.remote_function", "ray._private.function_manager":
            when_imported(module, functools.partial(_hook_ray_exports, module))
    if client is not None:
        from .install_dask import hook_cluster

        hook_cluster(client, before_loading)


class _InheritedHooks:
    """An entry in multiprocessing's settings, whose unpickling calls `install()` in each new child process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return inherit_hooks, ()


def inherit_hooks() -> _InheritedHooks:
    install()
    return _InheritedHooks()


def _hook_dask() -> None:
    from .install_dask import hook_clients

    hook_clients(before_loading)


def before_loading(value: object) -> CallOnArrival:
    """Wrap `value` so that it arrives as itself, having first given the receiver this farcall and its hooks."""
    from ..shipping.runtime import installer

    hooks = CallOnArrival(exec, f"import {__name__} as module; module.install()", {})
    return CallOnArrival(operator.getitem, (installer(), hooks, value), 2)


def _hook_ray_exports(module_name: str) -> None:
    """Have each function and class that Ray exports bring the hooks along.

    A Ray worker loads a task's function, or an actor's class, before anything else of the user's.
    """
    module: Any = sys.modules[module_name]
    unhooked = module.pickle_dumps

    @functools.wraps(unhooked)
    def pickle_dumps(obj: Any, *args: Any, **kwargs: Any) -> bytes:
        # Pickled apart, so that Ray's report on what cannot be pickled starts from the user's object.
        payload = unhooked(obj, *args, **kwargs)
        return pickle.dumps(before_loading(CallOnArrival(pickle.loads, payload)))

    module.pickle_dumps = pickle_dumps
