"""The program that holds the connection to the server, and the only user of the `hyperqueue` package.

That package keeps the interpreter's lock during every call, has no time-out and may panic. In a process of
its own it can neither stall the user's threads nor hang the run. Each line in and out is one JSON value.
"""

import contextlib
import datetime
import json
import os
import re
import shutil
import subprocess
import sys
import time
from typing import Any

_STOPPING_SECONDS = 5
_OLDEST, _NEWEST = "0.24", "0.27"


class _Seen(Exception):
    """Leaves the library's waiting loop after its first look."""


class Binding:
    """The calls that the client can ask this program to make on the HyperQueue server."""

    def __init__(self) -> None:
        # The jobs that have not ended, each with its tasks whose errors were given.
        self.live: dict[int, set[int]] = {}

    def connect(self, server_folder: str) -> None:
        import hyperqueue

        ours = hyperqueue.get_version().removeprefix("v")
        unfit = f"farcall is tested with hyperqueue {_OLDEST} to {_NEWEST}, and cannot use version {ours}"
        if [] < _series(ours) < _series(_OLDEST):
            raise RuntimeError(unfit)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            with open(os.path.join(server_folder, "hq-current", "access.json")) as file:
                theirs = str(json.load(file)["version"]).removeprefix("v")
            if theirs != ours:
                raise RuntimeError(
                    f"the server has version {theirs} and the hyperqueue package version {ours}. "
                    f'They must be equal: pip install "hyperqueue=={theirs}"'
                )
        self._server_folder, self._client = server_folder, hyperqueue.Client(server_folder)
        try:
            _job(["true"], {"cpus": "1"}, 1, 0, 1)
            self._states([])
            self._client.connection.get_failed_tasks([])
        except (AttributeError, ImportError, TypeError) as error:
            raise RuntimeError(f"{unfit}: {error}") from None

    def submit(self, command: list[str], amounts: dict[str, str], seconds: float, priority: int, count: int) -> int:
        number = int(self._client.submit(_job(command, amounts, seconds, priority, count)).id)
        self.live[number] = set()
        return number

    def progress(self) -> list[tuple[int, int, list[tuple[int, str]]]]:
        """For each job: its id, how many of its tasks have yet to end, and those that have failed since last time.

        The server forgets the jobs that have ended.
        """
        states = self._states(sorted(self.live))
        failing = sorted(job for job, state in states.items() if state["failed"] > len(self.live[job]))
        failed = self._client.connection.get_failed_tasks(failing) if failing else {}
        progress = []
        for job, given in list(self.live.items()):
            errors = [(task, failure.error) for task, failure in failed.get(job, {}).items() if task not in given]
            given.update(task for task, _ in errors)
            if (state := states.get(job)) and not state["completed"]:
                progress.append((job, state["total"] - state["finished"] - state["failed"], errors))
            else:
                progress.append((job, 0, errors))
                del self.live[job]
                with contextlib.suppress(RuntimeError):
                    self._client.forget(job)
        return progress

    def cancel(self, jobs: list[int]) -> None:
        """The package cannot cancel. Without the `hq` program, queued tasks stay until a worker takes them."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = ["hq", "--server-dir", self._server_folder, "job", "cancel", ",".join(map(str, jobs))]
            subprocess.run(command, stdin=subprocess.DEVNULL, timeout=_STOPPING_SECONDS, check=False)

    def _states(self, jobs: list[int]) -> dict[int, dict[str, int]]:
        states: dict[int, dict[str, int]] = {}

        def look(seen: dict[int, dict[str, int]]) -> None:
            states.update(seen)
            raise _Seen

        with contextlib.suppress(_Seen):
            self._client.connection.wait_for_jobs(jobs, look)
        return states


def _job(command: list[str], amounts: dict[str, str], seconds: float, priority: int, count: int) -> Any:
    from hyperqueue import Job
    from hyperqueue.ffi.protocol import ResourceRequest

    min_time = datetime.timedelta(seconds=seconds) if seconds else None
    request = ResourceRequest(cpus=amounts.pop("cpus"), resources=amounts, min_time=min_time)
    job = Job(name="farcall", max_fails=None)
    for _ in range(count):
        job.program(
            command,
            cwd="/",  # HyperQueue would create the client's folder on a worker that lacks it.
            stdout=None,
            stderr=None,
            task_dir=True,
            priority=priority,
            resources=request,
            crash_limit=1,
        )
    return job


def _series(version: str) -> list[int]:
    """Empty for a nightly build, which has a date in its place."""
    return [int(number) for number in re.findall(r"^\d+|(?<=\.)\d+", version)[:2]]


def serve(run_folder: str) -> None:
    to_client = os.dup(1)
    os.dup2(2, 1)
    binding = Binding()
    with contextlib.suppress(BrokenPipeError), open(to_client, "w") as answers:
        for line in sys.stdin.buffer:
            answer: tuple[str, Any]
            try:
                call, *args = json.loads(line)
                answer = "value", getattr(binding, call)(*args)
            except BaseException as error:
                kind = "import" if isinstance(error, ImportError) else "error"
                answer = kind, " ".join(str(error).partition("Stack backtrace")[0].split())
            print(json.dumps(answer), file=answers, flush=True)
    # A live client kills this process, so the client has died.
    if run_folder:
        _wind_up(binding, run_folder)


def _wind_up(binding: Binding, run_folder: str) -> None:
    """Cancel every batch. The folder goes last: a task that finds none holds its worker while it waits for it."""
    from farcall.backends.common.spool.bulletin import abandon

    with contextlib.suppress(OSError):
        open(f"{run_folder}/orders/closed", "wb").close()
    abandon(run_folder)
    deadline = time.monotonic() + _STOPPING_SECONDS
    with contextlib.suppress(Exception):
        while binding.progress() and time.monotonic() < deadline:
            time.sleep(0.05)
        if binding.live:
            binding.cancel(list(binding.live))
    shutil.rmtree(run_folder, ignore_errors=True)


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[2])
    serve(sys.argv[1])
