"""A result is reused only while the files that its task used are as it found or left them."""

import os
import re
import shutil
import time

import pytest

from support.processes import wait_until
from support.projects import GO, IMPORTS, MAIN, Project
from support.resuming import Job


@pytest.fixture
def job(tmp_path):
    return Project(tmp_path / "project")


WAYS = """
HERE = Path(__file__).parent

def by_open(): return open("open.txt").read()
def by_computed_name(k=3): return (HERE / f"data/{k}.txt").read_text()
def by_module(): return __import__("tables_of_mine").load(4)
def by_import(): return __import__("tables_of_mine").AT_IMPORT
def by_descriptor(): return os.read(os.open("descriptor.txt", os.O_RDONLY), 9).decode()
def by_runpy(): return str(runpy.run_path("settings.py")["RATE"])
def by_numpy(): return str(int(__import__("numpy").loadtxt("numbers.txt")))
def by_listing(): return os.listdir("listed")[0]
def by_glob(): return Path(glob.glob("found/*.in")[0]).stem
def by_program(): return subprocess.check_output(["./tool"], text=True).strip()
def by_word(): return subprocess.check_output("cat word.txt", shell=True, text=True)
def by_folder(): return subprocess.check_output(["sh", "-c", "cat *"], cwd="case", text=True)
def by_hdf5(): return str(__import__("h5py").File(HERE / "values.h5")["n"][()])
def by_sqlite(): return str(sqlite3.connect("rows.db").execute("PRAGMA user_version").fetchone()[0])
def by_absence():
    try:
        return open("optional.txt").read()
    except FileNotFoundError:
        return "1"
def by_late_import():
    sys.path.append("plugins")
    return str(__import__("plugin" + "".strip()).RATE)

def call(way):
    ran(way.__name__)
    return way()
"""


@pytest.mark.slow
def test_every_way_of_reading_a_file_is_seen(job):
    import sqlite3

    import h5py

    def fill(text):
        for name in "open", "data/3", "data/4", "import", "descriptor", "numbers", "word", "case/input":
            job.write(f"{name}.txt", text)
        for name in "settings.py", "plugins/plugin.py":
            job.write(name, f"RATE = {text}")
        for folder, ending in ("listed", ""), ("found", ".in"):
            shutil.rmtree(job.folder / folder, ignore_errors=True)
            job.write(f"{folder}/{text}{ending}", "")
        job.write("tool", f"#!/bin/sh\necho {text}", 0o755)
        with h5py.File(job.folder / "values.h5", "w") as file:
            file["n"] = int(text)
        sqlite3.connect(job.folder / "rows.db").execute(f"PRAGMA user_version = {text}").connection.close()

    module = "from pathlib import Path\nHERE = Path(__file__).parent\n"
    module += "AT_IMPORT = open('import.txt').read()\ndef load(k): return (HERE / f'data/{k}.txt').read_text()"
    job.write("tables_of_mine.py", module)
    ways = sorted(line[4 : line.index("(")] for line in WAYS.splitlines() if line.startswith("def by_"))
    # Each in a process of its own, so that none hides another.
    body = f"[f.result() for f in [ex.options(fresh=True).submit(call, globals()[way]) for way in {ways}]]"
    fill("1")
    assert job.go(WAYS, body, 2)[:2] == (["1"] * len(ways), ways)
    job.write("found/other.out", "")
    for path in job.folder.rglob("*"):
        os.utime(path)
    assert job.go(WAYS, body, 2) == (["1"] * len(ways), [], "")
    fill("2")
    job.write("optional.txt", "2")
    assert job.go(WAYS, body, 2)[:2] == (["2"] * len(ways), ways)


