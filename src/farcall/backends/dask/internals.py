"""Dask's private API: what farcall needs of it, a check that it is there, and each call that changes Dask's state.

Elsewhere the plugins only read the scheduler's and the workers' records, whose fields are listed here too.
"""

import asyncio
import contextlib
import inspect
import operator
import os
import pickle
import re
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ...errors import BackendError

OLDEST, NEWEST = (2024, 12), (2026, 11)

# Attributes, and functions with the parameters that farcall names.
_OF_PACKAGE = """
    protocol.deserialize protocol.to_serialize system.MEMORY_LIMIT utils_comm.gather_from_workers(rpc)
"""
_OF_CLIENT = "scheduler scheduler_comm.interval scheduler_comm.closed rpc.close"
_OF_SCHEDULER = """
    adaptive_target(target_duration) broadcast(msg,workers,nanny,on_error) bulk_schedule_unrunnable_after_adding_worker
    client_releases_keys(keys,client) clients extensions get_who_has(keys) handlers idle idle_timeout plugins
    remove_client resources rpc running scatter(data,workers,client) tasks transitions(recommendations,stimulus_id)
    update_data(who_has,nbytes,client) worker_plugins workers
"""
_OF_SCHEDULERS_RECORDS = """
    ClientState.wants_what TaskState.annotations TaskState.priority TaskState.processing_on
    TaskState.resource_restrictions TaskState.suspicious TaskState.who_has TaskState.who_wants
    TaskState.worker_restrictions WorkerState.executing WorkerState.last_seen WorkerState.nanny WorkerState.nbytes
    WorkerState.resources WorkerState.used_resources
"""
_OF_WORKER = """
    contact_address data lifetime local_directory memory_manager.memory_limit plugins rpc scheduler
    state.available_resources state.executing state.nthreads state.tasks state.total_resources status.name
    update_data(data)
"""

_LOOKING_SECONDS = 2

T = TypeVar("T")


def check_client(client: Any) -> None:
    _check("client", client, _OF_CLIENT)


def check_scheduler(scheduler: Any) -> None:
    import distributed.scheduler

    _check("scheduler", scheduler, _OF_SCHEDULER)
    _check("scheduler", distributed.scheduler, _OF_SCHEDULERS_RECORDS)


def check_worker(worker: Any) -> None:
    _check("worker", worker, _OF_WORKER)


def check_version(role: str) -> None:
    """Refuse a version of Dask that is too old. `role` names this process in the message."""
    import distributed

    # A build from source without tags is "0+unknown", and is judged by what it has.
    release = re.match(r"(\d+)\.(\d+)", distributed.__version__)
    if release and (0, 0) < (int(release[1]), int(release[2])) < OLDEST:
        raise _unsupported(role, "which is too old")


def _check(role: str, holder: Any, needs: str) -> None:
    import distributed

    check_version(role)
    for owner, listed in (distributed, _OF_PACKAGE), (holder, needs):
        for need in listed.split():
            path, *parameters = re.findall(r"[\w.]+", need)
            try:
                found = operator.attrgetter(path)(owner)
                if parameters:
                    inspect.signature(found).bind_partial(**dict.fromkeys(parameters))
            except (AttributeError, TypeError):
                raise _unsupported(role, f"which lacks {need}") from None


def _unsupported(role: str, reason: str) -> BackendError:
    import distributed

    return BackendError(
        f"the {role} has Dask {distributed.__version__}, {reason}. "
        "farcall is tested with Dask {}.{} to {}.{}; install one of those.".format(*OLDEST, *NEWEST)
    )


# In any process


async def unless(work: Awaitable[T], hopeless: Callable[[], Awaitable[bool]]) -> T | None:
    """Return what `work` gives, or None once `hopeless` says so.

    Dask itself would wait for a frozen worker for ever.
    """
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=_LOOKING_SECONDS))[0]:
            if await hopeless():
                return None
        return task.result()
    finally:
        task.cancel()


