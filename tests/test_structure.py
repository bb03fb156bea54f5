"""What import-linter and ruff do not check of the layout and the style."""

import ast
import collections
import graphlib
import re

import grimp
import pytest

from support.processes import ROOT


@pytest.fixture(scope="module")
def sources():
    """The syntax tree of each file of the package, by its path there."""
    package = ROOT / "src" / "farcall"
    trees = {path.relative_to(package).as_posix(): ast.parse(path.read_bytes()) for path in package.rglob("*.py")}
    assert len(trees) > 100
    return trees


def names_of_types(tree):
    """The names of a module's classes and type aliases. An alias is told from a constant by its CapWords name."""
    for node in tree.body:
        match node:
            case ast.ClassDef(name=name):
                yield name
            case ast.Assign(value=ast.Call(func=ast.Name(id="TypeVar" | "TypeVarTuple" | "ParamSpec"))):
                pass  # A type variable means nothing outside its signatures.
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                if re.fullmatch(r"_?[A-Z]\w*[a-z]\w*", name):
                    yield name


def without_docstrings(tree):
    definitions = [node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.ClassDef)]
    return [getattr(node, "name", "the module") for node in definitions if not ast.get_docstring(node)]


def loops_that_hide_a_condition(tree):
    """The lines with `for x in xs if c else ()`, where a plain `if` would say the same."""
    iterables = [node.iter for node in ast.walk(tree) if isinstance(node, ast.For | ast.comprehension)]
    return [
        node.lineno
        for node in iterables
        if isinstance(node, ast.IfExp) and {"()", "[]", "{}"} & {ast.unparse(node.body), ast.unparse(node.orelse)}
    ]


def test_no_files_import_each_other_not_even_for_types():
    graph = grimp.build_graph("farcall", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_two_classes_or_aliases_have_one_name(sources):
    files = collections.defaultdict(list)
    for path, tree in sources.items():
        for name in names_of_types(tree):
            files[name].append(path)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}


def test_every_module_and_class_says_what_it_is(sources):
    assert {path: found for path, tree in sources.items() if (found := without_docstrings(tree))} == {}


def test_no_loop_hides_a_condition(sources):
    assert {path: found for path, tree in sources.items() if (found := loops_that_hide_a_condition(tree))} == {}


def test_these_checks_find_what_they_look_for():
    tree = ast.parse(
        "class Bare: pass\n"
        "Pair = tuple[int, int]\n"
        "Item = TypeVar('Item')\n"
        "MOST = 5\n"
        "for x in xs if c else (): pass\n"
        "[x for x in ([] if c else xs)]\n"
        "for x in xs if c else ys: pass\n"
    )
    assert list(names_of_types(tree)) == ["Bare", "Pair"]
    assert without_docstrings(tree) == ["the module", "Bare"]
    assert loops_that_hide_a_condition(tree) == [5, 6]