READ = "def read(path):\n    ran(Path(path).name)\n    return open(path).read()\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "list(ex.map(read, [Path(f'in/{k}') for k in range(200)]))",
        "list(ex.map(read, [os.path.abspath(f'in/{k}') for k in range(200)]))",
        "[f.result() for f in [ex.submit(read, Path(f'in/{k}').resolve()) for k in range(200)]]",
    ],
)
def test_editing_one_input_reruns_one_and_undoing_that_reruns_none(job, call):
    for k in range(200):
        job.write(f"in/{k}", str(k))
    values = job.go(READ, call).value
    job.write("in/17", "71")
    edited = job.go(READ, call)
    assert (edited.value[17], edited.ran) == ("71", ["17"])
    assert f"in{os.sep}17 has changed" in edited.stderr and len(edited.stderr.splitlines()) == 1
    job.write("in/17", "17")
    assert job.go(READ, call) == (values, [], "")


KEPT = """
import functools, farcall

@functools.lru_cache
def cached(name="cached.txt"):
    return open(name).read()

TABLE = {}
def in_a_global():
    if not TABLE:
        TABLE["text"] = open("global.txt").read()
    return TABLE["text"]

class Lazy:
    text = None
    def get(self):
        self.text = self.text or open("lazy.txt").read()
        return self.text

model = farcall.per_worker(lambda: [open("model.txt").read()])
def pure(n): return n
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "file", "argument"),
    [
        ("kept.cached()", "cached.txt", "0"),
        ("kept.in_a_global()", "global.txt", "0"),
        ("kept.model[0]", "model.txt", "0"),
        ("given.get()", "lazy.txt", "shared"),
        ("kept.cached(given)", "cached.txt", "'cached.txt'"),
        ("kept.cached(given)", "cached.txt", "Path('cached.txt')"),
    ],
)
def test_what_a_worker_kept_concerns_all_who_may_have_used_it_and_no_others(job, use, file, argument):
    job.write("kept.py", KEPT)
    source = f"""
import kept
shared = farcall.share(kept.Lazy())
def first(n, given): return {use}
def second(n, given): return {use} + ""
def apart(n):
    ran("apart")
    return kept.pure(n)
"""
    stages = f"[{{*ex.map(stage, range(3000), [{argument}] * 3000)}} for stage in (first, second)]"
    body = f"({stages}, ex.submit(apart, 1).result())"
    # A process that holds a per_worker object is not replaced for a task of another function.
    for text, ran in ("old", ["apart"]), ("new", ["apart"] if "model" in use else []):
        job.write(file, text)
        assert job.go(source, body)[:2] == (([{text}, {text}], 1), ran)


@pytest.mark.slow
@pytest.mark.parametrize("reference", ['Path("in/0")', 'DATA / "0"', 'Path(f"{DATA}/0")'])
def test_an_input_that_is_also_everyones_reference_concerns_all(job, reference):
    source = f"""
DATA = Path("in")
@functools.lru_cache
def load(path): return int(open(path).read())
def compare(path): return load(path) - load({reference})
"""
    for k in range(3):
        job.write(f"in/{k}", str(k))
    body = "list(ex.map(compare, [Path(f'in/{k}') for k in range(3)]))"
    assert job.go(source, body).value == [0, 1, 2]
    job.write("in/0", "1")
    assert job.go(source, body).value == [0, 0, 1]


@pytest.mark.slow
def test_logs_output_folders_and_temporary_files_rerun_nothing(job):
    source = """
def work(n, log, out, unseen_log, unseen_out):
    ran(n)
    with log.open("a") as stream:
        print(n, file=stream)
    (out / f"{n}.txt").write_text(noise())
    subprocess.run(["./tool", unseen_log, unseen_out, str(n)], check=True)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["sh", "-c", "echo 1 > part"], cwd=folder)
        open(f"{folder}/part").read(), os.listdir(folder)
    with tempfile.NamedTemporaryFile("w+") as file:
        open(file.name).read()
    Path(f"beside-{n}.txt").write_text(open("/proc/self/stat").read())
    return glob.glob("*.in"), noise()
