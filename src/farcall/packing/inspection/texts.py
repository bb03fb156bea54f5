"""Finds the variables that code names only in a text, for a library that looks them up in its caller's frame.

In `frame.query("x > @LIMIT")`, no instruction loads `LIMIT`, so cloudpickle would leave that global behind.
"""

import dis
import functools
import re
import sys
import types
from typing import NamedTuple

# They take an expression. In those of pandas' methods a variable has an "@" before it, and any other name is a column.
_QUERIES = frozenset({"query", "eval"})
_EVALUATORS = frozenset({"eval", "evaluate", "dmatrix", "model_matrix"})
# They take a formula of patsy or formulaic, such as "y ~ log(x + SHIFT)".
_FITTERS = frozenset(
    {"dmatrices", "from_formula", "ols", "wls", "gls", "glm", "rlm", "gee", "logit", "probit", "mixedlm", "quantreg"}
)
_TAKERS = _QUERIES | _EVALUATORS | _FITTERS
_OWNERS_OF_VARIABLES = ("pd", "pandas")
_WORD, _MARKED_WORD = re.compile(r"(?<![\w.])[^\W\d]\w*"), re.compile(r"@([^\W\d]\w*)")
_FORMULA = re.compile(r"[\w)]~[\w(]|\s~\s")
# DuckDB takes a table that it does not have from the variable of that name.
_RUNNERS_OF_SQL = frozenset({"sql", "execute", "query", "from_query"})
_TABLES = re.compile(r"\b(?:from|join)\s+(\w+(?:(?:\s+as)?(?:\s+\w+)?\s*,\s*\w+)*)", re.IGNORECASE)


class NamesInTexts(NamedTuple):
    """The variables that a piece of code may name in its queries, expressions and formulas."""

    names: tuple[str, ...]
    # Whether it gives such a library a text that it does not spell out, which may name any variable.
    has_others: bool


@functools.lru_cache(maxsize=4096)
def names_in_texts(code: types.CodeType) -> NamesInTexts:
    """Return the names in the texts of `code` and of all the code within it."""
    names, has_others = _own_names(code)
    if "duckdb" in sys.modules and not _RUNNERS_OF_SQL.isdisjoint(code.co_names):
        lists = [each for text in code.co_consts if type(text) is str for each in _TABLES.findall(text)]
        names += [word for each in lists for word in _WORD.findall(each)]
        has_others |= not lists and "duckdb" in code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names += names_in_texts(inner).names
            has_others |= names_in_texts(inner).has_others
    return NamesInTexts(tuple(dict.fromkeys(names)), has_others)


def _own_names(code: types.CodeType) -> tuple[list[str], bool]:
    texts = [constant for constant in code.co_consts if type(constant) is str]
    if _TAKERS.isdisjoint(code.co_names) and not any("~" in text for text in texts):
        return [], False
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    # Of the constants, only those that are loaded: a docstring is not.
    texts = [step.argval for step in steps if step.opname == "LOAD_CONST" and type(step.argval) is str]
    names = [word for text in texts if _FORMULA.search(text) for word in _WORD.findall(text)]
    if not _QUERIES.isdisjoint(code.co_names):
        names += [word for text in texts for word in _MARKED_WORD.findall(text)]
    has_others = False
    for at, step in enumerate(steps):
        if step.opcode not in dis.hasname or step.argval not in _TAKERS or not step.opname.startswith("LOAD"):
            continue
        first = steps[at + 1]
        if first.opname in ("PRECALL", "CALL"):  # As in torch's `model.eval()`.
            continue
        is_text = first.opname == "LOAD_CONST" and type(first.argval) is str
        has_others |= not (is_text and steps[at + 2].opname.startswith(("PRECALL", "CALL", "KW_NAMES")))
        is_method = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and steps[at - 1].argval not in _OWNERS_OF_VARIABLES
        if is_text and step.argval in _EVALUATORS and not (is_method and step.argval in _QUERIES):
            names += _WORD.findall(first.argval)
    return names, has_others
