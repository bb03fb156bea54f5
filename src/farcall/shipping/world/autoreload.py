"""Moves a module's baseline to its edited source, once IPython's autoreload has patched the module in place.

Patches can always travel as changes to the old source. But a journal's keys would then differ from those of a fresh
process, which imports the new one. So the new source becomes the baseline if its import would give what this process
has: only plain functions, methods and literals differ, each is here as the source has it, and no import uses one.
"""

import abc
import ast
import collections
import pathlib
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

from . import imports
from .baselines import Baseline, baselines, current_baseline, tree_of
from .states import ABSENT

# A global, or a class and one of its methods.
_Binding = tuple[str, ...]

_PLAIN_DECORATORS = frozenset({"staticmethod", "classmethod", "property", "dataclass", "dataclasses.dataclass"})
_REFLECTION = frozenset({"globals", "locals", "vars", "getattr", "eval", "exec", "modules", "getmembers", "__dict__"})

_lock = threading.RLock()
# How often a baseline has moved.
count = 0


def catch_up() -> None:
    """Move the baselines that can move."""
    global count
    with _lock:
        for baseline in _all_baselines():
            with imports.sparing_the_import():
                if baseline.was_seen and _move(baseline, pathlib.Path(baseline.path).read_bytes()):
                    count += 1
                    imports.count += 1


def _all_baselines() -> list[Baseline]:
    return list(filter(None, map(current_baseline, list(baselines))))


def _move(baseline: Baseline, text: bytes) -> bool:
    changed_names = baseline.changed_names()
    if not changed_names:
        return False
    tree = tree_of(text)
    old, new = dict(_definitions(baseline.tree.body)), dict(_definitions(tree.body))
    both = old.keys() & new.keys()
    if not tree.body or list(_outline(baseline.tree.body, both)) != list(_outline(tree.body, both)):
        return False
    # What IPython adds has a copy of the module's globals, so that goes on travelling as a change.
    added, removed = new.keys() - both, old.keys() - both
    edited = {place for place in both if ast.dump(old[place]) != ast.dump(new[place])}
    if any(_find(baseline, place) is ABSENT for place in added):
        return False
    if any(_find(baseline, place) is not ABSENT for place in removed):
        return False
    # An edit that was undone leaves other code too. An equal literal that the script has assigned is the script's.
    suspects = {place for place in new if isinstance(new[place], ast.FunctionDef)} | edited | added
    suspects = {place for place in suspects if place[0] in changed_names}
    patched = {place for place in suspects if _is_as_written(baseline, place, new[place])}
    names = {place[0] for place in patched if _has_only(baseline, place[0], patched)}
    edited -= {place for place in edited if baseline.state(place[0]).value is ABSENT}
    if not (names or text != baseline.text) or not all(place in patched and place[0] in names for place in edited):
        return False
    if differing := edited | added | removed:
        literals = {place[0] for place in differing if not isinstance((old | new)[place], ast.FunctionDef)}
        used = _used_by_imports([tree, *(each.tree for each in _all_baselines())], literals)
        if not used.isdisjoint({*_REFLECTION, baseline.module.rpartition(".")[2], *(place[0] for place in differing)}):
            return False
    baseline.take_source(text)
    for name in names:
        baseline.accept(name)
    return True


def _definitions(body: list[ast.stmt], within: _Binding = ()) -> Iterator[tuple[_Binding, ast.stmt]]:
    """Yield the statements that only bind a name, and are the only ones that bind it so."""
    named = [(name, statement) for statement in body if (name := _name_of(statement, within))]
    counts = collections.Counter(name for name, _ in named)
    for name, statement in named:
        if counts[name] == 1 and isinstance(statement, ast.ClassDef):
            yield from _definitions(statement.body, (name,))
        elif counts[name] == 1:
            yield (*within, name), statement


def _name_of(statement: ast.stmt, within: _Binding) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) if _is_plainly_decorated(statement):
            return name
        case ast.ClassDef(name=name) if not within and _is_plainly_decorated(statement):
            return name
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value) if not within:
            return name if _literal(value) is not ABSENT else None
    return None


def _is_plainly_decorated(definition: ast.FunctionDef | ast.ClassDef) -> bool:
    return all(ast.unparse(each).partition("(")[0] in _PLAIN_DECORATORS for each in definition.decorator_list)


def _literal(expression: ast.expr) -> object:
    try:
        return ast.literal_eval(expression)
    except (ValueError, TypeError):
        return ABSENT


