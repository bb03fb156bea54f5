"""Gives tasks the `display` that IPython adds to the built-in names."""

import builtins


def display(*objects: object, **_: object) -> None:
    """Print the objects as text, as IPython's does outside a notebook."""
    for obj in objects:
        print(repr(obj))


def provide() -> None:
    vars(builtins).setdefault("display", display)
