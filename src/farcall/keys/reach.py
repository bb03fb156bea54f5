"""Works out from their source which of the user's modules some code can reach.

Code reaches the modules that it imports, with the `__init__` of each package on the way, the modules that it names as
attributes of a package or in a text, and all that those reach. Where a name might be computed, it reaches everything.
"""

import ast
import collections
from collections.abc import Iterable, Iterator

from ..shipping.sources import Source

# Code that uses one of these can come by a module that it does not name.
_IMPORTING_LIBRARIES = frozenset({"hydra", "lazy_loader", "pkgutil", "pydoc", "runpy", "pkg_resources"})
_IMPORTING_NAMES = frozenset(
    {"import_module", "__import__", "spec_from_file_location", "find_spec", "entry_points", "import_string"}
    | {"__path__", "__subclasses__", "__globals__", "f_globals", "getmodule", "get_objects", "Unpickler", "read_pickle"}
)
_IMPORTING_BUILTINS = frozenset({"eval", "exec"})
_UNPICKLERS = ("pickle", "cloudpickle", "dill", "joblib", "torch", "yaml")
_IMPORTING_MEMBERS = frozenset(
    {("sys", "modules"), ("shelve", "open"), ("yaml", "unsafe_load")}
    | {(library, function) for library in _UNPICKLERS for function in ("load", "loads")}
)
_HARMLESS_ATTRIBUTES = frozenset({"__version__", "__name__", "__file__", "__doc__"})


class Uses:
    """Lists what one source does with names, as far as that can lead to a module."""

    def __init__(self, source: Source) -> None:
        self.imports = source.imports
        # Each local name that an import binds, with the dotted name of what it gets.
        self.bound: set[tuple[str, str]] = set()
        # `a.b.c` gives ("a", "b") and ("b", "c") as attributes, and "c" as a value.
        self.attributes: set[tuple[str, str]] = set()
        self.values: set[str] = set()
        self.texts: set[str] = set()
        tree = source.parse()
        self.can_reach_anything = tree is None
        nodes = list(ast.walk(tree)) if tree else []
        owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        for node in nodes:
            self._read(node, source, is_owner=node in owners)
        self.can_reach_anything |= self._imports_through_a_library()

    def _read(self, node: ast.AST, source: Source, *, is_owner: bool) -> None:
        match node:
            case ast.Import(names=aliases):
                for alias in aliases:
                    top = alias.name.partition(".")[0]
                    self.bound.add((alias.asname, alias.name) if alias.asname else (top, top))
            case ast.ImportFrom(module=module, names=aliases, level=level):
                package = source.package.rsplit(".", level - 1)[0] if level else ""
                base = ".".join(filter(None, [package, module]))
                for alias in aliases:
                    self.bound.add((alias.asname or alias.name, f"{base}.{alias.name}"))
                    self.can_reach_anything |= alias.name in _IMPORTING_NAMES
            case ast.Constant(value=str(text)):
                self.texts.add(text.partition(":")[0])
            case ast.Name(id=name):
                # The globals of an `__init__` hold the package's modules.
                lists_modules = name in ("globals", "locals", "vars") and source.module == source.package
                self.can_reach_anything |= lists_modules or name in _IMPORTING_BUILTINS or name in _IMPORTING_NAMES
                if not is_owner:
                    self.values.add(name)
            case ast.Attribute(value=owner, attr=name):
                self.can_reach_anything |= name in _IMPORTING_NAMES
                self.attributes.add((getattr(owner, "id", None) or getattr(owner, "attr", ""), name))
                if not is_owner:
                    self.values.add(name)

    def _imports_through_a_library(self) -> bool:
        meanings = dict(self.bound)
        members = {(meanings.get(owner, owner), name) for owner, name in self.attributes}
        members |= {dotted.rpartition(".")[::2] for _, dotted in self.bound}
        libraries = {name.partition(".")[0] for name in self.imports}
        return bool(members & _IMPORTING_MEMBERS or libraries & _IMPORTING_LIBRARIES)


class SourceReach:
    """Answers for any module, and reads each source once."""

    def __init__(self) -> None:
        self._uses: dict[Source, Uses] = {}

    def among(self, sources: list[Source], module: str, name: str) -> set[Source] | None:
        """Those of `sources` that `name` of `module` can reach; None if that may be any.

        With no `name`, the code holds the module itself, and so every module below it.
        """
        modules = {source.module for source in sources}
        if module not in modules:
            return None
        packages = {parent for each in modules for parent in _with_parents(each) if parent != each}
        wanted = {f"{module}.{name}" if name else f"{module}.*"}
        if f"{module}.{name}" in packages:
            wanted.add(f"{module}.{name}.*")
        reached: set[Source] = set()
        while (found := _matching(sources, wanted)) != reached:
            reached = found
            uses = [self._uses_of(source) for source in reached]
            if any(each.can_reach_anything for each in uses):
                return None
            for each in uses:
                wanted |= each.imports
                wanted.update(text for text in each.texts if "." in text)
            wanted.update(_through_packages(uses, packages))
        return reached

    def _uses_of(self, source: Source) -> Uses:
        if source not in self._uses:
            self._uses[source] = Uses(source)
        return self._uses[source]


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def _matching(sources: list[Source], wanted: Iterable[str]) -> set[Source]:
    """The sources that importing these dotted names runs. "lab.*" stands for all that is below "lab"."""
    names = {parent for name in wanted for parent in _with_parents(name)}
    return {
        source
        for source in sources
        if source.module in names or any(f"{parent}.*" in names for parent in _with_parents(source.module))
    }


def _through_packages(uses: list[Uses], packages: set[str]) -> Iterator[str]:
    """What the code takes from the packages that it holds. A name counts in all sources, since they may pass it on."""
    bound = {pair for each in uses for pair in each.bound}
    values = {name for each in uses for name in each.values}
    attributes, renamed = collections.defaultdict(set), collections.defaultdict(set)
    for each in uses:
        for owner, attribute in each.attributes:
            attributes[owner].add(attribute)
    for local, dotted in bound:
        renamed[dotted.rpartition(".")[2]].add(local)
    held = [(local, dotted) for local, dotted in bound if dotted in packages]
    for local, package in held:
        if local in values or any(a.startswith("__") and a not in _HARMLESS_ATTRIBUTES for a in attributes[local]):
            yield f"{package}.*"
        yield from (f"{package}.{attribute}" for attribute in attributes[local])
        further = [(other, package) for other in renamed[local]]
        further += [(attribute, f"{package}.{attribute}") for attribute in attributes[local]]
        held += [pair for pair in further if pair[1] in packages and pair not in held]
