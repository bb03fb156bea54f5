"""Makes digests of the user's modules that ignore comments, layout and where the files lie.

A function that is imported on the worker counts by its module's source, and by that of the modules which it can reach.
The digest is of syntax trees, statement by statement, so that an edit to a function that a task certainly cannot call
does not rerun that task. Wherever there is doubt, the code counts.
"""

import ast
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..shipping import selection
from ..shipping.collecting import Collector
from ..shipping.origins import private_modules
from ..shipping.snapshots import Snapshot
from ..shipping.sources import Source
from ..system.foreign_paths import relative
from .errors import Unstable
from .project import Project
from .reach import SourceReach

# With one of these, code can reach a module's function without spelling out its name.
_REFLECTION = frozenset(
    {"globals", "locals", "vars", "eval", "exec", "modules", "import_module", "__import__", "__globals__"}
    | {"f_globals", "getmodule", "getmembers", "getclosurevars", "resolve_name", "get_objects", "runpy"}
    | {"__getattr__", "__name__ as a value"}
)
_MOST_CANDIDATES = 500
_FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


class _Part(NamedTuple):
    """A top-level statement."""

    digest: bytes
    mentions: frozenset[str]
    # The name of the function that it defines, if running the statement does nothing else.
    defines: str | None
    # What a message calls it, if it binds one name.
    title: str = ""


class _Reached(NamedTuple):
    """The code that counts for something. Of the sources in its snapshots, only those in `sources` do."""

    snapshots: list[Snapshot]
    sources: list[Source]

    @classmethod
    def whole(cls, snapshots: list[Snapshot]) -> "_Reached":
        return cls(snapshots, [source for snapshot in snapshots for source in snapshot.sources])


class NamedDigest(NamedTuple):
    """A digest with the words by which a message names it, such as "the file sim.py", and those of its parts."""

    name: str
    digest: bytes
    parts: Sequence["NamedDigest"] = ()


def digest(parts: Iterable[bytes]) -> bytes:
    total = hashlib.blake2b(digest_size=16)
    for part in parts:
        total.update(len(part).to_bytes(8))
        total.update(part)
    return total.digest()


