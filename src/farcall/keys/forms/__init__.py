"""Leaves out of keys what libraries' pickles hold besides their values: addresses, caches, padding and random names.

Without that, an equal object would get another key in each run, and its task would never be reused. Each file here is
named after its library and defines `form_for(cls)`, which returns a `KeyForm` or None. A form leaves out only what is
known to follow from the rest, or to have no effect. What merely looks like a cache stays in the key.
"""

import importlib
from collections.abc import Callable
from typing import Any

from ...packing.registry import new_cache, user_rules

# Takes an object and the function that gives its recipe. Returns a recipe that need not be fit to rebuild it.
KeyForm = Callable[[Any, Callable[[Any], Any]], Any]

_FILES = {name: name for name in ("joblib", "networkx", "numpy", "pandas", "pydantic", "scipy", "sklearn", "torch")}
_FILES |= {
    "multiprocessing": "multiprocessing",
    "omegaconf": "omegaconf",
    "pydantic_core": "pydantic",
    "xarray": "xarray",
}
# By class: the files that have a form for it, each with that form.
_forms: dict[type, list[tuple[str, KeyForm]]] = new_cache()


def form_for(cls: type, among: frozenset[str] | None = None) -> KeyForm | None:
    """The form of the class's instances, if it has one: in any file here, or in those named by `among`."""
    if cls not in _forms:
        libraries = [str(base.__module__).partition(".")[0] for base in cls.__mro__]
        names = [] if any(base in user_rules for base in cls.__mro__) else filter(None, map(_FILES.get, libraries))
        found = {name: importlib.import_module(f".{name}", __name__).form_for(cls) for name in dict.fromkeys(names)}
        _forms[cls] = [(name, form) for name, form in found.items() if form]
    for name, form in _forms[cls]:
        if among is None or name in among:
            return form
    return None


def is_a(cls: type, *names: str) -> bool:
    """Return whether the class derives from a library's class with one of these names, without importing that."""
    return any(base.__name__ in names and str(base.__module__).partition(".")[0] in _FILES for base in cls.__mro__)


def with_state(recipe: Any, change: Callable[[Any], Any], kind: type = dict) -> Any:
    """The recipe with its state changed, if that is of this kind."""
    if type(recipe) is not tuple or len(recipe) < 3 or type(recipe[2]) is not kind:
        return recipe
    return (*recipe[:2], change(recipe[2]), *recipe[3:])


def without(*names: str) -> KeyForm:
    """The form that leaves out these attributes."""
    return lambda obj, reduce: with_state(reduce(obj), lambda state: omitting(state, *names))


def omitting(members: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in members.items() if name not in names}
