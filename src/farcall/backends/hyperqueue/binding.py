"""The program that holds the connection to the server, and the only user of the `hyperqueue` package.

That package keeps the interpreter's lock during every call, has no time-out and may panic. In a process of
its own it can neither stall the user's threads nor hang the run. Each line in and out is one JSON value.
"""

import contextlib
import json
import os
import shutil
import sys
import time
from typing import Any

_STOPPING_SECONDS = 5


class _Seen(Exception):
    """Leaves the library's waiting loop after its first look."""


class Binding:
    def __init__(self) -> None:
        self.live: set[int] = set()

    def connect(self, server_folder: str) -> None:
        import hyperqueue

        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            with open(os.path.join(server_folder, "hq-current", "access.json")) as file:
                theirs = str(json.load(file)["version"]).removeprefix("v")
            ours = hyperqueue.get_version().removeprefix("v")
            if theirs != ours:
                raise RuntimeError(
                    f"the server has version {theirs} and the hyperqueue package version {ours}. "
                    f'They must be equal: pip install "hyperqueue=={theirs}"'
                )
        self._client = hyperqueue.Client(server_folder)

    def submit(self, name: str, command: list[str], amounts: dict[str, str]) -> int:
        from hyperqueue import Job
        from hyperqueue.ffi.protocol import ResourceRequest

        job = Job(name=name)
        job.program(
            command,
            cwd="/",  # HyperQueue would create the client's folder on a worker that lacks it.
            stdout=None,
            stderr=None,
            task_dir=True,
            resources=ResourceRequest(cpus=amounts.pop("cpus"), resources=amounts),
            crash_limit=1,
        )
        number = int(self._client.submit(job).id)
        self.live.add(number)
        return number

    def ended(self, jobs: list[int]) -> list[tuple[int, str | None]]:
        """The jobs that have ended, each with its error if it had one. The server then forgets them."""
        states: dict[int, dict[str, int]] = {}

        def look(seen: dict[int, dict[str, int]]) -> None:
            states.update(seen)
            raise _Seen

        with contextlib.suppress(_Seen):
            self._client.connection.wait_for_jobs(sorted(set(jobs)), look)
        failed = sorted(job for job, state in states.items() if state["failed"])
        errors = self._client.connection.get_failed_tasks(failed) if failed else {}
        ended: list[tuple[int, str | None]] = []
        for job in jobs:
            if job not in states:
                ended.append((job, "the server no longer knows the job"))
            elif states[job]["completed"]:
                error = "\n".join(task.error for task in errors.get(job, {}).values())
                ended.append((job, None if states[job]["finished"] else error or "the job was cancelled"))
                with contextlib.suppress(RuntimeError):
                    self._client.forget(job)
        self.live -= {job for job, _ in ended}
        return ended


def serve(run_folder: str) -> None:
    answers = open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
    os.dup2(2, 1)
    binding = Binding()
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin.buffer:
            answer: tuple[str, Any]
            try:
                call, *args = json.loads(line)
                answer = "value", getattr(binding, call)(*args)
            except BaseException as error:
                kind = "import" if isinstance(error, ImportError) else "error"
                answer = kind, " ".join(str(error).partition("Stack backtrace")[0].split())
            answers.write(json.dumps(answer).encode() + b"\n")
    # A live client kills this process, so the client has died.
    _wind_up(binding, run_folder)


def _wind_up(binding: Binding, run_folder: str) -> None:
    """Cancel every batch. The folder goes last: a task that finds none holds its worker while it waits for it."""
    with contextlib.suppress(OSError):
        for key in os.listdir(f"{run_folder}/orders"):
            with contextlib.suppress(OSError):
                os.rename(f"{run_folder}/orders/{key}", f"{run_folder}/claims/{key}")
    for part in "orders", "running":
        shutil.rmtree(f"{run_folder}/{part}", ignore_errors=True)
    deadline = time.monotonic() + _STOPPING_SECONDS
    with contextlib.suppress(Exception):
        while binding.live and time.monotonic() < deadline:
            binding.ended(list(binding.live))
            time.sleep(0.05)
    shutil.rmtree(run_folder, ignore_errors=True)


if __name__ == "__main__":
    sys.path[:] = json.loads(sys.argv[2])
    serve(sys.argv[1])
