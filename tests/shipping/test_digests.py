import ast
import collections
import importlib
import itertools
import sys
import weakref

import pytest

from farcall.keys.code import CodeDigests
from farcall.keys.objects import Fingerprinter
from farcall.packing.inspection.ownership import is_installed
from farcall.shipping.collecting import Collector

from support.processes import write_script

STAGES = """
import logging
log = logging.getLogger(__name__)
SCALE = 2
def helper(x): return x * SCALE
def first(x):
    import tools
    return helper(x)
def second(x): return x + 100
"""
FILES = {"stages.py": STAGES, "tools/__init__.py": "V = 1", "tools/table.txt": "1", "unrelated.py": "V = 1"}


@pytest.fixture
def digests_for(tmp_path, monkeypatch):
    folders = (tmp_path / str(number) for number in itertools.count())

    def make(changes, files=()):
        folder = next(folders)
        for name, text in {**FILES, **changes}.items():
            write_script(folder, text, name)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.chdir(folder)
        importlib.invalidate_caches()
        return CodeDigests(Collector(files, workers_share_disk=False))

    return make


@pytest.mark.parametrize(
    ("changes", "module_differs", "function_differs"),
    [
        ({}, False, False),
        ({"unrelated.py": "V = 2"}, False, False),
        ({"stages.py": "# A comment\n\n" + STAGES}, False, False),
        ({"stages.py": STAGES.replace("100", "101")}, True, False),
        ({"stages.py": STAGES.replace("x * SCALE", "x / SCALE")}, True, True),
        ({"stages.py": STAGES.replace("= 2", "= 2.0")}, True, True),
        ({"tools/__init__.py": "V = 2"}, True, True),
        ({"tools/table.txt": "2"}, False, False),  # Workers see whether a task reads it.
        ({"tools/fast.so": "2"}, True, True),
    ],
)
def test_what_an_edit_changes(digests_for, changes, module_differs, function_differs):
    def digests(changes):
        code = digests_for(changes)
        return code.of_module("stages"), code.of_module("stages:first")

    before, after = digests({}), digests(changes)
    assert (before[0] != after[0], before[1] != after[1]) == (module_differs, function_differs)


@pytest.mark.parametrize(
    ("addition", "tools"),
    [
        ("def helper(x): return globals()['sec' + 'ond'](x)", ""),
        ("TABLE = [second]", ""),
        ("second = None\n@register\ndef third(): return 100", ""),
        ("def third(x=change_state(100)): pass", ""),
        ("discover(__name__)", ""),
        ("", "import stages; run_all(stages)"),
        ("", "from stages import second as other; other(1)"),
    ],
)
def test_a_function_that_might_be_reached_counts(digests_for, addition, tools):
    def digest(text):
        return digests_for({"stages.py": text, "tools/__init__.py": tools}).of_module("stages:first")

    assert digest(STAGES + addition) != digest((STAGES + addition).replace("100", "101"))


def test_an_import_inside_a_function_counts(digests_for):
    def task():
        from tools import V

        return V

    edits = {}, {}, {"tools/__init__.py": "V = 2"}
    first, same, edited = (Fingerprinter(digests_for(edit).of_module).of(task) for edit in edits)
    assert first == same != edited


def test_listed_files_count_by_content(digests_for):
    first, same, edited = (digests_for({"in/a": text}, ["in"]).of_listed_files() for text in "112")
    assert first == same != edited


@pytest.mark.parametrize(
    ("body", "edited", "is_seen"),
    [
        ("importlib.import_module(x)", "unrelated.py", True),
        ("__import__('un' + x)", "unrelated.py", True),
        ("importlib.import_module(f'plugins.{x}')", "plugins/extra.py", True),
        ("list(map(importlib.import_module, x))", "unrelated.py", True),
        ("importlib.import_module('json')", "unrelated.py", False),
        ("importlib.import_module(f'.{x}', __package__)", "unrelated.py", False),
        ("importlib.import_module('tools.' + x)", "unrelated.py", False),
    ],
)
def test_an_import_by_a_computed_name_may_mean_any_private_module(digests_for, monkeypatch, body, edited, is_seen):
    def digest(text):
        monkeypatch.setattr(sys, "path", [path for path in sys.path if is_installed(f"{path}/")])
        files = {"tools/__init__.py": f"import importlib\ndef load(x): {body}", edited: text}
        return digests_for(files).of_module("stages:first")

    assert digest("V = 1") == digest("V = 1")
    assert (digest("V = 1") != digest("V = 2")) is is_seen


def test_the_work_for_a_whole_project_is_linear_and_keeps_no_syntax_trees(digests_for, monkeypatch):
    parse, parsed, trees = ast.parse, collections.Counter(), []

    def counted(text):
        parsed[text] += 1
        trees.append(weakref.ref(tree := parse(text)))
        return tree

    monkeypatch.setattr(sys, "path", [path for path in sys.path if is_installed(f"{path}/")])
    chain = {f"link{number}.py": f"import link{number + 1}" for number in range(30)}
    digests = digests_for({"tools/__init__.py": "def load(x): __import__(x)", **chain})
    monkeypatch.setattr(ast, "parse", counted)
    assert digests.of_module("stages:first") != digests.of_module("link0")
    assert digests.of_module("stages:second") and digests.files_of("stages:first")
    assert {parsed[text.encode()] for text in chain.values()} == {2}  # For its imports, and for its digest.
    assert not any(tree() for tree in trees)
