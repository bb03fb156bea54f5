"""Finds the functions that one of the user's modules hands to a library on import, such as a function for SQL.

The library may call one in any task, although no name in the task's code leads to it.
"""

import ast
import sys
import warnings
from typing import Any

from ...packing.inspection.usage import usage_of
from .baselines import Baseline
from .owners import is_own_module, is_users_class, name_of, namespace_of
from .patches import is_users_code
from .reach import GlobalName, Links

# What they are given plays no part in a task's answer.
_HOOKS_OF_THE_PROCESS = ("atexit", "signal", "logging", "threading", "copyreg", "farcall")


def links_of_callbacks(baseline: Baseline) -> set[GlobalName]:
    """Return what the user's code leads to that the import gives to a library, in a call whose result it drops."""
    links, namespace = Links(), baseline.namespace
    for call in _dropped_calls(baseline.tree):
        if not _is_a_librarys(call.func, namespace):
            continue
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            if isinstance(argument, ast.Lambda) or is_users_code(_value_of(argument, namespace)):
                with warnings.catch_warnings(action="ignore"):
                    code = compile(ast.Expression(argument), baseline.path, "eval", dont_inherit=True)
                links.add_code(usage_of(code), namespace)
    return links.found


def _dropped_calls(tree: ast.Module) -> list[ast.Call]:
    """Return the calls that are statements of the module, or of its own functions that those call."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    pending: list[ast.AST] = list(tree.body)
    found = []
    for node in pending:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            continue
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            found.append(node.value)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in functions:
            pending += functions.pop(node.func.id).body
        pending += ast.iter_child_nodes(node)
    return found


def _is_a_librarys(callee: ast.expr, namespace: dict[str, Any]) -> bool:
    """The user's own registries are no concern here, since a task reaches their entries through them."""
    if is_users_code(_value_of(callee, namespace)):
        return False
    if not isinstance(callee, ast.Attribute):
        return ast.unparse(callee) in namespace
    owner = _value_of(callee.value, namespace)
    is_own = type(owner) in (dict, list, set) or is_users_class(type(owner)) or is_users_code(owner)
    return not (
        is_own
        or is_own_module(name_of(owner))
        or any(owner is sys.modules.get(name, ...) for name in _HOOKS_OF_THE_PROCESS)
    )


def _value_of(node: ast.expr, namespace: dict[str, Any]) -> Any:
    """Return what a global, or a module's attribute, is. Anything else gives None."""
    if isinstance(node, ast.Attribute):
        return namespace_of(_value_of(node.value, namespace)).get(node.attr)
    return namespace.get(node.id) if isinstance(node, ast.Name) else None
