"""Keeps a baseline of each of the user's modules, which is the module as it was when its import ended.

A worker's own import gives it the same, so only what differs from the baseline has to be sent.
"""

import ast
import collections
import functools
import sys
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...packing.inspection.nature import ATOMS
from ...packing.inspection.places import WatchedPlaces
from ...packing.inspection.usage import usage_of
from .edits import ATTRIBUTE, Edit
from .owners import name_of, namespace_of
from .states import ABSENT, GlobalState, is_same, rebinding

# The import system and the interpreter keep these in a module.
_PYTHONS_OWN = frozenset(
    {"__name__", "__doc__", "__package__", "__loader__", "__spec__", "__file__", "__cached__", "__path__"}
    | {"__builtins__", "__warningregistry__", "__annotations__", "__annotate__", "__conditional_annotations__"}
)


class Assumption(NamedTuple):
    """Stands for a change that the script may have made before farcall could watch the module."""

    # Gives the edits that send the whole value, whatever has happened to it.
    edits: Callable[[object], list[Edit]]
    # The attributes and keys that the script has assigned. Any other value that cannot travel is the module's own.
    assigned: frozenset[str]


class Baseline:
    """Holds the state of every global of one module as its import left it, and works out the edits made since.

    It also keeps the module's source, which shows what the module's own code assigns and so what a worker can make for
    itself.
    """

    def __init__(self, module: str, text: bytes, older: Sequence[GlobalState] = ()) -> None:
        """`older` are the first states of the globals that the script had changed before the import."""
        self.module, self.text = module, text
        self.namespace = namespace_of(sys.modules[module])
        self.spec, self.path = self.namespace.get("__spec__"), str(self.namespace["__file__"])
        contents = {key: held for state in older for key, held in state.contents().items()}
        self._states = {name: GlobalState(module, name, self.value(name), contents) for name in self.names()}
        # False if farcall came after the import, and the states and the text are from then.
        self.was_seen = True
        # The globals that a statement of the script assigns. Assigning the very object that is there leaves no trace.
        self.assigned_by_script: set[str] = set()
        self.assumptions: dict[str, Assumption] = {}
        # By global: the modules whose import has changed it, as one does that registers something.
        self.extended_by: dict[str, set[str]] = {}
        # The script's changes to other modules that were in force at the import, by module and global.
        self.earlier: dict[tuple[str, str], Any] = {}
        self._is_untouched: Callable[[], bool] = lambda: False
        self._changed: list[str] = []

    def names(self) -> list[str]:
        """Its globals, without the submodules that the import system adds to a package."""
        return [name for name in list(self.namespace) if self.value(name) is not ABSENT]

    def value(self, name: str) -> object:
        value = self.namespace.get(name, ABSENT)
        if name in _PYTHONS_OWN or type(name) is not str or name_of(value) == f"{self.module}.{name}":
            return ABSENT
        return value

    def first_code(self) -> list[types.CodeType]:
        """Return the code that its functions and methods had when this baseline was made."""
        held = (fields for state in self._states.values() for fields in state.contents().values())
        found = (fields.get("__code__") for fields in held if isinstance(fields, dict))
        return [code for code in found if type(code) is types.CodeType]

    def all_names(self) -> list[str]:
        """The globals that it has or has had."""
        return list(dict.fromkeys([*self._states, *self.names()]))

    def state(self, name: str) -> GlobalState:
        return self._states.get(name) or GlobalState(self.module, name, ABSENT)

    def edits(self, name: str, *, slowly: bool = True) -> list[Edit]:
        """What turns the global as it was into the global as it is."""
        value, state = self.value(name), self.state(name)
        if name in self.assumptions and is_same(value, state.value):
            return self.assumptions[name].edits(value) + state.edits(value, slowly=slowly)
        may_be_assigned = value is not state.value or (name in self.assigned_by_script and type(value) in ATOMS)
        if may_be_assigned and is_same(value, state.value) and name not in self.literals:
            # The script has assigned what the module worked out here, and a worker may work out something else.
            return [rebinding(((ATTRIBUTE, name),), value)]
        return state.edits(value, slowly=slowly)

    def changed_names(self) -> list[str]:
        """The globals that have changed, as far as the quick checks show."""
        if not self._is_untouched():
            self._changed = [name for name in self.all_names() if self.edits(name, slowly=False)]
            places = WatchedPlaces()
            places.dicts.append(self.namespace)
            for state in self._states.values():
                places.add(state.places)
            self._is_untouched = (lambda: False) if self._changed else places.check()
        return self._changed

    def accept(self, name: str) -> None:
        """Take the global as it is now for the work of an import."""
        self._states[name] = GlobalState(self.module, name, self.value(name))

    def take_source(self, text: bytes) -> None:
        """Take the module for the work of this source."""
        self.text = text
        for name, member in vars(Baseline).items():
            if isinstance(member, functools.cached_property):
                vars(self).pop(name, None)

    def disown(self, name: str) -> None:
        """Take the global for one that the import did not make."""
        self._states.pop(name, None)

    @functools.cached_property
    def tree(self) -> ast.Module:
        """Its source, without what only runs when it is the script."""
        return tree_of(self.text)

    @functools.cached_property
    def code(self) -> types.CodeType:
        with warnings.catch_warnings(action="ignore"):
            return compile(self.tree, self.path, "exec", dont_inherit=True)

    @functools.cached_property
    def literals(self) -> dict[str, object]:
        """The globals that one statement of the source, and no other, gives a literal value."""
        stores = [node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store]
        found = {}
        for statement in self.tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                    try:
                        found[name] = ast.literal_eval(value)
                    except (ValueError, TypeError):
                        continue
        counts = collections.Counter(stores)
        return {name: value for name, value in found.items() if counts[name] == 1}

    @functools.cached_property
    def imported_names(self) -> set[str]:
        """The globals that it takes from other modules under the same name."""
        statements = [node for node in self.tree.body if isinstance(node, ast.ImportFrom)]
        return {alias.name for node in statements for alias in node.names if not alias.asname}

    def assigns(self, name: object) -> bool:
        """Whether the module's own code assigns a global, an attribute or a key of this name."""
        return name in usage_of(self.code).assigned

    @functools.cached_property
    def caches(self) -> set[str]:
        """The names of the dicts in which one of its functions looks a value up, and stores one that it has made."""
        found: set[str] = set()
        for function in [node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef)]:
            given = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
            looked_in, stores = set(), []
            for node in ast.walk(function):
                match node:
                    case ast.Subscript(table, _, ast.Load()) | ast.Call(ast.Attribute(table, "get")):
                        looked_in.add(ast.unparse(table))
                    case ast.Call(ast.Attribute(table, "setdefault"), [_, value]):
                        looked_in.add(ast.unparse(table))
                        stores.append((table, value))
                    case ast.Assign(targets, value):
                        stores += [(target.value, value) for target in targets if isinstance(target, ast.Subscript)]
            filled = {ast.unparse(table) for table, value in stores if ast.unparse(value) not in given}
            found.update(table.rpartition(".")[2] for table in filled & looked_in)
        return found


def tree_of(text: bytes) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):  # It has been edited since.
        return ast.Module([], [])
    guard = "__name__ == '__main__'"
    tree.body = [node for node in tree.body if not (isinstance(node, ast.If) and ast.unparse(node.test) == guard)]
    return tree


# By module.
baselines: dict[str, Baseline] = {}


def current_baseline(module: str) -> Baseline | None:
    """That of the module which is now imported under this name, unless it has been reloaded unseen."""
    found, namespace = baselines.get(module), namespace_of(sys.modules.get(module))
    return found if found and found.namespace is namespace and found.spec is namespace.get("__spec__") else None