async def read_part(
    server: Any, key: Any, holders: Collection[str], locate: Callable[[], Awaitable[Collection[str]]]
) -> Any:
    """Bring a key's data to a worker or the scheduler.

    Return None if `holders` lack it, or one drops out of `locate`.
    """
    from distributed.utils_comm import gather_from_workers

    async def one_is_gone() -> bool:
        return not set(holders) <= set(await locate())

    answer = await unless(gather_from_workers({key: holders}, rpc=server.rpc), one_is_gone)
    return answer[0].get(key) if answer else None


def name_this_process(name: str) -> None:
    """Have `inproc://` addresses start with this name. Dask would look for a route to the internet to find one."""
    from distributed.comm.inproc import global_manager

    global_manager._ip = name


def without_web_server(server: Any) -> type:
    """Return a subclass of Dask's scheduler or worker that opens no port for its pages. No option turns that off."""
    return type(server.__name__, (server,), {"start_http_server": lambda *_, **__: None})


async def ask_plugin(server: Any, name: str, action: str, arguments: Mapping[str, Any]) -> Any:
    """Call the scheduler's plugin from a client or a worker."""
    answer = await getattr(server.scheduler, name)(action=action, arguments=arguments)
    if answer is None:
        raise ConnectionError("it has forgotten this client")
    return answer["value"]


# In the client


def hasten_stream(client: Any) -> Callable[[], bool]:
    """Have the client send at once, and return a test that its stream is still open.

    Dask holds messages back for 10 ms to batch them, but these are batches already.
    """
    stream = client.scheduler_comm
    stream.interval = 0.001
    return lambda: client.scheduler_comm is stream and not stream.closed()


async def add_scheduler_plugin(client: Any, name: str, pickled: bytes) -> None:
    """Register a pickled plugin. `Client.register_plugin` takes only an instance, and this class is made where it
    arrives.
    """
    await client.scheduler.register_scheduler_plugin(plugin=pickled, name=name, idempotent=False)


async def result_if_kept(client: Any, key: Any) -> Any:
    """Return a task's result, or None if it is lost. `Future.result` would wait for it to be computed again."""
    answer = await client.scheduler.gather(keys=[key])
    return answer["data"][key] if answer["status"] == "OK" else None


def adapts(cluster: Any) -> bool:
    return getattr(getattr(cluster, "_adaptive", None), "state", "stopped") != "stopped"


# In the scheduler


async def tell_worker(scheduler: Any, address: str, **message: Any) -> Any:
    """Send a worker a message, and return its answer or its error.

    One that is frozen gets the message when it wakes.
    """
    while address in scheduler.workers:
        answer = (await scheduler.broadcast(msg=message, workers=[address], on_error="return"))[address]
        if not isinstance(answer, OSError):
            return answer
        await asyncio.sleep(1)
    return None


async def ask_nanny(scheduler: Any, address: str, expression: str) -> Any:
    """Return the expression's value in the process that started the worker, which has no farcall."""
    from distributed.protocol import deserialize

    message = {"op": "run", "function": pickle.dumps(eval), "args": pickle.dumps((expression,))}
    value = (await scheduler.broadcast(msg=message, workers=[address], nanny=True))[address]["result"]
    return deserialize(value.header, value.frames)


def set_resources(scheduler: Any, address: str, amounts: Mapping[str, float]) -> None:
    """Set totals of a worker in the scheduler's records. `Scheduler.add_resources` would forget what is in use."""
    worker = scheduler.workers[address]
    for name, amount in amounts.items():
        worker.resources[name] = scheduler.resources.setdefault(name, {})[address] = amount
        worker.used_resources.setdefault(name, 0)


def drop_resources(scheduler: Any, names: Iterable[str]) -> None:
    for name in names:
        scheduler.resources.pop(name, None)
        for worker in scheduler.workers.values():
            worker.resources.pop(name, None)
            worker.used_resources.pop(name, None)


def place_waiting(scheduler: Any, address: str, cause: str) -> None:
    """Place the tasks that had no worker, and that this one can take."""
    scheduler.transitions(scheduler.bulk_schedule_unrunnable_after_adding_worker(scheduler.workers[address]), cause)


