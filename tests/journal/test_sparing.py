"""A task that runs again and gives what it gave before spares its dependents, unless its effect may lie elsewhere."""

import pytest

from farcall.journal import tidying

from support.journals import edit
from support.projects import Project

pytestmark = pytest.mark.slow

# Each case is a function of `EDIT`. `use` follows it, and so does `last`, which follows `use`.
CASES = """
import dataclasses, decimal, gzip, pickle

EDIT = int(sys.argv[1])
decimal.getcontext().prec = 5 + EDIT

@dataclasses.dataclass
class Edited:
    def cells(self): return EDIT

def number(): return 1 + 0 * EDIT
def plain(): return [float("nan"), "text", Path("out"), (b"x", {1: None})][: 9 + EDIT]
def large(): return bytes(3 << 20) + b"" * EDIT
def same_file(): Path("made").mkdir(exist_ok=True); Path("made/same").write_text("same" + "" * EDIT)
def same_large_file(): Path("large").write_bytes(bytes(2 << 20) + b"" * EDIT)

def other_value(): return EDIT
def other_type(): return [1, 1.0][EDIT]
def other_sign(): return [0.0, -0.0][EDIT]
def other_large(): return bytes(3 << 20) + bytes([EDIT])
def class_of_the_script(): return Edited()
def function_of_the_script(): return lambda: EDIT
def class_of_a_module(): import edited; return edited.Model()
def library_with_a_setting(): return decimal.Decimal(1)

def other_file(): Path("other").write_text(str(EDIT)); return 1
def one_more_file(): [Path(f"more{n}").write_text("") for n in range(EDIT + 1)]; return 1
def other_rights(): Path("program").write_text(""); os.chmod("program", [0o644, 0o755][EDIT]); return 1
def named_like_sqlites(): Path("out-shm").write_text(str(EDIT)); return 1
def pickled(): import edited; Path("model").write_bytes(bytes((1 << 20) - 16) + pickle.dumps(edited.Model())); return 1
def compressed(): import edited; Path("gz").write_bytes(gzip.compress(pickle.dumps(edited.Model()), mtime=0)); return 1
def nothing(): EDIT
def only_true(): return EDIT < 2
def open_file(): sys.kept = open("open", "w"); sys.kept.write("x"); sys.kept.flush(); return 1 + 0 * EDIT

def use(name, value=None): ran("use", name); return len(name)
def last(name, value): ran("last", name); return value
def unseen(value): subprocess.run(["./srun"]); return value

def cases(ex):
    def follow(name, first, **options):
        second = ex.options(name=f"use {name}", **options).submit(use, name, *([] if "after" in options else [first]))
        return ex.options(name=f"last {name}").submit(last, name, second)

    def named(name, **options):
        return ex.options(name=name, **options).submit(number)

    for f in [
        number, plain, large, same_file, same_large_file, other_value, other_type, other_sign,
        other_large, class_of_the_script, function_of_the_script, class_of_a_module, library_with_a_setting, other_file,
        one_more_file, nothing, only_true, open_file, other_rights, named_like_sqlites, pickled, compressed,
    ]:
        follow(f.__name__, ex.options(name=f.__name__).submit(f))
    follow("argument", ex.options(name="argument").submit(round, 1 + EDIT / 10))
    follow("reuse", named("reuse", reuse=False))
    follow("check_files", named("check_files", check_files=False))
    follow("unchecked_use", named("unchecked_use"), check_files=False)
    follow("after", None, after=named("after"))
    both = named("after_too")
    ex.options(name="last after_too").submit(last, "after_too", ex.options(after=both).submit(use, "after_too", both))
    follow("forgotten", ex.options(name="forgotten").submit(abs, -5))
    ex.options(name="unseen", fresh=True).submit(unseen, follow("unseen_use", named("unseen_use")))
"""
# Its value differs or may, so `use` runs; and that gives the same, so `last` does not.
ONLY_THE_NEXT = ["other_value", "other_type", "other_sign", "other_large", "class_of_the_script"]
ONLY_THE_NEXT += ["function_of_the_script", "class_of_a_module", "library_with_a_setting"]
ALL_BELOW = ["other_file", "one_more_file", "nothing", "only_true", "open_file", "reuse", "check_files"]
ALL_BELOW += ["unchecked_use", "after", "after_too", "forgotten", "unseen_use"]
ALL_BELOW += ["other_rights", "named_like_sqlites", "pickled", "compressed"]


