"""This module checks what users give to `Executor` and its methods. Each error names the argument."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ..submitting.environments import ProcessOptions
from ..system.validation import path_text, type_name


def whole_number(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {type_name(value)}")
    if value < least:
        raise ValueError(f"{name} must be {'zero or more' if least == 0 else f'at least {least}'}, not {value}")
    return int(value)


def count_or_none(name: str, value: Any, example: int) -> int:
    """Return a number of tasks, ranks or nodes, or 0 for None."""
    if value is None:
        return 0
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or value < 1:
        text = f"{name} must be a whole number above zero, as in {name}={example}, not {value!r}"
        raise ValueError(text) if is_whole else TypeError(text)
    return int(value)


def backoff_function(function: Any) -> None:
    import inspect

    text = "a backoff function gives the seconds to wait, as in backoff=lambda error, attempt: 2**attempt"
    try:
        inspect.signature(function).bind("error", "attempt")
    except TypeError:
        raise TypeError(f"{text}. This one does not take those two arguments.") from None
    except ValueError:  # It is compiled, and does not say what it takes.
        pass
    if inspect.iscoroutinefunction(function):
        raise TypeError(f"{text}. It cannot be an async def function.")


def flag(name: str, value: object) -> bool:
    if isinstance(value, str):
        raise TypeError(f"{name}={value!r} is text. Write {name}=True or {name}=False.")
    return bool(value)


def warn(text: str) -> None:
    warnings.warn(text, UserWarning, stacklevel=4)


def path(name: str, value: Any) -> str:
    return os.path.expanduser(path_text(name, value))


def exception_classes(name: str, value: Any) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, tuple | list | set | frozenset) else (value,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError(f"{name} must be an exception class, or a tuple of them, not {value!r}")
    return classes


def process_options(initializer: Any, initargs: Any, max_tasks_per_child: Any, env: Any) -> ProcessOptions:
    """Check the options of worker processes. No message shows the value of a variable, which may be a secret."""
    if initializer is not None and not callable(initializer):
        raise TypeError(f"initializer must be a callable, not {type_name(initializer)}")
    if not isinstance(initargs, Iterable):
        raise TypeError(f"initargs must be a tuple of arguments, not {type_name(initargs)}")
    most = None if max_tasks_per_child is None else whole_number("max_tasks_per_child", max_tasks_per_child, 1)
    if isinstance(env, str | bytes) or not isinstance(env, Iterable | None):
        raise TypeError(f"env must be a mapping of names to values, or a list of names, not {type_name(env)}")
    names = list(env or ())
    for position, name in enumerate(names, 1):
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f'entry {position} of env is not a name. For a value, write env={{"NAME": "value"}}')
    if not isinstance(env, Mapping):
        if unset := [name for name in names if name not in os.environ]:
            warn(f"env= passes on {', '.join(unset)}, which the client has not set")
        return ProcessOptions(initializer, tuple(initargs), most, {}, names)
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in env.items()}
    for name, value in values.items():
        if not isinstance(value, str) or "\0" in value:
            raise TypeError(f"env[{name!r}] must be a string with no null character, not {type_name(value)}")
    return ProcessOptions(initializer, tuple(initargs), most, values, ())