def _outline(body: list[ast.stmt], common: set[_Binding], within: _Binding = ()) -> Iterator[object]:
    """Yield what must stay the same: all but the content of the definitions, and the globals that come or go."""
    places = {id(statement): place for place, statement in _definitions(body, within)}
    for statement in body:
        if place := places.get(id(statement)):
            if place in common or within:
                yield place, [*map(ast.dump, getattr(statement, "decorator_list", ()))]
        elif isinstance(statement, ast.ClassDef) and any(id(member) in places for member in statement.body):
            yield statement.name, [*map(ast.dump, [*statement.bases, *statement.keywords, *statement.decorator_list])]
            yield list(_outline(statement.body, common, (statement.name,)))
        else:
            yield ast.dump(statement)


def _find(baseline: Baseline, place: _Binding) -> Any:
    found = baseline.namespace.get(place[0], ABSENT)
    return vars(found).get(place[1], ABSENT) if place[1:] else found


def _is_as_written(baseline: Baseline, place: _Binding, statement: Any) -> bool:
    """Say whether this process has at a place what the statement gives."""
    found, owner = _find(baseline, place), _find(baseline, place[:1])
    if not isinstance(statement, ast.FunctionDef):
        return repr(found) == repr(_literal(statement.value))
    if place[1:] and type(owner) not in (type, abc.ABCMeta):  # A metaclass may have called it.
        return False
    function = found.fget if type(found) is property else getattr(found, "__func__", found)
    if type(function) is not types.FunctionType or function.__globals__ is not baseline.namespace or vars(function):
        return False
    # Alone, as IPython compiles it. Beside its module's imports, it would get other instructions.
    source: Any = ast.parse(f"class {place[0]}: pass")
    (source.body[0] if place[1:] else source).body = [statement]
    code = compile(ast.unparse(source), "", "exec", dont_inherit=True)
    for name in place:
        code = next(each for each in code.co_consts if getattr(each, "co_name", None) == name)
    arguments = statement.args
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    defaults = tuple(map(_literal, arguments.defaults)), {key.arg: _literal(value) for key, value in keywords if value}
    return (
        _without_places(function.__code__) == _without_places(code)
        and repr((function.__defaults__ or (), function.__kwdefaults__ or {})) == repr(defaults)
        and all(cell.cell_contents is owner for cell in function.__closure__ or ())
    )


def _without_places(code: types.CodeType) -> types.CodeType:
    constants = tuple(_without_places(each) if type(each) is types.CodeType else each for each in code.co_consts)
    return code.replace(co_consts=constants, co_filename="", co_qualname="", co_firstlineno=1, co_linetable=b"")


def _has_only(baseline: Baseline, name: str, patched: set[_Binding]) -> bool:
    """Say whether the script has changed nothing else in a global."""
    paths = ([key for _, key in edit.path] for edit in baseline.edits(name))
    return (name,) in patched or all(tuple(path[:2]) in patched for path in paths)


def _used_by_imports(trees: Iterable[ast.Module], literals: set[str]) -> set[str]:
    """Return the names that importing these modules may use. A name stands for all the definitions that have it."""
    used: set[str] = set()
    within: dict[str, set[str]] = collections.defaultdict(set)
    for tree in trees:
        later: set[ast.AST] = set()
        for place, statement in _definitions(tree.body):
            body = statement.body if isinstance(statement, ast.FunctionDef) else [statement]
            later.update(body)
            for name in place:
                within[name].update(_mentions(body, literals, set()))
            # A class or function that is named like a module is used by whoever takes an attribute of that name.
            within[f"{place[0]}."].add(place[0])
        used.update(_mentions([tree], literals, later))
    pending = list(used)
    for name in pending:
        pending += within[name] - used
        used |= within[name]
    return used


def _mentions(start: Iterable[ast.AST], literals: set[str], skipped: set[ast.AST]) -> Iterator[str]:
    """Yield the names in some code. To import a function by its name is no use of it, but a literal is copied."""
    nodes, modules = list(start), {module.rpartition(".")[2] for module in baselines}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name in modules:
                yield from (attribute, f"{name}.")
                continue
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                yield name
            case ast.ImportFrom(names=aliases):
                for alias in aliases:
                    yield from literals if alias.name == "*" else literals & {alias.name}
                yield from (alias.name for alias in aliases if alias.asname)
        nodes += [child for child in ast.iter_child_nodes(node) if child not in skipped]
