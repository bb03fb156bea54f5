"""Tasks that share files and folders: an unchanged run runs nothing, and an edit gives what a plain run would."""

import contextlib
import fcntl
import os
import shutil
import sqlite3

import pytest

from support.commands import farcall
from support.processes import wait_until
from support.projects import GO, Project

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path):
    return Project(tmp_path / "project")


STEPS = """
def start(): ran("start"); Path("state").write_text(open("input").read())
def step(word): ran(word); Path("state").write_text(Path("state").read_text() + word)
def look(word): ran(word); return Path("state").read_text()
def steps(ex, words):
    ex.submit(start).result()
    return [ex.submit(look if word.startswith("look") else step, word).result() for word in words]
"""


def test_the_writers_of_an_overwritten_file_run_before_a_task_that_needs_it(job):
    def go(*words):
        done = job.go(STEPS, f"steps(ex, {words})")
        return job.read("state"), done.ran

    job.write("input", "0")
    assert go("a", "b", "c")[0] == "0abc"
    assert go("a", "b", "c") == ("0abc", [])
    # The edited step is stopped before it gets the file, and so starts twice.
    assert go("a", "B", "c") == ("0aBc", ["B", "B", "a", "c", "start"])
    assert go("a", "B", "c") == ("0aBc", [])
    assert go("a", "B", "c", "d") == ("0aBcd", ["d"])
    done = job.go(STEPS, "steps(ex, ['a', 'look', 'B', 'c', 'd'])")
    assert (done.value[1], job.read("state")) == ("0a", "0aBcd")
    assert "step#0 runs again, because look#0 needs its file" in done.stderr
    farcall("prune", job.journal)
    assert go("a", "look", "B", "c", "d") == ("0aBcd", [])


@pytest.mark.parametrize("is_computed", [True, False])
def test_what_a_replay_writes_besides_is_put_right_too(job, is_computed):
    """The last writer of the log is replayed after another, and so makes its own output again."""
    source = """
def solve(k):
    Path("last").write_text(str(k))
    Path(f"out{k}").write_text(open(f"in{k}").read())
def convert(k, ending): Path(f"out{k}").write_text(Path(f"out{k}").read_text() + ending)
def study(ex, endings):
    for k in 0, 1: ex.submit(solve, k).result()
    for k, ending in endings.items(): ex.submit(convert, k, ending).result()
"""
    job.write("in0", "0")
    job.write("in1", "old" if is_computed else "1")
    job.go(source, "study(ex, {0: 'a'})")
    job.write("in1", "1")
    job.go(source, "study(ex, {1: 'b', 0: 'c'})")
    assert [job.read(name) for name in ("out0", "out1", "last")] == ["0c", "1b", "1"]


CONSUMED = """
def simulate(k):
    ran("simulate", k)
    if os.environ.get("BROKEN_TOKEN"):
        raise OSError("no licence")
    Path(f"big{k}").write_text(open(f"in/{k}").read())
    return Path(f"big{k}"), noise()
def reduce(simulated, scale):
    value = int(simulated[0].read_text()) * scale
    simulated[0].unlink()
    return value, simulated[1]
"""


def test_an_output_that_a_later_stage_deletes_is_made_again_only_when_it_is_needed(job):
    def go(scale):
        simulated = "ex.array(simulate, range(8))"
        return job.go(CONSUMED, f"list(ex.array(reduce, {simulated}, scale={scale}).results())", 2)

    for k in range(8):
        job.write(f"in/{k}", str(k))
    first = go(1).value
    assert go(1) == (first, [], "")
    scaled = go(10)
    assert scaled[:2] == ([(10 * k, mark) for k, mark in first], [f"simulate {k}" for k in range(8)])
    assert go(10) == (scaled.value, [], "")
    job.variables["BROKEN_TOKEN"] = "yes"
    with pytest.raises(AssertionError, match=r"JournalError: reduce\[0\] needs .*big0.*no licence"):
        go(100)


WORK_FOLDER = """
def solve(k):
    ran(k)
    Path("work/deck").write_text(str(k))
    if str(k) == os.environ.get("KILL_TOKEN"):
        os.kill(os.getppid(), 9)
        time.sleep(60)
    subprocess.run("rm -f out; cat deck deck > out; echo $$ > last.log", shell=True, cwd="work")
    return open("work/out").read()
"""


