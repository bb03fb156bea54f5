"""Without the kernel's view a journal is still safe, and does not run everything again for nothing."""

import os
import shutil
import sys

import pytest

from support.commands import farcall
from support.processes import wait_until
from support.projects import GO, Project

UNSEEN = f"""
def unseen(code): return subprocess.check_output([{sys.executable!r}, "-S", "-"], input=code, text=True).strip()
def solve(case):
    ran(case.name)
    if case.name == "2":
        Path(GO).parent.mkdir(exist_ok=True)
        while os.environ.get("WAIT_TOKEN"):
            time.sleep(0.01)
    code = f"print(text := open({{str(case)!r}}).read() + open('inc' + 'luded').read())"
    return unseen(code + f"; open('out{{case.name}}', 'w').write(text)")
def all_cases(ex):
    values = [ex.submit(solve, Path("in", name)).result() for name in "012"]
    __import__("atexit").register(Path("summary.csv").write_text, noise())
    Path("table.csv").write_text(noise())
    return values
"""


@pytest.fixture
def job(tmp_path):
    job = Project(tmp_path / "project")
    job.variables["FARCALL_WATCH"] = "python"
    for name in "in/0", "in/1", "in/2", "included":
        job.write(name, "a")
    return job


def go(job):
    return job.go(UNSEEN, "all_cases(ex)")


def test_a_change_that_no_record_explains_reruns_all_and_says_why(job):
    assert go(job).value == ["aa"] * 3
    for name in "notes.md", "helper.py", "run.log", "look.ipynb", ".git/index":
        job.write(name, "new")
    os.utime(job.folder / "included")
    assert go(job) == (["aa"] * 3, [], "")
    job.write("in/1", "b")
    assert go(job)[:2] == (["aa", "ba", "aa"], ["1"])
    job.write("included", "c")
    edited = go(job)
    assert edited.value == ["ac", "bc", "ac"] and "included has changed, and it may have read that" in edited.stderr
    assert go(job).ran == []


def test_a_change_is_remembered_by_a_run_that_asks_for_other_tasks(job):
    go(job)
    job.write("included", "c")
    job.go("", "ex.submit(abs, -1).result()")
    assert go(job).value == ["ac"] * 3


def test_a_moved_project_and_keep_rerun_nothing(job, tmp_path):
    go(job)
    moved = Project(shutil.copytree(job.folder, tmp_path / "elsewhere", copy_function=shutil.copy))
    moved.variables = job.variables
    assert go(moved).ran == []
    moved.write("included", "a ")
    farcall("keep", moved.journal)
    assert go(moved).ran == go(moved).ran == []


@pytest.mark.parametrize(("text", "ran"), [("a", ["2"]), ("c", ["0", "1", "2"])])
def test_after_a_kill_the_runs_own_outputs_are_no_change_and_an_edit_is_one(job, text, ran):
    job.variables["WAIT_TOKEN"] = "yes"
    with job.start(job.script(UNSEEN, "all_cases(ex)")):
        wait_until((job.folder / GO).parent.exists)
    del job.variables["WAIT_TOKEN"]
    job.write("included", text)
    assert go(job)[:2] == ([f"a{text}"] * 3, ran)


@pytest.mark.parametrize("call", ["read, OUTSIDE", "read, Path(OUTSIDE).parent", "lambda: read(OUTSIDE)"])
def test_an_input_outside_the_project_counts_if_the_call_names_it(job, tmp_path, call):
    source = f"""{UNSEEN}
OUTSIDE = {str(tmp_path / "data" / "input")!r}
def read(path): return unseen(f"print(open({{str(path if os.path.isfile(path) else path / 'input')!r}}).read())")
"""
    for text in "12":
        job.write("../data/input", text)
        assert job.go(source, f"ex.submit({call}).result()").value == text


QUERY = f"""{UNSEEN}
def query(text):
    name = text.split("'")[1]
    return unseen(f"import glob, os; print(open(glob.glob(os.path.expanduser({{name!r}}))[0]).read())")
def computed(): return unseen("print(open('da' + 'ta/input').read())")
"""


@pytest.mark.parametrize("name", ["~/data/input", "../data/*put"])
def test_a_name_counts_in_quotes_after_a_tilde_and_as_a_pattern(job, tmp_path, name):
    job.variables |= {"HOME": str(tmp_path), "USERPROFILE": str(tmp_path)}
    for text in "12":
        job.write("../data/input", text)
        assert job.go(QUERY, f"ex.submit(query, {f'FROM {name!r}'!r}).result()").value == text


@pytest.mark.parametrize(
    "reader", ["lambda: query(\"FROM 'data/input'\")", "lambda _: computed(), ex.submit(abs, int(sys.argv[1]))"]
)
def test_a_file_that_the_run_itself_rewrites_counts_by_its_name_or_its_writers_future(job, reader):
    job.write("data/input", "0")
    body = f"[ex.submit(Path('data/input').write_text, sys.argv[1]).result(), ex.submit({reader}).result()][1]"
    assert [job.run(job.script(QUERY, body), text).value for text in "12"] == ["1", "2"]


def test_an_input_that_one_function_names_may_be_read_by_another(job):
    body = "[ex.submit(os.path.getsize, 'data/input').result(), ex.options(fresh=True).submit(computed).result()][1]"
    for text in "12":
        job.write("data/input", text)
        assert job.go(QUERY, body).value == text


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there")
def test_a_linked_folder_belongs_to_the_project(job):
    (job.folder / "data").symlink_to("../disk")
    (job.folder / "up").symlink_to("..")
    for text in "12":
        job.write("../disk/input", text)
        assert job.go(QUERY, "ex.submit(computed).result()").value == text
    job.write("../unrelated", "")
    assert job.go(QUERY, "ex.submit(computed).result()").stderr == ""


def test_a_folder_that_only_a_variable_or_the_search_path_names_is_no_input(job, tmp_path):
    source = "def task(): return ran('task') or [bool(os.environ), len(sys.path) > 0, runpy.run_path('empty.py') and 1]"
    job.write("empty.py", "")
    job.variables |= {
        "TOOL": str(tmp_path / "tool"),
        "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{tmp_path / 'tool'}",
    }
    for text, ran in ("1", ["task"]), ("22", []):
        job.write("../tool/notes.txt", text)
        job.write(f"multirun/{text}/multirun.yaml", text)
        assert job.go(source, "ex.submit(task).result()").ran == ran
