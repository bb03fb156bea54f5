"""This is `farcall doctor`, which runs a real task on a back end or a site, and prints what it learns on the way."""

import concurrent.futures
import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import __version__
from ..api.executor import Executor
from ..backends import Backend, Worker
from ..backends.sites.site import Site, site_for_backend
from ..display import text
from ..errors import FarcallError
from ..system.processes import interrupted_after

_MOST_LISTED, _MOST_PROBES = 20, 64
_SECONDS, _QUEUE_SECONDS, _TELLING_SECONDS = 30.0, 600.0, 5.0
# These start their workers wherever they are opened, so trying them here would say nothing of a site's host.
_ON_THIS_MACHINE = ("local", "dask", "ray")
_MAY_BE_SECRET = ("env", "secret")

Facts = dict[str, Any]


class _OutOfTime(BaseException):
    """Connecting took too long. This is no `Exception`, which an engine's own retry loop would swallow."""


def doctor(backend: str | None, timeout: float | None) -> int:
    """Print each finding as it is made, and return the exit status."""
    # A check-up is no run to record, and a result from a journal would prove nothing.
    os.environ.pop("FARCALL_JOURNAL", None)
    here = _make_probe()(0)
    _say("ok", f"client: farcall {__version__}, Python {here['python']}, {here['platform']}")
    try:
        site = site_for_backend(backend or os.environ.get("FARCALL_BACKEND") or "local", None)
    except FarcallError as error:
        return _say("FAILED", str(error))
    if site:
        _say("ok", _describe(site))
    if site and site.host and all(url in _ON_THIS_MACHINE for url in site.backends):
        return _go_to_host(site, timeout)
    began = time.monotonic()
    try:
        with interrupted_after(timeout or _SECONDS, _OutOfTime):
            executor = _connect(backend, site)
    except _OutOfTime:
        return _say("FAILED", f"no connection within {timeout or _SECONDS:g} s. Check the address, or raise --timeout.")
    except FarcallError as error:
        if site and site.host:
            _say("note", f"not from this machine: {error}")
            return _go_to_host(site, timeout)
        return _say("FAILED", f"cannot connect: {error}")
    _say("ok", f"connected in {text.duration(time.monotonic() - began)}")
    if site and site.host:
        _say("note", f"the back end answers on this machine, so {site.host} is not tried")
    try:
        return _examine(executor, here, timeout)
    except FarcallError as error:
        return _say("FAILED", f"{type(error).__name__}: {error}")
    finally:
        executor._run.stop()


def _describe(site: Site) -> str:
    shown = {"backend": site.backends, "host": site.host, "as_job": site.as_job or None, **site.options}
    rows = [
        [key, "(not shown)" if key in _MAY_BE_SECRET else text.one_line(_typed(value), 100)]
        for key, value in shown.items()
        if value is not None
    ]
    return "\n".join([f"site {site.name}, from {site.file}", *text.table(rows, left=2)])


def _typed(value: object) -> str:
    return "; ".join(value) if isinstance(value, list) else str(value)


def _connect(backend: str | None, site: Site | None) -> Executor:
    if not site:
        return Executor(backend, progress=False)
    keywords = site.keywords()
    keywords.update(journal=None, progress=False)
    return Executor(site.backends, **keywords)


def _go_to_host(site: Site, timeout: float | None) -> int:
    from ..remote.client import doctor_on

    _say("note", f"the rest is checked on {site.host}")
    try:
        return doctor_on(site, timeout)
    except FarcallError as error:
        return _say("FAILED", str(error))