def test_which_dependents_are_spared(tmp_path):
    project = Project(tmp_path)
    project.write("srun", "#!/bin/sh\n", 0o755)

    def run(version):
        project.write("edited.py", f"class Model:\n    def predict(self): return {version}")
        return project.run(project.script(CASES, "cases(ex)"), version).ran

    assert len(run(0)) == 60
    tidying.forget(project.journal, "forgotten")
    assert run(1) == sorted([f"use {name}" for name in ONLY_THE_NEXT + ALL_BELOW] + [f"last {n}" for n in ALL_BELOW])
    assert run(1) == ["last reuse", "use reuse"]


SHAPES = """
def make(x): return x if x != 3 else x + int(sys.argv[2]) + 0 * EDIT
def row(*inputs, name, **more): ran(name); return inputs, more

EDIT = int(sys.argv[1])

def shapes(ex):
    a, i = ex.array(make, range(4)), farcall.index(2)
    arrays = [
        ex.array(row, a, name="each"),
        ex.array(row, a[2 * i : 2 * i + 2], name="slices"),
        ex.array(row, [a[0], {"k": a[3]}], name="column"),
        ex.array(row, range(2), name="keyword", low=a[:3]),
        ex.options(after=a[i]).array(row, i, name="after"),
    ]
    futures = [ex.submit(row, a, name="whole"), ex.submit(row, a[[2, 0]], name="some")]
    return [list(each.results()) for each in arrays], [future.result() for future in futures]
"""


def test_every_kind_of_dependency_is_spared_row_by_row_through_edits_prune_and_damage(tmp_path):
    project = Project(tmp_path)

    def run(version, last):
        return project.run(project.script(SHAPES, "shapes(ex)"), version, last)

    first = run(0, 0)
    assert run(1, 1).ran == ["after", "after", "column", "each", "slices", "whole"]
    assert run(2, 0)[:2] == (first.value, ["after", "after"])
    tidying.prune(project.journal)
    assert run(3, 0)[:2] == (first.value, ["after", "after"])
    edit(project.journal, "UPDATE comparisons SET found = replace(found, '1', '2')")
    assert run(3, 0)[:2] == (first.value, [name for name in first.ran if name != "after"])


DATABASE = """
def store(version): subprocess.run("cat > /dev/null", shell=True, input=str(version), text=True)
def count(_, version): return 1
def query(n): ran("query"); return n

def steps(ex, stored, counted, is_cut_short):
    first = ex.submit(store, stored)
    if not is_cut_short:
        ex.submit(query, ex.submit(count, first, counted))
"""


def test_an_effect_that_lies_elsewhere_counts_across_runs(tmp_path):
    project = Project(tmp_path)
    assert project.go(DATABASE, "steps(ex, 0, 0, False)").ran == ["query"]
    assert project.go(DATABASE, "steps(ex, 1, 0, True)").ran == []
    assert project.go(DATABASE, "steps(ex, 1, 0, False)").ran == ["query"]
    assert project.go(DATABASE, "steps(ex, 1, 1, False)").ran == []


def test_a_file_that_is_no_longer_made_is_not_hidden_by_an_equal_value_or_by_tidying(tmp_path):
    source = """
def prepare(name): Path(name).write_text("x"); return name
def between(name): return 1
def solve(_): return os.path.exists("a")
def tidy(_): [Path(name).unlink(missing_ok=True) for name in "ab"]

def steps(ex, name):
    solved = ex.submit(solve, ex.submit(between, ex.submit(prepare, name)))
    ex.submit(tidy, solved)
    return solved.result()
"""
    project = Project(tmp_path)
    assert [project.go(source, f"steps(ex, {name!r})").value for name in "ab"] == [True, False]


def test_a_value_of_the_users_classes_is_equal_while_the_code_is_unchanged(tmp_path):
    source = """
import dataclasses, lab

@dataclasses.dataclass
class Mesh:
    size: int

def mesh(path): ran("mesh"); return Mesh(len(path.read_text())), lab.Model()
def solve(mesh): ran("solve")
"""
    project = Project(tmp_path)
    project.write("lab.py", "class Model: pass")
    for text, ran in ("a", ["mesh", "solve"]), ("b", ["mesh"]):
        project.write("input", text)
        body = "ex.options(fresh=True).submit(solve, ex.submit(mesh, Path('input'))).result()"
        assert project.go(source, body).ran == ran
