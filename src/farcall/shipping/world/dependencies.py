"""Finds the libraries that another library may use, from what its distribution requires."""

import functools
import re
from collections.abc import Mapping

from ..packages.needs import normalised
from .patches import is_standard

_STANDARD_USERS = {"_decimal": "decimal", "fractions": "decimal", "statistics": "decimal"}


@functools.cache
def libraries_under(library: str) -> frozenset[str]:
    """`library`, all that it requires or has as an extra, and what those require. All are top-level module names."""
    if is_standard(library) or library.startswith("__"):
        return frozenset({library, _STANDARD_USERS.get(library, library)})
    providers = _providers()
    own = list(map(normalised, providers.get(library, ())))
    names = list(own)
    for name in names:
        names += [other for other in _required(name, with_extras=name in own) if other not in names]
    under = {module for module, each in providers.items() if any(normalised(name) in names for name in each)}
    return frozenset({library, "decimal", *under})


@functools.cache
def _providers() -> Mapping[str, list[str]]:
    import importlib.metadata  # Slow to import

    return importlib.metadata.packages_distributions()


def _required(distribution: str, *, with_extras: bool) -> set[str]:
    import importlib.metadata

    try:
        lines = importlib.metadata.requires(distribution) or []
    except importlib.metadata.PackageNotFoundError:
        return set()
    return {normalised(re.split(r"[^\w.-]", line)[0]) for line in lines if with_extras or "extra" not in line}
