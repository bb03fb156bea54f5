"""Finds the modules that the script imports for their effect on other modules, which a worker must import too.

No pickle names a plug-in that only registers a file format or an environment, so nothing else would bring it along.
"""

import ast
import functools
import importlib.util
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...packing.inspection.usage import Chain, usage_of
from . import libraries
from .adoption import baseline_of
from .baselines import baselines
from .owners import MACHINERY, is_own_module, library_of, name_of, namespace_of
from .patches import is_standard
from .script import script_code

# What a module does to these as it is imported, it does for its own sake.
_NO_REGISTRIES = frozenset({"sys", "os", "warnings", "logging", "atexit", "typing", "abc", "collections", *MACHINERY})


class PlugIn(NamedTuple):
    """A plug-in is a module that a worker imports as soon as it has imported what that extends."""

    module: str
    # The user's module, or the library, that its import changes. None if that is not known.
    extends: str | None


class _Effect(NamedTuple):
    """An effect is something that a module does, as it is imported, to what it has imported."""

    # The global that the statement starts from.
    start: str
    # Whether it assigns something there, or calls something with "register" in its name.
    registers: bool


def find_plug_ins() -> list[PlugIn]:
    """An installed module is one if the script never uses it, and any module if its source registers something."""
    imported, used = _scripts_imports()
    found = []
    for module in imported:
        library = library_of(module)
        if not (is_own_module(module) or is_standard(library) or library in MACHINERY or module in libraries.TABLE):
            if module not in used:
                found.append(PlugIn(module, None))
            elif library not in libraries.TABLE:
                found += _of_installed(module)
    own = [module for module in imported if is_own_module(module)]
    for module in own:
        if baseline := baseline_of(module):
            for start, registers in _effects(baseline.tree):
                target = _module_behind(baseline.namespace.get(start), module)
                if is_own_module(target):
                    # What an import that was seen has changed is known, apart from the subclasses that it has added.
                    extended = baseline_of(target)
                    if not baseline.was_seen or (extended and b"__subclasses__" in extended.text):
                        found.append(PlugIn(module, target))
                elif target and (registers or (module in imported and module not in used)):
                    found.append(PlugIn(module, library_of(target)))
            names = _imports_of(usage_of(baseline.code).chains, baseline.namespace)
            own += [name for name in dict.fromkeys(names) if is_own_module(name) and name not in own]
    return list(dict.fromkeys(found))


def _scripts_imports() -> tuple[list[str], set[str]]:
    """The modules that the script has imported by a statement, and those of them from which it takes something."""
    imported: list[str] = []
    used: set[str] = set()
    for part in script_code():
        chains = usage_of(part.code).chains
        imported += _imports_of(chains, part.namespace)
        for chain in chains:
            if chain.is_import or namespace_of(part.namespace.get(chain.start)):
                start = chain.start if chain.is_import else name_of(part.namespace[chain.start])
                names = [".".join([start, *chain.attributes[:end]]) for end in range(len(chain.attributes))]
                if not (chain.is_only_bound and f"{start}.{'.'.join(chain.attributes)}" in sys.modules):
                    used.update(names)
    # A package is used when one of its modules is; and one that is only the way to another is no plug-in itself.
    used.update(name.rpartition(".")[0] for name in [*used, *imported])
    used.update(library_of(name) for name in imported if "." in name)
    return list(dict.fromkeys(imported)), used


def _imports_of(chains: Iterable[Chain], namespace: dict[str, Any]) -> Iterator[str]:
    for chain in chains:
        if chain.is_import and (chain.is_only_bound or not chain.attributes):
            try:
                name = importlib.util.resolve_name(chain.start, namespace.get("__package__"))
            except ImportError:
                continue
            yield from (each for each in (name, ".".join([name, *chain.attributes])) if sys.modules.get(each))