class CodeDigests:
    """Digests of the files as `collector` read them, which are those that the workers get.

    Data beside the code does not count: workers see which of it a task reads.
    """

    def __init__(self, collector: Collector, project: Project | None = None) -> None:
        self._collector, self._project = collector, project or Project()
        self._named: dict[str, list[NamedDigest]] = {}
        self._known: dict[str, bytes] = {}
        # By the text, since one file may be several modules.
        self._parts: dict[bytes, list[_Part]] = {}
        self._data: dict[Snapshot, bytes] = {}
        self._reach = SourceReach()

    def of_module(self, module: str) -> bytes:
        """A digest of a private module and all that it can reach; empty for any other module.

        As "module:function", it leaves out the module's functions which that one certainly does not use.
        """
        if module not in self._known:
            name, _, function = module.partition(":")
            found = self._reached_from(name, function)
            self._known[module] = self._of(found, name, function) if found.snapshots else b""
        return self._known[module]

    def files_of(self, module: str) -> list[NamedDigest]:
        """The parts of what `of_module` covers."""
        if module not in self._named:
            name, _, function = module.partition(":")
            self._named[module] = list(self._files_of(self._reached_from(name, function), name, function))
        return self._named[module]

    def listed_files(self) -> list[NamedDigest]:
        """The parts of what `of_listed_files` covers."""
        if "" not in self._named:
            files = list(self._files_of(self._listed()))
            self._named[""] = [NamedDigest("files=", self.of_listed_files(), files)]
        return self._named[""]

    def of_listed_files(self) -> bytes:
        """A digest of `files=`: the names by which tasks find them, and their content."""
        listed = self._collector.listed
        if not listed.layout.listed:
            return b""
        names = map(os.fsencode, sorted(map(self._within_project, listed.layout.listed)))
        return digest([*names, self._of(self._listed())])

    def _within_project(self, path: str) -> str:
        return path if (below := self._project.below(path)) is None else f"\0{below}"

    def _listed(self) -> _Reached:
        return _Reached.whole([self._collector.listed, *self._collector.listed_code])

    def _reached_from(self, module: str, name: str) -> _Reached:
        found = [snapshot for snapshot in self._collector.closure([module]) if snapshot.files]
        reached = _Reached.whole(found)
        if (in_reach := self._sources_in_reach(found, module, name)) is not None:
            snapshots = [each for each in found if not each.sources or not in_reach.isdisjoint(each.sources)]
            reached = _Reached(snapshots, [source for source in reached.sources if source in in_reach])
        if any(source.computes_an_import for source in reached.sources):
            found = self._collector.closure([module, *_any_private_module(module)])
            return _Reached.whole([snapshot for snapshot in found if snapshot.files])
        return reached

    def _sources_in_reach(self, snapshots: list[Snapshot], module: str, name: str) -> set[Source] | None:
        """A package is sent whole, but only these of its sources count. None stands for all."""
        if all(len(snapshot.sources) < 2 for snapshot in snapshots) or any(map(_is_opaque, snapshots)):
            return None
        return self._reach.among(_Reached.whole(snapshots).sources, module, name)

    def _files_of(self, reached: _Reached, module: str = "", function: str = "") -> Iterator[NamedDigest]:
        used = self._used(reached, module, function)
        for snapshot in reached.snapshots:
            for source in filter(used.__contains__, snapshot.sources):
                name = os.path.relpath(source.path, snapshot.base)
                name = os.path.join(os.path.basename(snapshot.base), name) if source.package else name
                parts = [NamedDigest(f"{part.title} in {name}", part.digest) for part in used[source] if part.title]
                yield NamedDigest(f"the file {name}", digest(part.digest for part in used[source]), parts)
            for name, content in self._other_files(snapshot):
                yield NamedDigest(f"the file {name}", digest([content]))

    def _of(self, reached: _Reached, module: str = "", function: str = "") -> bytes:
        used = self._used(reached, module, function)
        code = [digest([source.module.encode(), *(part.digest for part in parts)]) for source, parts in used.items()]
        return digest(sorted([*code, *map(self._data_of, reached.snapshots)]))

    def _used(self, reached: _Reached, module: str, function: str) -> dict[Source, list[_Part]]:
        """With `function`, leaves out those functions of `module` that it certainly cannot reach."""
        parts = {source: self._parts_of(source) for source in reached.sources}
        for source in reached.sources:
            if function and source.module == module and not any(map(_is_opaque, reached.snapshots)):
                others = [part for other in reached.sources if other is not source for part in parts[other]]
                parts[source] = _reachable(parts[source], function, module.rpartition(".")[2], others)
        return parts

    def _data_of(self, snapshot: Snapshot) -> bytes:
        if snapshot not in self._data:
            files = self._other_files(snapshot)
            self._data[snapshot] = digest(part for name, content in files for part in (os.fsencode(name), content))
        return self._data[snapshot]

    def _other_files(self, snapshot: Snapshot) -> Iterator[tuple[str, bytes]]:
        """Those that count and are not sources, each with its content or what stands for that."""
        sources = {source.path for source in snapshot.sources}
        contents = {path: file.content for path, file in snapshot.files.items() if path not in sources}
        contents.update({path: repr(stamp).encode() for path, stamp in snapshot.stamps.items()})
        for path in sorted(contents):
            if self._counts(snapshot, path):
                yield relative(path, snapshot.base), bytes(contents[path] or b"")

    def _counts(self, snapshot: Snapshot, path: str) -> bool:
        """A snapshot without sources is all of `files=`, a library, an archive or a compiled module."""
        return not snapshot.sources or selection.is_code(path) or path.endswith(".pyc")

    def _parts_of(self, source: Source) -> list[_Part]:
        if source.text not in self._parts:
            try:
                parts = [_part(node) for node in tree.body] if (tree := source.parse()) else None
            except RecursionError:
                parts = None
            self._parts[source.text] = [_Part(source.text, _REFLECTION, None)] if parts is None else parts
        return self._parts[source.text]