def test_a_kill_in_one_working_folder_for_all_costs_one_task(job):
    (job.folder / "work").mkdir()
    script = job.script(WORK_FOLDER, "[ex.submit(solve, k).result() for k in range(5)]")
    job.variables["KILL_TOKEN"] = "3"
    with job.start(script) as process:
        process.communicate()
    del job.variables["KILL_TOKEN"]
    assert job.run(script) == ([f"{k}{k}" for k in range(5)], ["3", "4"], "")
    assert job.run(script).ran == []


def test_a_script_may_rewrite_one_input_before_each_task(job):
    source = """
def read(k): return ran(k) or open("deck").read()
def each(ex, texts):
    for k, text in enumerate(texts):
        Path("deck").write_text(text)
        yield ex.submit(read, k).result()
"""
    assert job.go(source, "list(each(ex, 'abc'))").value == list("abc")
    assert job.go(source, "list(each(ex, 'abc'))") == (list("abc"), [], "")
    assert job.go(source, "list(each(ex, 'abd'))")[:2] == (list("abd"), ["2"])


def test_outputs_under_computed_names_must_be_as_they_were_left(job):
    source = """
def write(k, scale):
    with tempfile.TemporaryDirectory(dir="out") as draft:
        os.mkdir(f"{draft}/done")
        Path(draft, "done/value").write_text(str(k * scale))
        __import__("shutil").rmtree(f"out/{k}", ignore_errors=True)
        os.rename(f"{draft}/done", f"out/{k}")
def total(): return ran("total") or sum(int(path.read_text()) for path in Path("out").glob("*/value"))
"""

    def go(scale):
        (job.folder / "out").mkdir(exist_ok=True)
        return job.go(source, f"ex.options(after=ex.array(write, range(4), scale={scale})).submit(total).result()", 2)

    assert go(1).value == 6
    assert go(1) == (6, [], "")
    shutil.rmtree(job.folder / "out")
    assert go(1).value == 6
    assert (go(100).value, go(1).value) == (600, 6)
    job.write("out/2/value", "9")
    assert go(1).value == 6


def test_temporary_files_that_are_left_and_logs_that_stay_open_rerun_nothing(job, tmp_path):
    source = """
log = farcall.per_worker(open, "steps.txt", "w")
def work(k):
    ran(k)
    print(k, file=log, flush=True)
    Path(tempfile.mkdtemp(), "junk").write_text("1")
    kept = Path(tempfile.mkdtemp(), "result")
    kept.write_text("1")
    return str(kept)
"""
    (tmp_path / "tmp").mkdir()
    job.variables["TMPDIR"] = str(tmp_path / "tmp")
    kept = job.go(source, "list(ex.map(work, range(3)))").value
    for junk in (tmp_path / "tmp").glob("*/junk"):
        shutil.rmtree(junk.parent)
    assert job.go(source, "list(ex.map(work, range(3)))") == (kept, [], "")
    os.remove(kept[1])
    assert job.go(source, "list(ex.map(work, range(3)))").ran == ["1"]


LONG = """
from farcall.journal.files import lengths
lengths.LONG_SECONDS = 0  # The client then takes no task for short.
def prepare(k): return open(f"in/{k}").read() and k
def simulate(k): return ran(k) or open(f"in/{k}").read() + open("common").read()
"""


def test_a_long_task_gets_a_process_that_has_read_no_other_tasks_files(job):
    for name in "common", *(f"in/{k}" for k in range(4)):
        job.write(name, "a")
    body = "list(ex.map(prepare, range(4))) and "
    body += "[ex.options(duration='5s').submit(simulate, k).result() for k in range(4)]"
    job.go(LONG, body)
    job.write("in/1", "b")
    assert job.go(LONG, body)[:2] == (["aa", "ba", "aa", "aa"], ["1"])


def test_long_tasks_need_not_state_their_duration(job):
    source = """
def simulate(k):
    ran(k)
    time.sleep(4.2)
    return open(f"in/{k}").read()
"""
    for k in range(4):
        job.write(f"in/{k}", "a")
    job.go(source, "list(ex.map(simulate, range(4)))")
    job.write("in/1", "b")
    assert job.go(source, "list(ex.map(simulate, range(4)))")[:2] == (list("abaa"), ["1"])


def test_long_tasks_that_all_read_the_same_keep_their_process(job):
    source = """
from farcall.journal.files import lengths
lengths.LONG_SECONDS = 0
def simulate(k): return open("common").read() and os.getpid()
"""
    job.write("common", "a")
    pids = job.go(source, "[ex.options(duration='5s').submit(simulate, k).result() for k in range(5)]").value
    assert len(set(pids)) == 2


