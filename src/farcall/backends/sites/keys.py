"""This knows what each key of a site may hold, and brings the ways in which people type it to one form.

It checks only the type. What the value means is checked by whatever takes the keyword of that name.
"""

import datetime
from collections.abc import Callable, Collection
from typing import Any

# These hold for a whole executor. All other keys but `backend`, `host` and `as_job` are for its back end.
EXECUTOR_KEYS = ("env", "files", "journal", "max_tasks_per_child", "packages", "progress", "reconnect_timeout")
_RESOURCES = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}


class WrongType(Exception):
    """A value is not of its key's type. The message says what it must be."""


def plain_key(key: str) -> str:
    key = key.strip().lower().replace("-", "_")
    return "workers" if key == "max_workers" else key


def plain_value(key: str, value: Any) -> Any:
    """Return the value as its keyword takes it. Options of other people's back ends pass as they are."""
    return _READERS[key](value) if key in _READERS else value


def nearest(word: str, known: Collection[str]) -> str:
    """Return a sentence that suggests what was meant, with a space before it, or nothing if nothing is near."""
    import difflib  # Slow to import

    matches = difflib.get_close_matches(word.lower(), known, 1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise WrongType("text in quotes")
    return value


def _word(value: Any) -> str:
    return _text(value).strip()


def _texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise WrongType("text in quotes, or a list of such")
    return items


def _arguments(value: Any) -> str | list[str]:
    """One string may hold several arguments, and the back end splits it as a shell would."""
    items = _texts(value)
    return value if isinstance(value, str) else items


def _whole_number(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise WrongType("a whole number of 1 or more, without quotes")
    return value


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise WrongType("true or false, without quotes")
    return value


def _span(value: Any) -> str | float:
    if isinstance(value, datetime.time):  # TOML reads 04:00:00 without quotes as a time of day.
        return value.isoformat()
    if type(value) not in (str, int, float):
        raise WrongType('a time such as "90s", "4h" or "4:00:00"')
    return value.strip() if isinstance(value, str) else float(value)


def _time_limit(value: Any) -> str:
    """A bare number is minutes to `sbatch` and seconds to farcall, so it is refused."""
    if not isinstance(span := _span(value), str) or span.isdecimal():
        raise WrongType('a time with its unit, such as "240m", "4h" or "4:00:00"')
    return span


def _backends(value: Any) -> list[str]:
    if not (urls := _texts(value)):
        raise WrongType("at least one back end")
    parts = (url.strip().partition("://") for url in urls)
    return [scheme.lower() + separator + rest for scheme, separator, rest in parts]


def _packages(value: Any) -> str | list[str]:
    names = _texts(value)
    return "match" if [name.strip().lower() for name in names] == ["match"] else names


def _variables(value: Any) -> dict[str, str] | list[str]:
    items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise WrongType('a table of text such as { OMP_NUM_THREADS = "4" }, or a list of names')
    return value if isinstance(value, dict) else items


def _resources(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise WrongType('a table such as { GPU = 2, memory = "16 GB" }')
    return {_RESOURCES.get(name.lower(), str(name)): amount for name, amount in value.items()}


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["host", "journal", "partition", "account", "shared_folder"], _word),
    **dict.fromkeys(["parallel_environment", "memory_resource", "gpu_resource"], _word),
    **dict.fromkeys(["files", "setup", "python"], _texts),
    **dict.fromkeys(["sbatch", "qsub"], _arguments),
    **dict.fromkeys(["workers", "max_tasks_per_child"], _whole_number),
    **dict.fromkeys(["idle", "file_wait", "reconnect_timeout"], _span),
    "as_job": _flag,
    "backend": _backends,
    "env": _variables,
    "packages": _packages,
    "progress": _flag,
    "resources": _resources,
    "secret": _text,
    "time": _time_limit,
}
