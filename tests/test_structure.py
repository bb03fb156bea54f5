"""What import-linter does not check of the layout."""

import ast
import collections
import graphlib

import grimp

from support.processes import ROOT


def test_no_files_import_each_other_not_even_for_types():
    graph = grimp.build_graph("farcall", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_no_two_classes_have_one_name():
    files = collections.defaultdict(list)
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                files[node.name].append(path.name)
    assert {name: found for name, found in files.items() if len(found) > 1} == {}