def test_a_large_file_is_known_by_its_content(job):
    source = "def middle(path): return ran('middle') or open(path).read()[1_500_000]"
    path = job.write("large", "a" * 3_000_000)
    job.go(source, "ex.submit(middle, 'large').result()")
    os.utime(path)
    assert job.go(source, "ex.submit(middle, 'large').result()").ran == []
    before = path.stat()
    job.write("large", "a" * 1_500_000 + "b" + "a" * 1_499_999)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert job.go(source, "ex.submit(middle, 'large').result()").value == "b"


CHECKPOINTED = """
def train():
    if state := farcall.restore():
        return "restored " + state
    state = "".join(path.read_text() for path in sorted(Path("data").glob("*.txt")))
    Path("first-output").write_text(state)
    while not os.path.exists(GO):
        farcall.checkpoint(state)
        time.sleep(0.01)
    return state
"""


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda job: job.write("data/notes.md", ""), "restored 13"),
        (lambda job: job.write("data/2.txt", "2"), "123"),
        (lambda job: (job.folder / "data/3.txt").unlink(), "1"),
        (lambda job: (job.folder / "first-output").unlink(), "13"),
    ],
)
def test_a_checkpoint_follows_the_same_rule(job, change, expected):
    script = job.script(CHECKPOINTED, "ex.submit(train).result()")
    for text in "13":
        job.write(f"data/{text}.txt", text)
    with job.start(script):
        wait_until(lambda: job.journal.exists() and job.select("SELECT file FROM checkpoints"))
    job.write(GO, "")
    change(job)
    assert job.run(script).value == expected


WRITERS = {
    "database": """
connection = functools.cache(lambda: sqlite3.connect("out", isolation_level=None))
def write():
    connection().executescript(f"PRAGMA journal_mode = {MODE}; CREATE TABLE IF NOT EXISTS t (x); DELETE FROM t")
    connection().execute("INSERT INTO t VALUES (?)", [open("input").read()])
    return ran("write") or Path("out")
def read(path): return sqlite3.connect(path).execute("SELECT x FROM t").fetchone()[0]
""",
    "appended": """
def write():
    subprocess.run("cat input >> out", shell=True)
    return ran("write") or Path("out")
def read(path): return path.read_text()[-1]
""",
}


@pytest.mark.parametrize(("writer", "mode"), [("database", "DELETE"), ("database", "WAL"), ("appended", "")])
def test_an_output_that_goes_on_changing_is_the_last_writers(job, writer, mode):
    def go():
        return job.go(f"MODE = {mode!r}{WRITERS[writer]}", "ex.submit(read, ex.submit(write)).result()")

    for text in "121":
        job.write("input", text)
        assert go().value == text
    assert go()[:2] == ("1", [])
    (job.folder / "out").unlink()
    assert go()[:2] == ("1", ["write"])


def test_the_readers_of_a_database_with_a_log_resume(job):
    with contextlib.closing(sqlite3.connect(job.folder / "rows.db")) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x); INSERT INTO t VALUES (1)")
    source = """
connection = functools.cache(lambda: sqlite3.connect("rows.db"))
def read(k): return ran(k) or connection().execute("SELECT x FROM t").fetchone()[0]
"""
    assert job.go(source, "list(ex.map(read, range(3)))").value == [1] * 3
    assert job.go(source, "list(ex.map(read, range(3)))") == ([1] * 3, [], "")


@pytest.mark.parametrize(
    ("prepare", "solve"),
    [
        ("Path('deck').write_text(os.path.abspath('input'))", "open(open('deck').read()).read()"),
        ("os.system('ln -sf $(pwd)/input deck')", "open('deck').read()"),
    ],
)
def test_a_copy_of_the_project_does_not_read_the_originals_input(job, tmp_path, prepare, solve):
    source = f"def prepare(): ran('prepare'), {prepare}\ndef solve(_): return ran('solve') or {solve}"
    body = "ex.submit(solve, ex.submit(prepare)).result()"
    job.write("input", "1")
    job.go(source, body)
    copy = Project(shutil.copytree(job.folder, tmp_path / "copy", symlinks=True))
    for text in "23":
        copy.write("input", text)
        assert copy.go(source, body).value == text
    assert copy.go(source, body).ran == []


