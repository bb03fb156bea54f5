"""Reads and writes what `duckdb.sql("set ...")` changes on a connection of DuckDB's, as far as it changes answers.

Only a query on that connection shows its settings. DuckDB allows none while the script has a result from which it may
still fetch rows, and before version 2 it drops that result without a word.
"""

import functools
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ...errors import PackError
from ...packing.inspection.nature import nested_code
from .baselines import baselines
from .script import script_code

# The others belong to the machine, are credentials, or only make a query quicker.
_NAMES = (
    *("TimeZone", "Calendar", "default_collation", "default_order", "default_null_order", "preserve_insertion_order"),
    *("integer_division", "ieee_floating_point_ops", "old_implicit_casting", "disable_timestamptz_casts"),
    *("order_by_non_integer_literal", "scalar_subquery_error_on_multiple_rows", "preserve_identifier_case"),
    *("binary_as_string", "enable_geoparquet_conversion", "file_search_path", "pandas_analyze_sample"),
    *("arrow_large_buffer_size", "arrow_lossless_conversion", "arrow_output_list_view", "arrow_output_version"),
    *("max_expression_depth", "pivot_limit", "python_enable_replacements", "python_scan_all_frames"),
)
# All variables count as one setting.
_VARIABLES = "set variable"
_SETTING_STATEMENT = re.compile(r"(^|;)\s*(set|reset|pragma)\s")

_last_known: dict[str, Any] = {}


@functools.cache
def defaults(duckdb: Any) -> dict[str, Any]:
    with duckdb.connect() as connection:
        known = {name for (name,) in connection.sql("select name from duckdb_settings()").fetchall()}
        return _query(connection, [*(name for name in _NAMES if name in known), _VARIABLES])


def read(duckdb: Any) -> dict[str, Any]:
    """Return them all, which takes several milliseconds."""
    _last_known.update(_ask(duckdb, list(defaults(duckdb)), _set_by_the_user(duckdb)))
    return dict(_last_known)


def stamp(duckdb: Any) -> Callable[[], object]:
    """Return a function that reads only those which the user's code spells out. Mostly there are none."""
    names = _set_by_the_user(duckdb)
    return functools.partial(_ask, duckdb, names, names) if names else tuple


def write(duckdb: Any, name: str, value: Any) -> None:
    _last_known[name] = value
    if name == _VARIABLES:
        for (variable,) in duckdb.execute("select name from duckdb_variables()").fetchall():
            duckdb.execute(f"reset variable {_identifier(variable)}").fetchall()
    if statements := _statements(name, value):
        duckdb.execute(statements).fetchall()


def reader_for(connection: Any) -> Callable[[], dict[str, str]] | None:
    """Return a function that gives the statements which repeat the script's settings of a module's own connection."""
    duckdb = sys.modules["duckdb"]
    names = _set_by_the_user(duckdb, with_modules=False)

    def read_statements() -> dict[str, str]:
        try:
            values = _ask(duckdb, names, names, connection)
        except duckdb.ConnectionException:  # The script has closed it.
            return {}
        return {name: statements for name, value in values.items() if (statements := _statements(name, value))}

    return read_statements if names else None


def _statements(name: str, value: Any) -> str:
    if name != _VARIABLES:
        return f"set {name} = {_literal(value)}"
    statements = []
    for variable, text, kind in value:
        typed = "null" if kind == '"NULL"' else f"cast({_literal(text)} as {kind})"
        statements.append(f"set variable {_identifier(variable)} = {typed}")
    return "; ".join(statements)


def _ask(duckdb: Any, names: list[str], doubtful: list[str], connection: Any = None) -> dict[str, Any]:
    """Where the connection cannot be asked, the settings are taken to be as they were, unless some are `doubtful`."""
    busy = getattr(duckdb, "ResourceInUseException", None)
    try:
        return _query(connection or duckdb.default_connection(), names) if busy or doubtful else {}
    except (duckdb.TransactionException, *filter(None, [busy])) as error:
        if not doubtful:
            return {}
        raise PackError(
            f"it cannot be read just now ({error})",
            "End the script's last query before you submit, as with fetchall() in place of fetchone().",
            f"the setting {doubtful[0]} of duckdb",
        ) from error


def _query(connection: Any, names: list[str]) -> dict[str, Any]:
    variables = "(select coalesce(list([name, value, type] order by name), []) from duckdb_variables())"
    columns = [variables if name == _VARIABLES else f"current_setting('{name}')::varchar" for name in names]
    (row,) = connection.sql(f"select {', '.join(columns)}").fetchall()
    return dict(zip(names, row, strict=True))


def _set_by_the_user(duckdb: Any, *, with_modules: bool = True) -> list[str]:
    """Return the settings that the texts in the user's code name, if any of those is a statement that sets one."""
    codes = [part.code for part in script_code()]
    if with_modules:
        codes += [baseline.code for baseline in list(baselines.values())]
    codes += [each.__code__ for each in list(vars(sys.modules["__main__"]).values()) if type(each) is FunctionType]
    constants = [constant for code in codes for inner in nested_code(code) for constant in inner.co_consts]
    constants += [item for constant in constants if type(constant) is tuple for item in constant]
    texts = [text.lower() for text in constants if type(text) is str]
    if not any(map(_SETTING_STATEMENT.search, texts)):
        return []
    return [name for name in defaults(duckdb) if any(name.lower() in text for text in texts)]


def _literal(text: str | None) -> str:
    return "null" if text is None else "'" + text.replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
