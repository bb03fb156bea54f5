"""The keys of format 1, by which alone its results are found.

Those results were recorded without their files. What keeps them true is that these keys cover the data that a module's
source seems to name. Nothing here may change, and a change to keys that this does not undo loses users' results.
"""

import functools
import operator
import pickle
from typing import Any

from ..keys import anatomy
from ..keys.calls import CallKeys
from ..keys.canonical import Unstable
from ..keys.code import CodeDigests
from ..keys.dialect import Dialect
from ..packing.copying import call_apart
from ..packing.registry import rule_for
from ..packing.residents import ResidentMethod
from ..shipping.collecting import Collector
from ..shipping.snapshots import Snapshot
from ..work.nodes import FormerKey
from .database import Database

# Files of `packing.rules`, and single rules, that came later.
_LATER_FILES = frozenset({"compiled", "mpmath", "pint", "pyarrow", "pydantic", "torch", "wrapt"})
_LATER_RULES = frozenset({("numpy", "_reduce_generator"), ("tools", "_reduce_random")})


def has_former_results(database: Database) -> bool:
    query = "SELECT 1 FROM calls WHERE id < ? AND plain IS NOT NULL LIMIT 1"
    return bool(database.select(query, database.first_ids.get(2, 0)))


class _FormerDialect(Dialect):
    def stand_in(self, obj: Any) -> Any:
        if type(obj) is ResidentMethod:
            return obj._farcall_target()
        return operator.call if obj is call_apart else obj

    def has_form(self, cls: type) -> bool:
        return False

    def recipe(self, obj: Any) -> Any:
        rule = rule_for(type(obj))
        package, _, file = str(getattr(rule, "__module__", "")).rpartition(".")
        is_later = file in _LATER_FILES or (file, getattr(rule, "__name__", "")) in _LATER_RULES
        return anatomy.reduced(obj, use_rule=not (is_later and package == "farcall.packing.rules"))

    def class_members(self, members: dict[str, Any]) -> dict[str, Any]:
        return members


class _FormerCode(CodeDigests):
    def _counts(self, snapshot: Snapshot, path: str) -> bool:
        return True


class FormerKeys(CallKeys):
    _dialect_class, _code_class, _format = _FormerDialect, _FormerCode, ()

    def __init__(self, collector: Collector, dependencies: tuple[type, ...], database: Database) -> None:
        super().__init__(collector, dependencies)  # With no root: paths counted as they were spelled.
        self._database = database

    def has_whole_call(self, key: FormerKey) -> bool:
        """Whether a call of `submit(operator.call, ...)`, such as a batch of joblib's, has a result."""
        return key.call in self._whole_calls

    @functools.cached_property
    def _whole_calls(self) -> set[object]:
        family = self.of_function(operator.call, "", b"")
        firsts = self._database.select("SELECT id FROM calls WHERE family = ? AND plain IS NOT NULL", family)
        records = filter(None, (self._database.load(first) for (first,) in firsts))
        return {tag[0] for record in records for tag in pickle.loads(record.tags)[0]}

    def _explain(self, name: str, reason: Unstable) -> None:
        """It had no stable key then, so there is nothing to find."""