def _any_private_module(importer: str) -> list[str]:
    names = private_modules()
    if len(names) > _MOST_CANDIDATES:
        raise Unstable(f"{importer} leads to an import by a computed name, which could mean {len(names)} modules")
    return names


def _is_opaque(snapshot: Snapshot) -> bool:
    """Whether it has Python code that cannot be read, which might call anything."""
    return bool(snapshot.layout.import_archives) or any(
        path.endswith(".pyc") or ".cpython-" in path or ".abi3." in path for path in snapshot.files
    )


def _part(statement: ast.stmt) -> _Part:
    is_inert = isinstance(statement, _FunctionNode) and _is_inert(statement)
    defines = getattr(statement, "name", None) if is_inert else None
    return _Part(digest([ast.dump(statement).encode()]), _mentions(statement), defines, _title(statement))


def _mentions(statement: ast.stmt) -> frozenset[str]:
    """Return the names that a statement spells out. A whole project may pass through here, and `ast.walk` is slow."""
    mentions: set[str] = set()
    uses_of_name = []
    nodes: list[Any] = [statement]
    for node in nodes:
        kind = type(node)
        if kind is ast.Name:
            if node.id == "__name__":
                uses_of_name.append(node)
            else:
                mentions.add(node.id)
        elif kind is ast.Attribute:
            mentions.add(node.attr)
            nodes.append(node.value)
        elif kind is ast.Constant:
            if type(node.value) is str:
                mentions.update(node.value.replace(":", ".").split("."))
        elif kind is list:
            nodes += node
        elif kind is ast.alias and node.asname:
            mentions.update(node.name.split("."))
        elif isinstance(node, ast.AST):
            nodes += [getattr(node, field) for field in node._fields]
    if uses_of_name:
        harmless = _harmless_uses_of_name(statement)
        mentions.update("__name__" if node in harmless else "__name__ as a value" for node in uses_of_name)
    return frozenset(mentions)


def _title(statement: ast.stmt) -> str:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return f"the function {name}"
        case ast.ClassDef(name=name):
            return f"the class {name}"
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return f"the global {name}"
    return ""


def _harmless_uses_of_name(statement: ast.stmt) -> set[ast.AST]:
    """As in `__name__ == "__main__"` and `getLogger(__name__)`. Other callees may look the module up."""
    found: set[ast.AST] = set()
    for node in ast.walk(statement):
        match node:
            case ast.Compare(left=name) | ast.Call(ast.Attribute(attr="getLogger") | ast.Name("getLogger"), [name]):
                found.add(name)
    return found


def _is_inert(function: _FunctionNode) -> bool:
    header = [function.args, *filter(None, [function.returns])]
    acts = any(isinstance(node, ast.Call | ast.NamedExpr) for part in header for node in ast.walk(part))
    return not (acts or function.decorator_list or function.name.startswith("__"))


def _reachable(parts: list[_Part], function: str, module_name: str, others: list[_Part]) -> list[_Part]:
    mentions = {function}.union(*(part.mentions for part in others))
    kept: set[int] = set()
    while new := [
        position
        for position, part in enumerate(parts)
        if position not in kept and (part.defines is None or part.defines in mentions)
    ]:
        kept.update(new)
        mentions.update(*(parts[position].mentions for position in new))
    # Code that holds the module itself can go through all its functions.
    if module_name in mentions or not mentions.isdisjoint(_REFLECTION):
        return parts
    return [parts[position] for position in sorted(kept)]