def test_forget_brings_back_an_output_that_a_removed_stage_had_changed(job):
    source = "def solve(): Path('out').write_text('1')\ndef scale(_): Path('out').write_text('2')"
    job.go(source, "ex.submit(scale, ex.submit(solve)).result()")
    farcall("forget", job.journal, "solve")
    assert job.go(source, "ex.submit(solve).result() or open('out').read()").value == "1"


IN_PLACE = """
def solve(k): return Path(f"out{k}").write_text("1") and Path(f"out{k}")
def scale(path, factor): return path.write_text(str(value := int(path.read_text()) * factor)) and value
def scale_all(paths, factor): return [scale(path, factor) for path in paths]
def scale_unnamed(_, factor): return scale_all([Path(f"out{k}") for k in range(30)], factor)
solved = lambda ex: ex.array(solve, range(30))
"""


@pytest.mark.parametrize(
    "body",
    [
        "list(ex.array(scale, solved(ex), factor={}).results())",
        "ex.submit(scale_all, solved(ex), {}).result()",
        "ex.submit(scale_all, [ex.submit(solve, k) for k in range(30)], {}).result()",
    ],
)
def test_no_file_is_changed_twice_by_a_task_that_was_halted(job, body):
    for factor in 2, 3, 4:
        assert job.go(IN_PLACE, body.format(factor), 2).value == [factor] * 30


def test_a_halted_task_that_has_changed_an_input_is_refused_until_the_writers_are_forgotten(job):
    body = "ex.submit(scale_unnamed, len(list(solved(ex).results())), {}).result()"
    job.go(IN_PLACE, body.format(2))
    with pytest.raises(AssertionError, match=r"needs .*out1, .* Use `farcall forget` on the stage solve"):
        job.go(IN_PLACE, body.format(3))
    farcall("forget", job.journal, "solve")
    assert job.go(IN_PLACE, body.format(3)).value == [3] * 30


@pytest.mark.parametrize("is_finished", [True, False])
def test_an_output_that_goes_missing_after_a_kill_is_made_again(job, is_finished):
    source = """
def start(): Path("state").write_text("a")
def step(_): Path("state").write_text(Path("state").read_text() + "b")
def steps(ex):
    ex.submit(step, ex.submit(start)).result()
    if sys.argv[1:]:
        print(None, flush=True)
        os._exit(0)
"""
    script = job.script(source, "steps(ex)")
    job.run(script, "die")
    if is_finished:
        job.run(script)
    (job.folder / "state").unlink()
    job.run(script)
    assert job.read("state") == "ab"


def test_a_file_that_a_killed_task_has_removed_costs_only_its_last_writer_too(job):
    source = """
def solve(k):
    ran(k)
    Path("out").unlink(missing_ok=True)
    if str(k) == os.environ.get("KILL_TOKEN"):
        os.kill(os.getppid(), 9)
        time.sleep(60)
    return Path("out").write_text(str(k))
"""
    script = job.script(source, "[ex.submit(solve, k).result() for k in range(4)]")
    job.variables["KILL_TOKEN"] = "3"
    with job.start(script) as process:
        process.communicate()
    del job.variables["KILL_TOKEN"]
    assert job.run(script).ran == ["2", "3"]


def test_a_folder_that_a_task_makes_anew_holds_only_its_files_when_an_edit_is_undone(job):
    source = """
def split(count):
    ran("split")
    __import__("shutil").rmtree("parts", ignore_errors=True)
    os.mkdir("parts")
    return [Path(f"parts/{k}").write_text(str(k)) for k in range(count)]
def listed(_): return sorted(os.listdir("parts"))
"""
    for count in 2, 3, 2:
        done = job.go(source, f"ex.submit(listed, ex.submit(split, {count})).result()")
        assert done.value == list("012")[:count]
    assert job.go(source, "ex.submit(listed, ex.submit(split, 2)).result()").ran == []


