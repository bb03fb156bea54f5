"""Reads from bytecode which variables a piece of code uses, and which attributes it takes from each.

`shipping/world/` follows these chains to find which of the script's changes a task can reach.
"""

import dis
import functools
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_")
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTE_WRITES = ("STORE_ATTR", "DELETE_ATTR")
_IS_FUNCTION = 1


class Chain(NamedTuple):
    """An expression such as `config.solver.tolerance`."""

    # A global or closure variable; or, if the code imports it itself, a module, with leading dots if it is relative.
    start: str
    attributes: tuple[str, ...]
    is_import: bool = False
    # Whether the code only binds it to a name, as an import statement does.
    is_only_bound: bool = False
    is_assigned: bool = False


class Usage(NamedTuple):
    """All that a piece of code reads, assigns and imports."""

    chains: tuple[Chain, ...]
    # The globals, attributes and literal keys that the code assigns or deletes.
    assigned: frozenset[str]
    # Every global and attribute that it mentions.
    names: frozenset[str]
    # The variables that it binds by importing, each with what it imports.
    imported: tuple[tuple[str, Chain], ...]


@functools.lru_cache(maxsize=4096)
def usage_of(code: types.CodeType) -> Usage:
    """What `code` and all the code within it use."""
    reader = _UsageReader(with_functions=True)
    reader.read(code, 0, len(code.co_code))
    return reader.usage()


@functools.lru_cache(maxsize=1024)
def usage_of_statements(code: types.CodeType, start: int = 0, stop: int | None = None) -> Usage:
    """What running a module's `code` between two offsets uses, without the bodies of the functions that it defines."""
    reader = _UsageReader(with_functions=False)
    reader.read(code, start, len(code.co_code) if stop is None else stop)
    return reader.usage()


class _UsageReader:
    """Collects a `Usage` from one or more code objects, instruction by instruction."""

    def __init__(self, *, with_functions: bool) -> None:
        self._with_functions = with_functions
        self._chains: dict[Chain, None] = {}
        self._assigned: set[str] = set()
        self._names: set[str] = set()
        # The variables that the code binds by importing.
        self._imported: dict[str, list[Chain]] = {}
        self._uses: list[tuple[Chain, bool]] = []

    def usage(self) -> Usage:
        for use, is_local in self._uses:
            if not is_local or use.is_import or use.start == "globals":
                self._chains[use] = None
            for origin in self._imported.get(use.start, ()):
                attributes = (*origin.attributes, *use.attributes)
                self._chains[Chain(origin.start, attributes, is_import=True, is_assigned=use.is_assigned)] = None
        imported = tuple((name, origin) for name, origins in self._imported.items() for origin in origins)
        return Usage(tuple(self._chains), frozenset(self._assigned), frozenset(self._names), imported)

    def read(self, code: types.CodeType, start: int, stop: int) -> None:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if not start <= step.offset < stop:
                continue
            if step.opcode in dis.hasname:
                self._names.add(step.argval)
            if step.opname == "IMPORT_NAME":
                self._import(steps, at)
            elif step.opname.startswith(_LOADS):
                self._uses.append((_chain(step.argval, steps, at + 1), False))
            elif "LOAD_FAST" in step.opname:
                # One instruction may stand for two, of which only the last can be followed by attributes.
                *others, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
                self._uses.append((_chain(last, steps, at + 1), True))
                if step.opname.startswith("LOAD"):
                    self._uses += [(Chain(name, ()), True) for name in others]
            elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                self._assigned.add(step.argval)
                self._chains[Chain(step.argval, (), is_only_bound=True, is_assigned=True)] = None
            elif step.opname in _ATTRIBUTE_WRITES:
                self._assigned.add(step.argval)
            elif step.opname == "STORE_SUBSCR" and steps[at - 1].opname == "LOAD_CONST":
                self._assigned.add(str(steps[at - 1].argval))
            elif isinstance(step.argval, types.CodeType) and self._may_run(step.argval):
                self.read(step.argval, 0, len(step.argval.co_code))

    def _may_run(self, inner: types.CodeType) -> bool:
        """A class's body runs where it stands, and so may a lambda or a comprehension, whose names start with "<"."""
        return self._with_functions or not inner.co_flags & _IS_FUNCTION or inner.co_name.startswith("<")

    def _import(self, steps: Sequence[dis.Instruction], at: int) -> None:
        level, members = steps[at - 2].argval, steps[at - 1].argval
        module = "." * level + steps[at].argval
        variables = _stored_variables(steps[at + 1 :])
        if members == ("*",):
            self._chains[Chain(module, (), is_import=True)] = None
        elif members:
            for member, variable in zip(members, variables, strict=False):
                self._bind(variable, Chain(module, (member,), is_import=True, is_only_bound=True))
        else:
            whole = Chain(module, (), is_import=True, is_only_bound=True)
            self._chains[whole] = None
            # `import a.b` binds a, and `import a.b as c` binds a.b.
            is_renamed = steps[at + 1].opname == "IMPORT_FROM"
            self._bind(next(variables), whole if is_renamed else whole._replace(start=module.partition(".")[0]))

    def _bind(self, variable: str, origin: Chain) -> None:
        self._chains[origin] = None
        self._imported.setdefault(variable, []).append(origin)


def _stored_variables(steps: Sequence[dis.Instruction]) -> Iterator[str]:
    for step in steps:
        if step.opname.startswith(_STORES):
            yield step.argval[0] if isinstance(step.argval, tuple) else step.argval


def _chain(start: str, steps: Sequence[dis.Instruction], at: int) -> Chain:
    attributes = []
    while steps[at].opname in _ATTRIBUTE_READS:
        attributes.append(steps[at].argval)
        at += 1
    if start == "sys" and attributes[:1] == ["modules"] and (lookup := _in_sys_modules(attributes[1:], steps, at)):
        return lookup
    if steps[at].opname in _ATTRIBUTE_WRITES:
        return Chain(start, (*attributes, steps[at].argval), is_assigned=True)
    return Chain(start, tuple(attributes))


def _in_sys_modules(method: list[str], steps: Sequence[dis.Instruction], at: int) -> Chain | None:
    """Return what a use of `sys.modules` comes to, unless it may get any module. `at` is the step that follows."""
    key = steps[at]
    if not method and key.opname == "CONTAINS_OP":
        return Chain("sys", ())
    use = steps[min(at + 1, len(steps) - 1)]
    is_subscript = not method and (use.opname == "BINARY_SUBSCR" or use.argrepr == "[]")
    if not is_subscript and not (method == ["get"] and use.opname in ("PRECALL", "CALL")):
        return None
    if key.opname == "LOAD_CONST" and type(key.argval) is str:
        return _chain("", steps, at + 2)._replace(start=key.argval, is_import=True)
    return Chain("globals", ()) if key.opname == "LOAD_GLOBAL" and key.argval == "__name__" else None
