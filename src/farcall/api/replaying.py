"""This module implements `farcall.replay`, which runs a failed task again in this process."""

import asyncio
import atexit
import contextlib
import functools
import importlib
import os
import shutil
import tempfile
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ..errors import DependencyFailed, FarcallError
from ..journal.failed_calls import load_failed_call
from ..packing.classes import keeping_known_classes
from ..packing.randomness.libraries import libraries
from ..protocol.cells import Decoder
from ..protocol.requests import FailedCall
from ..protocol.streams import TaskStream, entropies
from ..shipping.packages.needs import COPY, NEEDS, TOOLS
from ..shipping.placement import borrowed
from ..system.validation import path_text, wrong_type
from ..work.calls import MOST_FAILED_CALLS
from ..worker.child.initializing import run_initializer
from ..worker.child.loading import Loader, NotLoaded
from .futures import TaskFuture


def replay(source: "Future[Any] | str | os.PathLike[str]", task: str | None = None, /) -> Any:
    """Run a failed task again here, with the code and the inputs that it had, so that a debugger has its variables.

    Give its future, or a journal and its name, as in `replay("run.farcall", "solve[317]")`. It raises what the task
    raises, or returns its value if it now succeeds.
    """
    if isinstance(source, TaskFuture) and task is None:
        return _call(*_of_future(source))
    if isinstance(source, Future) or not isinstance(task, str):
        raise wrong_type(
            "the task", 'a future of farcall\'s, or a journal and a name such as "solve[3]"', task or source
        )
    return _call(*load_failed_call(os.path.expanduser(path_text("journal", source)), task))


def _of_future(future: TaskFuture[Any]) -> tuple[FailedCall, Callable[[str], Any]]:
    need, run = future._need, future._run
    row = need.indices[0]
    error, name = None if future.cancelled() else future._failure(None), need.node.label(row)
    if not (kept := (need.node.failed_calls or {}).get(row)):
        if error is None or isinstance(error, DependencyFailed):
            raise FarcallError(f"there is nothing to replay: {error or f'{name} did not fail'}")
        raise FarcallError(f"{name} was not kept: it never started, or {MOST_FAILED_CALLS:,} others failed before it")

    def read(blob: str) -> bytearray:
        run.engine.bring(run.store[blob])
        return bytearray(run.store[blob].read())

    return kept.read(), read


def _call(failed: FailedCall, read: Callable[[str], Any]) -> Any:
    bundles = [data for name in failed.bundles if not (data := bytes(read(name))).startswith((NEEDS, TOOLS, COPY))]
    loader = Loader(Decoder(read))
    with contextlib.ExitStack() as undo:
        undo.enter_context(borrowed(bundles, _folder_for_sources()))
        if failed.folder and os.path.isdir(failed.folder):
            undo.enter_context(contextlib.chdir(failed.folder))
        undo.enter_context(keeping_known_classes())
        if failed.initializer is not None:
            undo.callback(run_initializer(lambda: loader.decode(failed.initializer)))
        try:
            function, args, keywords = _bind(loader, failed)
            if failed.stream:
                undo.enter_context(_drawing_from(failed.stream))
            value = function(*args, **keywords)
        except NotLoaded as unloaded:
            raise unloaded.__cause__ or unloaded from None
        return asyncio.run(value) if type(value) is types.CoroutineType else value


@contextlib.contextmanager
def _drawing_from(stream: TaskStream) -> Iterator[None]:
    """Have the process-wide generators give the numbers that the task had."""
    with contextlib.ExitStack() as undo:
        for name, entropy in entropies(stream):
            importlib.import_module(name)
            undo.callback(libraries[name].set_state, libraries[name].get_state())
            libraries[name].start_stream(entropy)
        yield


def _bind(loader: Loader, failed: FailedCall) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
    if not failed.columns:
        return loader.bind(failed.call, ())
    unloadable: list[BaseException] = []
    function, columns = loader.array(failed.call, failed.columns, 1, unloadable)
    row = [next(iter(column)) for column in columns]
    if unloadable:
        raise unloadable[0]
    return function, row, {}


@functools.cache
def _folder_for_sources() -> str:
    """Return a folder for modules that have been edited since. A debugger reads them after `replay` has returned."""
    folder = tempfile.mkdtemp(prefix="farcall-replay-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