def _examine(executor: Executor, here: Facts, timeout: float | None) -> int:
    engine = executor._run.engine
    # Only a back end that submits batch jobs has this, and its jobs may have to queue.
    site_facts = getattr(engine.backend, "site_facts", None)
    timeout = timeout or (_QUEUE_SECONDS if site_facts else _SECONDS)
    began = time.monotonic()
    probe = _make_probe()
    first = executor.submit(probe, 0)
    reason = _await(first, engine.backend, timeout)
    took = time.monotonic() - began
    workers = engine.backend.workers() if first.done() and not first.exception() else engine.workers
    _list(workers)
    if site_facts and (facts := site_facts()):
        _say("ok", "\n".join(["learned of the site", *text.table([list(fact) for fact in facts.items()], left=2)]))
    if not first.done():
        advice = "They may all be busy." if workers else "Start a worker."
        if reason or site_facts:
            advice = f"Raise --timeout to wait for longer. {reason}".rstrip()
        return _say("FAILED", f"no task ran within {timeout:g} s. {advice}")
    probes = [first]
    if not first.exception():
        _say("ok", f"a task ran in {text.duration(took)}")
        if len(workers) > 1:
            # Placement is the engine's. Tasks that linger spread over its workers.
            count = min(2 * sum(worker.slots for worker in workers), _MOST_PROBES)
            probes += [executor.options(name=f"probe {n}").submit(probe, 0.3) for n in range(count)]
    ended, late = concurrent.futures.wait(probes, max(timeout - took, 1))
    if late:
        _say("warning", f"{len(late)} of {len(probes)} tasks did not run in time; some workers went unchecked")
    errors = sorted({f"{type(error).__name__}: {error}" for future in ended if (error := future.exception())})
    for error_text in errors[:3]:
        _say("FAILED", f"a task failed with {error_text}")
    if executor._run.matches_packages:  # Workers get those that tasks import.
        here = {**here, "packages": {}}
    _compare(here, [future.result() for future in ended if not future.exception()])
    return int(bool(errors))


def _await(future: "concurrent.futures.Future[Any]", backend: Backend, timeout: float) -> str:
    """Wait for a task, and say why it does not start. Return the last such reason."""
    deadline, reason = time.monotonic() + timeout, ""
    while (left := deadline - time.monotonic()) > 0:
        if concurrent.futures.wait([future], min(left, _TELLING_SECONDS)).done:
            break
        if (latest := backend.waiting_for()) and latest != reason:
            _say("note", reason := latest)
    return reason


def _make_probe() -> Callable[[float], Facts]:
    # Local, so that it travels by value: workers do not have this module.
    def probe(linger: float) -> Any:
        import importlib.metadata
        import platform
        import re
        import socket
        import time

        packages: dict[str, str] = {}
        for distribution in importlib.metadata.distributions():
            metadata = distribution.metadata
            if metadata and "Name" in metadata and "Version" in metadata:
                packages.setdefault(re.sub(r"[-_.]+", "-", metadata["Name"]).lower(), metadata["Version"])
        packages.pop("farcall", None)  # Workers get the client's.
        time.sleep(linger)
        return {
            "host": socket.gethostname(),
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            "packages": packages,
        }

    return probe


def _list(workers: Sequence[Worker]) -> None:
    slots = text.counted(sum(worker.slots for worker in workers), "slot")
    rows = [[text.one_line(w.name, 60), _offer(w.resources)] for w in workers[:_MOST_LISTED]]
    lines = [*text.table(rows, left=2), *_and_more(len(workers))]
    _say(
        "ok" if workers else "warning",
        "\n".join([f"{text.counted(len(workers), 'worker')}, {slots}", *lines]),
    )


def _offer(resources: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {text.size(amount) if name == 'memory' else format(amount, 'g')}" for name, amount in resources.items()
    )


def _compare(here: Facts, answers: list[Facts]) -> None:
    hosts: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for there in answers:
        hosts[tuple(differences(here, there))].add(there["host"])
    for lines, names in sorted(hosts.items(), key=lambda item: item[0]):
        where = text.one_line(", ".join(sorted(names)), 200)
        if lines:
            _say("warning", "\n".join([f"versions differ on {where}", *lines]))
        else:
            packages = text.counted(len(here["packages"]), "package") if here["packages"] else "sent packages"
            _say("ok", f"Python and {packages} match on {where}")


def differences(here: Facts, there: Facts) -> list[str]:
    ours, theirs = (
        {"Python": facts["python"], "platform": facts["platform"], **dict(sorted(facts["packages"].items()))}
        for facts in (here, there)
    )
    changed = [
        f"{name}: {ours[name]} here, {theirs[name]} there"
        for name in ours
        if theirs.get(name, ours[name]) != ours[name]
    ]
    missing = [name for name in ours if name not in theirs]
    if missing:
        listed = " ".join([", ".join(missing[:_MOST_LISTED]), *_and_more(len(missing))])
        changed.append(f"not installed there: {listed}")
    return changed


def _and_more(count: int) -> list[str]:
    return [f"and {count - _MOST_LISTED:,} more"] if count > _MOST_LISTED else []


def _say(verdict: str, message: str) -> int:
    """Print a finding, and give the exit status that it calls for."""
    print(f"{verdict:8} " + text.harmless(message).replace("\n", "\n" + " " * 11))
    return int(verdict == "FAILED")