"""
    job.write("tool", '#!/bin/sh\necho $3 >> "$1"; echo $3 > "$2/$3.dat"', 0o755)
    for folder in "out", "more":
        (job.folder / folder).mkdir()
    body = "list(ex.map(functools.partial(work, log=Path('a.log'), out=Path('out'), unseen_log=Path('b.log'),"
    body += " unseen_out=Path('more')), range(int(open('count').read()))))"
    job.write("count", "6")
    first = job.go(source, body, 2)
    assert job.go(source, body, 2) == (first.value, [], "")
    job.write("count", "8")
    assert job.go(source, body, 2).ran == ["6", "7"]
    assert job.go(source, body, 2).ran == []


@pytest.mark.parametrize("returned", ["out", "str(out)", "{'files': [out]}", "out.parent"])
def test_a_returned_output_must_be_as_it_was_left(job, returned):
    source = f"""
def solve(n):
    ran(n)
    out = Path("results/solution.txt").resolve()
    out.parent.mkdir(exist_ok=True)
    out.write_text(str(n))
    return {returned}
"""
    body = "(ex.submit(solve, int(open('n').read())).result(), open('results/solution.txt').read())[1]"
    for n, ran in ("1", ["1"]), ("1", []), ("2", ["2"]), ("1", ["1"]):
        job.write("n", n)
        assert job.go(source, body)[:2] == (n, ran)
    (job.folder / "results/solution.txt").unlink()
    assert re.search("solution.txt is missing|no longer holds solution.txt", job.go(source, body).stderr)


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["path.read_text()", "subprocess.check_output(['cat', path], text=True)"])
def test_a_file_edited_while_a_task_has_it_is_not_recorded_as_either(job, reader):
    source = f"""
def read(path):
    text = {reader}
    ran("read")
    while not os.path.exists(GO):
        time.sleep(0.01)
    return text
"""
    script = IMPORTS + source + MAIN.format(body="ex.submit(read, Path('input')).result()", workers=1)
    job.write("input", "old")
    with job.start(script) as process:
        wait_until(job.ran)
        job.write("input", "new")
        job.write(GO, "")
        assert process.communicate()[0] == "'old'\n"
    again = job.run(script)
    assert again.value == "new" and "input changed while a task had it" in again.stderr
    assert job.run(script).ran == []


@pytest.mark.slow
def test_a_project_that_has_moved_keeps_its_results_and_their_paths_follow(job, tmp_path):
    source = """
HERE = Path(__file__).resolve().parent
def copy(source):
    ran(source.name)
    (target := HERE / "copy.txt").write_text(source.read_text() + open(HERE / "more.txt").read())
    return {"target": target}
