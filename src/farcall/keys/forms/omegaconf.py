"""Keys an OmegaConf config without its resolvers' cache, where Hydra leaves the time of day.

A value's interpolations are resolved where it is read, on the worker. So a value counts with all that they depend on.
"""

import os
import re
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer

from ...packing import context
from ...system.variables import counts_in_a_journal
from ..errors import Unstable
from . import KeyForm, is_a, without

# The name in `${name:arguments}`, and the variable in `${oc.env:NAME}` or `${oc.env:NAME,default}`.
_RESOLVER = re.compile(r"\$\{\s*([\w.\-]+)\s*:")
_VARIABLE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?([\w.\-]+)['"]?\s*[,}]""")
# As in `${${name}:arguments}`.
_COMPUTED_RESOLVER = re.compile(r"\$\{\s*[\w.\-]*\$\{[^{}]*\}[\w.\-]*\s*:")


def form_for(cls: type) -> KeyForm | None:
    if is_a(cls, "Metadata"):
        return without("resolver_cache")
    return _of_node if is_a(cls, "Node") else None


def _of_node(node: Any, reduce: Callable[[Any], Any]) -> Any:
    recipe, text = reduce(node), node._value()
    if type(text) is not str:
        return recipe
    if node._key() == "_target_":
        _count_target(node, text)
    if "${" not in text:
        return recipe
    return recipe[0], (*recipe[1], _needs_of(node, text)), *recipe[2:]


def _count_target(node: Any, text: str) -> None:
    """Hydra's `instantiate` imports what this names, so the code of that module counts."""
    if "${" in text:
        target = node._maybe_dereference_node(throw_on_resolution_failure=False)
        text = str(target._value()) if target is not None else ""
    if module := text.rpartition(".")[0]:
        context.needs_module(module)


def _needs_of(node: Any, text: str) -> list[object]:
    """The resolvers that the text calls, what they have cached for it, and the variables that it reads."""
    names, variables = _RESOLVER.findall(text), _VARIABLE.findall(text)
    if names.count("oc.env") != len(variables) or _COMPUTED_RESOLVER.search(text):
        raise Unstable(f"the config's value {text!r} computes the name of a resolver or of a variable")
    cache = OmegaConf.get_cache(node._get_root()) if node._get_parent() is not None else {}
    needs: list[object] = [(name, os.environ.get(name)) for name in variables if counts_in_a_journal(name)]
    for name in names:
        cached = [entry for entry in cache.get(name, {}).items() if all(part in text for part in entry[0])]
        needs.append((name, None if name.startswith("oc.") else BaseContainer._resolvers.get(name), cached))
    return needs
