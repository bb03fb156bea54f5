"""Checks what a user passed, and names it in the user's terms."""

import os

_PUBLIC_NAMES = {
    "Array": "Array",
    "Index": "index",
    "PerWorker": "per_worker",
    "Selection": "selection of an Array",
    "Shared": "share",
    "Submitter": "Executor",
    "TaskFuture": "Future",
}


def type_name(value: object) -> str:
    """The name of the type of `value`. One of farcall's own goes by what the manual calls it."""
    cls = type(value)
    if not str(cls.__module__).startswith("farcall.") or issubclass(cls, BaseException):
        return cls.__name__
    return next((_PUBLIC_NAMES[base.__name__] for base in cls.__mro__ if base.__name__ in _PUBLIC_NAMES), "object")


def wrong_type(argument: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{argument} must be {wanted}, not {'None' if value is None else type_name(value)}")


def path_text(argument: str, value: "str | os.PathLike[str]") -> str:
    try:
        text: object = os.fspath(value)
    except TypeError:
        text = None
    if not isinstance(text, str):
        raise wrong_type(argument, "a path, as a str or a pathlib.Path", value)
    if "\0" in text:
        raise ValueError(f"{argument} must be a path without null characters, not {text!r}")
    return text