def _of_installed(module: str) -> list[PlugIn]:
    """What its inner modules register counts too, unless that is with a standard module, which most packages do."""
    prefix = f"{module}."
    inner = [name for name in list(sys.modules) if name.startswith(prefix) and _may_register(name)]
    targets = [
        *_registered_with(module),
        *(each for name in inner for each in _registered_with(name) if not is_standard(each)),
    ]
    return [PlugIn(module, target) for target in targets if target and target != library_of(module)]


def _registered_with(module: str) -> list[str]:
    namespace = namespace_of(sys.modules.get(module))
    effects = _effects_in_file(str(namespace.get("__file__")))
    return [library_of(_module_behind(namespace.get(start), module)) for start, registers in effects if registers]


@functools.cache
def _may_register(module: str) -> bool:
    """Whether its statements have a name with "register" in it. This is far quicker than parsing its source."""
    try:
        loader = namespace_of(sys.modules.get(module))["__loader__"]
        if not loader.path.endswith(".py") or b"register" not in loader.get_data(loader.path):
            return False
        return any("register" in name.lower() for name in loader.get_code(loader.name).co_names)
    except (AttributeError, ImportError, KeyError, OSError, SyntaxError):
        return False


@functools.cache
def _effects_in_file(path: str) -> list[_Effect]:
    try:
        text = Path(path).read_bytes() if path.endswith(".py") else b""
        with warnings.catch_warnings(action="ignore"):
            return _effects(ast.parse(text)) if b"register" in text else []
    except (OSError, SyntaxError, ValueError):
        return []


def _module_behind(value: Any, importer: str) -> str:
    """The module from which `importer` has this value, or nothing if that is none that it could extend."""
    if namespace_of(value):
        module = name_of(value)
    else:
        module = str((value if issubclass(type(value), type | types.FunctionType) else type(value)).__module__)
    if module == "builtins":  # A plain table may be another module's.
        holders = (name for name, baseline in list(baselines.items()) if name != importer)
        module = next((name for name in holders if _holds(name, value)), "") if type(value) in (dict, list, set) else ""
    return "" if module == importer or library_of(module) in _NO_REGISTRIES else module


def _holds(module: str, value: object) -> bool:
    return any(each is value for each in list(baselines[module].namespace.values()))


@functools.lru_cache(maxsize=4096)
def _effects(tree: ast.Module) -> list[_Effect]:
    """Those of its statements, and of its own functions that they call."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    statements: list[ast.AST] = list(tree.body)
    found = []
    for statement in statements:
        targets: list[ast.expr] = []
        match statement:
            case ast.Expr(ast.Call() as call):
                targets = [call]
            case ast.Assign(targets=assigned):
                targets = [target for target in assigned if not isinstance(target, ast.Name)]
            case ast.AugAssign():
                targets = [statement.target]
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                targets = statement.decorator_list
            case ast.ClassDef():
                targets = [*statement.decorator_list, *statement.bases]
            case _:
                for field in ("body", "orelse", "finalbody", "handlers"):
                    statements += getattr(statement, field, ())
        for target in (*targets, *_registering_calls(statement)):
            if names := _dotted(target):
                is_assignment = isinstance(statement, ast.Assign | ast.AugAssign)
                registers = is_assignment or any("register" in name.lower() for name in names)
                found.append(_Effect(names[0], registers))
                if names[0] in functions:
                    statements += functions.pop(names[0]).body
    return found


def _registering_calls(statement: ast.AST) -> list[ast.Call]:
    """Those whose result a statement uses, as `status = register(name) and status` does."""
    if not isinstance(statement, ast.Assign | ast.Return) or not statement.value:
        return []
    calls = [node for node in ast.walk(statement.value) if isinstance(node, ast.Call)]
    return [call for call in calls if any("register" in name.lower() for name in _dotted(call))]


def _dotted(node: ast.expr) -> list[str]:
    """The names in an expression such as `a.b["c"].d()`."""
    match node:
        case ast.Name(id=name):
            return [name]
        case ast.Attribute(value=inner, attr=name):
            return [*names, name] if (names := _dotted(inner)) else []
        case ast.Subscript(value=inner) | ast.Call(func=inner):
            return _dotted(inner)
    return []
