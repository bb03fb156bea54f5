"""This module says what a user probably meant by a keyword that `Executor` or `options` does not take."""

import difflib
from collections.abc import Collection

_OF_TASKS = (
    *("resources", "retries", "retry_on", "backoff", "return_exceptions", "timeout", "duration", "fresh", "reuse"),
    *("check_files", "name", "after", "ranks", "nodes", "concurrency", "rate"),
)
_OF_EXECUTOR = (
    *("backend", "workers", "resources", "files", "journal", "progress", "initializer", "initargs"),
    *("max_tasks_per_child", "env", "packages", "reconnect_timeout"),
)
_RESOURCES = {"memory": "memory", "mem": "memory", "cpu": "CPU", "cpus": "CPU", "gpu": "GPU", "gpus": "GPU"}


def advice_for_options(keyword: str) -> str:
    """Return a sentence that says what to write in place of a keyword of `options`."""
    if keyword in _OF_EXECUTOR:
        return f"It holds for all tasks, so write Executor({keyword}=...)."
    return _advice(keyword, _OF_TASKS)


def advice_for_executor(keyword: str, of_backend: Collection[str]) -> str:
    """Return a sentence that says what to write in place of a keyword of `Executor`."""
    if keyword in _OF_TASKS:
        return f"It is an option of tasks, so write ex.options({keyword}=...)."
    return _advice(keyword, list(dict.fromkeys([*_OF_EXECUTOR, *of_backend])))


def _advice(keyword: str, known: Collection[str]) -> str:
    if resource := _RESOURCES.get(keyword.lower().removeprefix("num_").removeprefix("n_")):
        return f'Write resources={{"{resource}": ...}}.'
    near = difflib.get_close_matches(keyword.lower(), known, 1) or [
        word for word in keyword.split("_") if word in known
    ]
    return f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(known)}."