def restrict(task: Any, addresses: set[str] | None) -> None:
    task.worker_restrictions = addresses


def spare_from_blame(task: Any) -> None:
    """Keep Dask from failing a task, under `allowed-failures: 0`, before the plugin can tell why its worker went."""
    task.suspicious = -1


def can_move(scheduler: Any, tasks: Iterable[Any]) -> bool:
    """Return whether stealing is on, and none of these is being moved already."""
    stealing = scheduler.extensions.get("stealing")
    return bool(stealing) and not any(task in stealing.in_flight for task in tasks)


def move(scheduler: Any, task: Any, worker: Any) -> None:
    scheduler.extensions["stealing"].move_task_request(task, task.processing_on, worker)


async def store(scheduler: Any, key: Any, data: Any, address: str, client: str) -> None:
    await scheduler.scatter(data={key: data}, workers=[address], client=client)


def adopt(scheduler: Any, sizes: Mapping[Any, int], holders: Sequence[str], client: str) -> None:
    """Make the client the owner of data that is already on workers."""
    scheduler.update_data(who_has={key: list(holders) for key in sizes}, nbytes=dict(sizes), client=client)


def release(scheduler: Any, keys: Collection[Any], client: str) -> None:
    if client in scheduler.clients:
        scheduler.client_releases_keys(keys=keys, client=client)


def show_activity(scheduler: Any, key: Any, client: str) -> None:
    """Add and drop a key.

    Dask's idle time-out and Dask Gateway's both count from the last change of any key's state.
    """
    adopt(scheduler, {key: 0}, [], client)
    release(scheduler, [key], client)


def trim_span(scheduler: Any, name: str) -> None:
    """Keep a span from growing. It gains a note for each task, and a group each time that the tasks ran out."""
    extension = scheduler.extensions.get("spans")
    if span := extension and extension.spans.get(name):
        span.groups -= set(sorted(span.groups, key=lambda group: (not group.done, group.stop))[:-1])
        span._metadata = None


def raise_adaptive_target(scheduler: Any, wanted: Callable[[float], int]) -> None:
    """Have adaptive clusters keep at least `wanted(target seconds)` workers. Only the first call counts."""
    import dask.config
    from dask.utils import parse_timedelta

    if "adaptive_target" in vars(scheduler):
        return
    original = scheduler.adaptive_target

    def farcall_adaptive_target(target_duration: Any = None) -> int:
        seconds = parse_timedelta(target_duration or dask.config.get("distributed.adaptive.target-duration"))
        return max(wanted(seconds), int(original(target_duration=target_duration)))

    scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = farcall_adaptive_target


def restore_adaptive_target(scheduler: Any) -> None:
    if getattr(scheduler.adaptive_target, "__name__", "") == "farcall_adaptive_target":
        del scheduler.adaptive_target
        scheduler.handlers["adaptive_target"] = scheduler.adaptive_target


# In a worker


def add_worker_resources(worker: Any, totals: Mapping[str, float]) -> None:
    """Add totals in the worker's own records. `Worker.set_resources` would have the scheduler forget what is in use."""
    for name, total in totals.items():
        worker.state.total_resources.setdefault(name, total)
        worker.state.available_resources.setdefault(name, total)


def drop_worker_resources(worker: Any, names: Iterable[str]) -> None:
    """Remove totals, but not those of unfinished tasks: Dask fails if it cannot give them back when a thread ends."""
    unfinished = [task for task in worker.state.tasks.values() if task.state not in ("memory", "error")]
    for name in set(names) - {name for task in unfinished for name in task.resource_restrictions or ()}:
        worker.state.total_resources.pop(name, None)
        worker.state.available_resources.pop(name, None)


def keep_part(worker: Any, key: Any, data: bytes) -> None:
    worker.update_data(data={key: data})


def age(worker: Any) -> float:
    """Return how old a worker is. Dask counts `--lifetime` from its making, which only its folder's lock tells."""
    for path in f"{worker.local_directory}.dirlock", worker.local_directory:
        with contextlib.suppress(OSError):
            return max(0, time.time() - os.path.getmtime(path))
    return 0