"""
    body = "str(ex.submit(copy, HERE / 'input.txt').result()['target'])"
    job.write("input.txt", "a")
    job.write("more.txt", "b")
    job.go(source, body)
    moved = Project(shutil.copytree(job.folder, tmp_path / "elsewhere", copy_function=shutil.copy))
    shutil.rmtree(job.folder)
    assert moved.go(source, body) == (str(moved.folder / "copy.txt"), [], "")
    moved.write("more.txt", "c")
    assert moved.go(source, body).ran == ["input.txt"]


@pytest.mark.slow
def test_the_opt_outs(job):
    def go(options):
        return job.go(READ, f"ex.options({options}).submit(read, Path('input')).result()")

    job.write("input", "old")
    go("")
    assert go("reuse=False")[:2] == ("old", ["input"])
    job.write("input", "new")
    assert go("check_files=False")[:2] == ("old", [])
    go("check_files=False, reuse=False")
    job.write("input", "newer")
    watched = go("")
    assert watched.value == "newer" and "check_files=False" in watched.stderr


@pytest.mark.slow
def test_a_huge_file_is_never_read_whole(job):
    source = "def size(path):\n    ran('size')\n    return path.stat().st_size\n"
    with open(job.folder / "huge", "wb") as file:
        file.truncate(100 << 30)
    began = time.monotonic()
    assert job.go(source, "ex.submit(size, Path('huge')).result()").ran == ["size"]
    (job.folder / "huge").chmod(0o600)
    assert job.go(source, "ex.submit(size, Path('huge')).result()").ran == []
    assert time.monotonic() - began < 30


@pytest.mark.slow
def test_a_new_version_of_a_package_runs_its_tasks_again(job):
    def install(version):
        shutil.rmtree(job.folder / "site-packages", ignore_errors=True)
        job.write("site-packages/gadget.py", "def f(): pass")
        job.write(f"site-packages/gadget-{version}.dist-info/METADATA", f"Name: gadget\nVersion: {version}\n")
        job.write(f"site-packages/gadget-{version}.dist-info/RECORD", "gadget.py,,\n")

    source = "sys.path.append(os.path.abspath('site-packages'))\nimport gadget\ndef use(): return gadget.f(), noise()\n"
    install("1.0")
    value = job.go(source, "ex.submit(use).result()").value
    install("2.0")
    second = job.go(source, "ex.submit(use).result()")
    assert second.value != value and "it used gadget 1.0, and now gadget 2.0 is installed" in second.stderr
    assert job.go(source, "ex.submit(use).result()") == (second.value, [], "")
    install("1.0")
    assert job.go(source, "ex.submit(use).result()").value == value


@pytest.mark.slow
@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_wheel_that_is_rebuilt_under_the_same_version_runs_its_tasks_again(job, has_hashes):
    def install(value):
        job.write("site-packages/gadget.py", f"def f(): return {value}")
        job.write("site-packages/gadget-1.0.dist-info/WHEEL", "Root-Is-Purelib: true\n")
        job.write(
            "site-packages/gadget-1.0.dist-info/RECORD", f"gadget.py,{f'sha256={value}' if has_hashes else ''},\n"
        )

    source = "sys.path.append(os.path.abspath('site-packages'))\nimport gadget\ndef use(): return gadget.f()\n"
    for value in 1, 200:
        install(value)
        assert job.go(source, "ex.submit(use).result()").value == value
    assert job.go(source, "ex.submit(use).result()") == (200, [], "")


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "expected"), [(False, ("old", True)), (True, ("new", False))])
def test_a_checkpoint_holds_only_while_the_files_that_were_read_do(job, edit, expected):
    source = """
def simulate():
    if text := farcall.restore():
        return text, True
    text = open("input").read()
    while not os.path.exists(GO):
        farcall.checkpoint(text)
        time.sleep(0.01)
    return text, False
"""
    script = IMPORTS + source + MAIN.format(body="ex.submit(simulate).result()", workers=1)
    values = job.folder / "run.farcall.values"
    job.write("input", "old")
    with job.start(script):
        wait_until(lambda: job.journal.exists() and job.select("SELECT file FROM checkpoints"))
    job.write(GO, "")
    job.write("input", "new" if edit else "old")
    assert job.run(script).value == expected
    assert [file.name for file in values.iterdir()] == ["lock"]
    job.write("input", "newer")
    assert job.run(script).value == ("newer", False)


@pytest.mark.slow
def test_watched_tasks_can_still_pickle_and_inspect_what_is_watched(job):
    source = """
import inspect, io, pickle, shutil
def use():
    functions = [open, io.open, os.listdir, os.open, os.remove, os.mkdir, os.system]
    with open(__file__ if "__file__" in globals() else os.devnull, "rb", buffering=0) as raw:
        is_raw = isinstance(raw, io.FileIO)
    same = [pickle.loads(pickle.dumps(f)) is f for f in functions]
    return same, is_raw, shutil.rmtree.avoids_symlink_attacks, os.listdir in os.supports_fd, open, type(raw)
"""
    assert job.go(source, "ex.submit(use).result() == ([True] * 7, True, True, True, open, io.FileIO)").value


@pytest.mark.large
def test_what_a_program_has_read_counts_for_later_tasks_since_its_output_may_be_kept(tmp_path):
    source = """
        import functools, subprocess

        @functools.cache
        def constant(): return int(subprocess.check_output(["cat", "constant.txt"]))
        def scaled(x): return x * constant()

        with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
            print([ex.submit(scaled, x).result() for x in (1, 2, 3)])
    """
    job = Job(tmp_path)
    for constant in 2, 30:
        (tmp_path / "constant.txt").write_text(str(constant))
        assert job.run(source).value == [x * constant for x in (1, 2, 3)]
