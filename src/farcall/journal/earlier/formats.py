"""How formats 1 and 2 made their keys, by which alone their results are found.

Each class undoes what the next format changed. A change to keys that is not undone here loses users' results.
"""

import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

from ...keys import anatomy, forms
from ...keys.calls import CallKeys
from ...keys.code import CodeDigests
from ...keys.dialect import Dialect
from ...keys.errors import Unstable
from ...packing.copying import call_apart
from ...packing.inspection.imports import imported_by
from ...packing.registry import rule_for
from ...packing.residents import ResidentMethod
from ...shipping.snapshots import Snapshot
from ...shipping.sources import Source

# Files of `packing.rules`, and single rules as "file.function", that came after each format.
_RULES_AFTER_2: frozenset[str] = frozenset()
_RULES_AFTER_1 = _RULES_AFTER_2 | {
    *("compiled", "mpmath", "pint", "pyarrow", "pydantic", "torch", "wrapt"),
    *("numpy._reduce_generator", "tools._reduce_random"),
}
# The files of `keys.forms` in format 2.
_FORMS_OF_2 = frozenset({"joblib", "networkx", "numpy", "pandas", "pydantic", "scipy", "sklearn", "torch"})


class _Dialect2(Dialect):
    """Format 2 had fewer forms for libraries' objects, and counted an imported package whole."""

    counts_outdated_classes = False
    _later_rules = _RULES_AFTER_2

    def form_for(self, cls: type) -> forms.KeyForm | None:
        return forms.form_for(cls, among=_FORMS_OF_2)

    def reduced(self, obj: Any) -> Any:
        rule = rule_for(type(obj))
        package, _, file = str(getattr(rule, "__module__", "")).rpartition(".")
        is_later = file in self._later_rules or f"{file}.{getattr(rule, '__name__', '')}" in self._later_rules
        return anatomy.reduced(obj, use_rule=not (is_later and package == "farcall.packing.rules"))

    def imports_of(self, function: types.FunctionType) -> Iterable[str]:
        return imported_by(function.__code__, function.__globals__.get("__package__"))

    def function_parts(self, function: types.FunctionType) -> list[Any]:
        return anatomy.of_function(function)


class _Dialect1(_Dialect2):
    """Format 1 had no forms at all, and lacked the rules and the wrappers that came after it."""

    _later_rules = _RULES_AFTER_1

    def stand_in(self, obj: Any) -> Any:
        if type(obj) is ResidentMethod:
            return obj._farcall_target()
        return operator.call if obj is call_apart else obj

    def form_for(self, cls: type) -> forms.KeyForm | None:
        return None

    def recipe(self, obj: Any) -> Any:
        return self.reduced(obj)

    def class_members(self, members: dict[str, Any]) -> dict[str, Any]:
        return members


class _Code2(CodeDigests):
    """The digests of code in format 2, where a package counted whole for every task that used any of it."""

    def _sources_in_reach(self, snapshots: list[Snapshot], module: str, name: str) -> set[Source] | None:
        return None


class _Code1(_Code2):
    """The digests of code in format 1. It did not record a task's files, so these cover the data that a source seems to
    name.
    """

    def _counts(self, snapshot: Snapshot, path: str) -> bool:
        return True


class Keys2(CallKeys):
    """The keys of format 2, which did not tell a call's arguments from its code."""

    _dialect_class: type[Dialect] = _Dialect2
    _code_class: type[CodeDigests] = _Code2
    _format: tuple[int, ...] = (2,)

    def of_function(self, fn: Callable[..., Any], name: str, environment: bytes) -> bytes:
        return self._of_function_with_code(fn, name, environment)

    def of_arguments(self, obj: object, name: str) -> bytes:
        return self.of(obj, name)

    def _of_each(self, rows: Any, name: str) -> list[bytes]:
        return self._of_each_with_code(rows, name)

    def _explain(self, name: str, reason: Unstable) -> None:
        """Give no warning. A call that had no stable key then has no result to find."""


class Keys1(Keys2):
    """The keys of format 1. They are made with no project's folder, since paths counted as they were spelled."""

    _dialect_class, _code_class, _format = _Dialect1, _Code1, ()
