"""Reads from a module's source what it imports, and which files near it it uses.

Shipping comes before any run, so neither can be observed. Both are read from the syntax tree.
"""

import ast
import os
import warnings
from functools import cached_property

from ..packing.inspection.imports import IMPORTERS
from . import selection

_SAME_PATH = frozenset({"Path", "PurePath", "str", "fspath", "abspath", "realpath", "normpath", "resolve", "absolute"})
# Every function that loads code by a name or a path.
_LOADERS = (*IMPORTERS, "run_module", "resolve_name", "spec_from_file_location", "run_path")
_WRITERS = frozenset({"mkdir", "makedirs", "write_text", "write_bytes", "touch", "FileHandler"})


class Source:
    """The text of one of the user's modules. It is parsed, and never run."""

    def __init__(self, module: str, path: str, text: bytes) -> None:
        self.module, self.path, self.text = module, path, text
        self.package = module if os.path.basename(path) == "__init__.py" else module.rpartition(".")[0]

    def parse(self) -> ast.Module | None:
        """Return the syntax tree. It is not kept, being fifty times as large as the text."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self.text)
        except (SyntaxError, ValueError, RecursionError):  # A worker reports it, if it ever imports the file.
            return None

    @cached_property
    def imports(self) -> set[str]:
        """Every module that the source names in an import, at any depth. Some names may not be modules."""
        names: set[str] = set()
        if b"import" not in self.text or not (tree := self.parse()):
            return names
        is_dynamic = b"import_module" in self.text or b"__import__" in self.text
        for node in ast.walk(tree) if is_dynamic else _statements(tree):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = self._absolute(node.module or "", node.level)
                names.update([base, *(f"{base}.{alias.name}" for alias in node.names)])
            elif isinstance(node, ast.Call) and _called(node) in IMPORTERS:
                for argument in node.args[:1]:
                    if isinstance(argument, ast.Constant) and isinstance(name := argument.value, str):
                        names.add(self._absolute(name.lstrip("."), len(name) - len(name.lstrip("."))))
        return names

    @cached_property
    def computes_an_import(self) -> bool:
        """Whether it may import a module outside its own package by a name that it does not spell out."""
        if not any(name.encode() in self.text for name in _LOADERS) or not (tree := self.parse()):
            return False
        nodes = list(ast.walk(tree))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.alias) and node.name in _LOADERS and node.asname:
                return True
            if getattr(node, "attr", None) in _LOADERS or getattr(node, "id", None) in _LOADERS:
                call = calls.get(node)  # type: ignore[call-overload]
                if not (call and call.args and _called(call) in IMPORTERS and self._is_known(call)):
                    return True
        return False

    def _is_known(self, call: ast.Call) -> bool:
        """Whether the call imports a literal name, or something inside this package."""
        start = call.args[0]
        if isinstance(start, ast.Constant):
            return True
        while isinstance(start, ast.BinOp | ast.JoinedStr | ast.FormattedValue):
            start = getattr(start, "left", None) or getattr(start, "value", None) or start.values[0]  # type: ignore[union-attr]
        text = getattr(start, "value", None)
        if isinstance(text, str) and text.startswith("."):
            return any(map(self._is_in_package, [*call.args[1:], *(keyword.value for keyword in call.keywords)]))
        return self._is_in_package(start)

    def _is_in_package(self, name: ast.expr) -> bool:
        top = self.package.partition(".")[0]
        is_spelled = str(getattr(name, "value", "")).partition(".")[0] == top
        return bool(top) and (is_spelled or getattr(name, "id", None) in ("__name__", "__package__"))

    def _absolute(self, name: str, level: int) -> str:
        if not level:
            return name
        return ".".join(filter(None, [self.package.rsplit(".", level - 1)[0], name]))

    def named_paths(self) -> list[str]:
        """The files and folders that the source finds from its own location, and does not write."""
        if not (b"__file__" in self.text or b"resources" in self.text) or not (tree := self.parse()):
            return []
        here = os.path.dirname(self.path)
        reader = _PathReader(self)
        reader.visit(tree)
        paths = reader.paths
        if paths:  # The name may reach the path through a function's argument.
            names = {name + suffix for name in reader.strings for suffix in ("", ".so")}
            beside = (os.path.normpath(os.path.join(here, name)) for name in names if not os.path.isabs(name))
            paths |= {path for path in beside if os.path.isfile(path) and not path.endswith(".py")}
        return sorted(
            path
            for path in paths
            if not any(selection.contains(written, path) for written in reader.written - {here})
            and not selection.contains(path, self.path)
            and selection.may_send(path, here)
            and not (os.path.isdir(path) and selection.is_working_folder(path))
        )


def _statements(tree: ast.Module) -> list[ast.AST]:
    found: list[ast.AST] = list(tree.body)
    for node in found:
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            found += getattr(node, field, ())
    return found


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


class _PathReader(ast.NodeVisitor):
    """Works out the expressions that build a path from `__file__`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.variables = {"__file__": source.path}
        self.paths: set[str] = set()
        self.written: set[str] = set()
        self.strings: set[str] = set()

    def visit(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=ast.expr() as value):
                if isinstance(target, ast.Name | ast.Attribute) and (text := self._value(value)) is not None:
                    self.variables[getattr(target, "id", None) or getattr(target, "attr", "")] = text
            case ast.Call() if _is_write(node):
                for part in [getattr(node.func, "value", None), *node.args[:1]]:
                    if part and (path := self._path(part)):
                        self.written.add(path)
            case ast.Constant(value=str(text)) if 0 < len(text) < 200 and text.isprintable():
                self.strings.add(text)
        if isinstance(node, ast.expr) and (path := self._path(node)):
            self.paths.add(path)
        else:
            self.generic_visit(node)

    def _path(self, node: ast.expr) -> str | None:
        text = self._value(node)
        # An absolute path that is spelled out means the same place on every machine.
        if text is None or not text.startswith(os.sep) or "\0" in text:
            return None
        return os.path.normpath(text)

    def _value(self, node: ast.expr) -> str | None:
        match node:
            case ast.Constant(value=str(text)):
                return None if os.path.isabs(text) else text
            case ast.Name(id=name):
                return self.variables.get(name)
            case ast.Attribute(value=inner, attr="parent"):
                return _parent(self._value(inner), 1)
            case ast.Attribute(attr=name):
                return self.variables.get(name)
            case ast.Subscript(ast.Attribute(value=inner, attr="parents"), ast.Constant(value=int(steps))):
                return _parent(self._value(inner), steps + 1)
            case ast.BinOp(left, ast.Div(), right):
                return self._joined([left, right])
            case ast.BinOp(left, ast.Add(), right):
                return self._concatenated([left, right])
            case ast.JoinedStr(values=[_, *_] as parts):
                return self._concatenated(parts)
            case ast.FormattedValue(value=inner):
                return self._value(inner)
            case ast.Call():
                return self._result(node)
        return None

    def _result(self, call: ast.Call) -> str | None:
        name, owner = _called(call), getattr(call.func, "value", None)
        if name in _SAME_PATH or name == "join":
            return self._joined(call.args or ([owner] if owner else []))
        if name == "dirname" and call.args:
            return _parent(self._value(call.args[0]), 1)
        if name == "files" and all(self._is_own_package(argument) for argument in call.args):
            return os.path.dirname(self.source.path)
        if owner is None or not call.args:
            return None
        if name == "joinpath":
            return self._joined([owner, *call.args])
        if name in ("with_name", "with_suffix"):
            path, last = self._value(owner), self._value(call.args[0])
            if path and last is not None:
                return f"{os.path.dirname(path)}/{last}" if name == "with_name" else os.path.splitext(path)[0] + last
        return None

    def _is_own_package(self, node: ast.expr) -> bool:
        return getattr(node, "id", None) in ("__package__", "__name__") or self._value(node) == self.source.package

    def _joined(self, nodes: list[ast.expr]) -> str | None:
        parts = [text for node in nodes if (text := self._value(node)) is not None]
        return os.path.join(*parts) if parts and len(parts) == len(nodes) else None

    def _concatenated(self, nodes: list[ast.expr]) -> str | None:
        rest = [node.value if isinstance(node, ast.Constant) else self._value(node) for node in nodes[1:]]
        parts = [text for text in (self._value(nodes[0]), *rest) if isinstance(text, str)]
        return "".join(parts) if len(parts) == len(nodes) and parts[0] else None


def _parent(path: str | None, steps: int) -> str | None:
    return path and os.path.normpath(os.path.join(path, *[os.pardir] * steps))


def _is_write(call: ast.Call) -> bool:
    if _called(call) != "open":
        return _called(call) in _WRITERS
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(getattr(argument, "value", None) in ("w", "a", "x", "wb", "ab", "xb") for argument in arguments)