def test_a_replay_waits_for_a_task_that_may_be_reading_its_other_output(job):
    source = """
import fcntl
def prepare():
    Path("deck").write_text("deck")
    Path("mesh").write_text("mesh")
    ran("prepare")
def long(_, version):
    with open("mesh") as mesh, open(GO) as gate:
        before = os.fstat(mesh.fileno()).st_mtime_ns
        Path("__pycache__/begun").touch()
        fcntl.flock(gate, fcntl.LOCK_SH)
        return os.fstat(mesh.fileno()).st_mtime_ns == before
def solve(_, version):
    ran("solve")
    Path("deck").write_text(Path("deck").read_text() + "solved")
def study(ex, version):
    prepared = ex.submit(prepare)
    is_undisturbed = ex.submit(long, prepared, version)
    while not os.path.exists("__pycache__/begun"): time.sleep(0.01)
    ex.submit(solve, prepared, version).result()
    return is_undisturbed.result()
"""
    job.write(GO, "")
    job.go(source, "study(ex, 1)", 2)
    (job.folder / "__pycache__/begun").unlink()
    with open(job.folder / GO) as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        with job.start(job.script(source, "study(ex, 2)", 2)) as process:
            assert any("prepare#0 runs again" in line for line in process.stderr)
            with contextlib.suppress(AssertionError):  # This is time for the replay to start, which it must not.
                wait_until(lambda: "prepare" in job.ran(), 1.5)
            fcntl.flock(gate, fcntl.LOCK_UN)
            assert process.communicate(timeout=60)[0] == "True\n"
    assert job.read("deck") == "decksolved" and job.ran() == ["prepare", "solve", "solve"]


def test_a_solver_that_had_cleared_its_folder_is_not_replayed_for_what_later_tasks_put_there(job):
    source = """
def solve():
    ran("solve")
    __import__("shutil").rmtree("out", ignore_errors=True)
    os.mkdir("out")
    Path("out/field").write_text(open("input").read())
def convert(_, scale):
    os.makedirs("out/plots", exist_ok=True)
    Path(f"out/plots/{scale}").touch()
    # Like HDF5, it opens the file for updating first.
    with open(os.open("out/table", os.O_RDWR | os.O_CREAT), "w") as table:
        table.write(Path("out/field").read_text() * scale)
    return sorted(map(str, Path("out").rglob("*")))
"""
    for text in "12":
        job.write("input", text)
        job.go(source, "ex.submit(convert, ex.submit(solve), 3).result()")
    done = job.go(source, "ex.submit(convert, ex.submit(solve), 2).result()")
    assert done[:2] == (["out/field", "out/plots", "out/plots/2", "out/table"], [])
    assert job.read("out/table") == "22"


def test_a_file_is_left_by_the_writer_that_is_last_in_a_new_order(job):
    source = """
def write(k): return ran(k) or Path("out").write_text(str(k))
def other(k): return write(k)
"""
    for calls, ran in (
        ("write1 write2", "12"),
        ("write2 write1", "1"),
        ("write2 write1 other3", "3"),
        ("other3 write2 write1", "1"),
    ):
        body = f"[ex.submit(globals()[call[:-1]], call[-1]).result() for call in {calls.split()}]"
        assert (job.go(source, body).ran, job.read("out")) == (list(ran), calls[-1])
    assert job.go(source, body) == ([1] * 3, [], "")


def test_writers_that_ended_in_another_order_than_the_scripts_are_not_replayed(job):
    source = """
def write(k):
    while k == 0 and not os.path.exists(GO): time.sleep(0.01)
    ran(k), Path("out").write_text(str(k))
def both(ex):
    first = ex.submit(write, 0)
    if os.path.exists(GO): first.result()
    ex.submit(write, 1).result()
    os.makedirs(GO, exist_ok=True)
"""
    job.go(source, "both(ex)", 2)
    assert (job.go(source, "both(ex)", 2).ran, job.read("out")) == ([], "0")


@pytest.mark.parametrize(
    "clear",
    [
        pytest.param("os.rename('out/table', 'kept')", marks=pytest.mark.large),
        "os.path.getsize('out/table') or os.remove('out/table')",
        pytest.param("os.path.exists('finished') or os.remove('out/table')", marks=pytest.mark.large),
        pytest.param("glob.glob('out/*.done') or __import__('shutil').rmtree('out')", marks=pytest.mark.large),
    ],
)
def test_a_file_that_its_remover_would_now_spare_is_not_removed_in_its_place(tmp_path, clear):
    source = f"""
def clear(): {clear}
def solve(_, word):
    os.makedirs("out", exist_ok=True)
    with open("out/table", "a+") as table:
        table.write(word)
    for name in "finished", "out/table.done":
        Path(name).write_text(word)
    return {{name: Path(name).read_text() for name in glob.glob("kept") + ["out/table"]}}
"""
    answers = []
    for name, body in ("plain", "solve(clear(), {!r})"), ("run", "ex.submit(solve, ex.submit(clear), {!r}).result()"):
        (job := Project(tmp_path / name)).write("out/table", "")
        answers.append([job.go(source, body.format(word)).value for word in ("a week", " and a day")])
    assert answers[1] == answers[0] and "a week" in str(answers[0][1])
