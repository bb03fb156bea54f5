"""The kernel shows all that a task uses, and the task cannot tell. These need only the standard library."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import wait_until
from support.projects import Project

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the kernel's view")


@pytest.fixture
def job(tmp_path):
    return Project(tmp_path / "project")


WAYS = """
import concurrent.futures, ctypes, threading

def shell(line): return subprocess.check_output(line, shell=True, text=True).strip()
def load(name): return open(name).read()

def by_compiled_code():
    libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(1)
    libc.read(libc.open(b"compiled", 0), text, 1)
    return text.value.decode()
def by_an_included_deck(): return shell("sh deck.sh")
def by_a_shell_pattern(): return shell("cat parts/*.txt")
def by_a_folder_with_equals(): return shell("cat lr=0.1/log")
def by_a_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(load, "thread").result()
def by_a_pool():
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        return pool.submit(load, "pool").result()
def by_a_python_program(): return shell(f"{sys.executable} tools/program.py")
def by_a_programs_glob(): return shell(f"{sys.executable} tools/lister.py")
def by_size(): return str(os.path.getsize("sized"))
def by_existence(): return "2" if Path("optional").exists() else "1"
def by_a_deep_glob(): return str(len(list(Path().glob("runs/*/result"))))
def by_a_folder_that_appears(): return str(1 + len(list(Path().glob("new/*.txt"))))
def by_a_link(): return load("latest/a")
def by_a_resolved_link(): return Path("latest/a").resolve().read_text()
def by_dots(): return load("tools/../latest/a")
def by_a_link_in_a_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(os.path.abspath("weather"), f"{folder}/in")
        return load(f"{folder}/in")
def by_a_descriptor_of_a_folder(): return os.read(os.open("b", 0, dir_fd=os.open("at", 0)), 1).decode()
def by_the_cache_folder(): return (Path.home() / ".cache/survey/stations").read_text()
def by_a_variable(): return os.environ["MESH"]
def by_a_copied_variable(): return os.environ.copy()["MESH"]
def by_a_new_variable(): return os.getenv("EXTRA", "1")
def by_a_program_on_the_path(): return subprocess.check_output(["solver"], text=True).strip()
def by_a_database():
    return str(sqlite3.connect("rows.db").execute("SELECT count(*) FROM t").fetchone()[0])

def call(way):
    ran(way.__name__)
    return way()
"""


def test_every_way_of_using_something_is_seen(job, tmp_path):
    import sqlite3

    def fill(text):
        for name in "compiled", "parts/a.txt", "lr=0.1/log", "thread", "pool", "weather", "at/b", f"v{text}/a":
            job.write(name, text)
        job.write("materials.sh", f"DENSITY={text}")
        job.write("tools/constants.py", f"VALUE = {text}" + " " * int(text))
        job.write(f"tools/{text}.csv", "")
        job.write("sized", "x" * int(text))
        job.write(f"runs/{text}/result", "")
        job.write("../home/.cache/survey/stations", text)
        job.write(f"../bin{text}/solver", f"#!/bin/sh\necho {text}", 0o755)
        (job.folder / "latest").unlink(missing_ok=True)
        (job.folder / "latest").symlink_to(f"v{text}")
        job.variables |= {"MESH": text, "PATH": f"{tmp_path}/bin{text}:{os.environ['PATH']}"}
        database.execute("INSERT INTO t VALUES (1)")  # It stays in the write-ahead log.

    database = sqlite3.connect(job.folder / "rows.db", isolation_level=None)
    database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (x)")
    job.write("deck.sh", ". ./materials.sh\necho $DENSITY")
    job.write("tools/program.py", "import json, constants\nprint(constants.VALUE)")
    job.write("tools/lister.py", "import pathlib\nprint(len(list(pathlib.Path(__file__).parent.glob('*.csv'))))")
    (job.folder / "runs/2").mkdir(parents=True)
    job.variables["HOME"] = str(tmp_path / "home")
    ways = sorted(re.findall(r"^def (by_\w+)", WAYS, re.MULTILINE))
    # Each has a process of its own, so that none hides another.
    body = f"[f.result() for f in [ex.options(fresh=True).submit(call, globals()[way]) for way in {ways}]]"
    fill("1")
    assert job.go(WAYS, body, 2)[:2] == (["1"] * len(ways), ways)
    for path in job.folder.rglob("*"):
        os.utime(path)
    job.write("results.csv", "")
    assert job.go(WAYS, body, 2) == (["1"] * len(ways), [], "")
    job.write("tools/notes.txt", "")
    assert job.go(WAYS, body, 2).ran == ["by_a_programs_glob"]
    fill("2")
    job.write("optional", "")
    job.write("new/x.txt", "")
    job.variables["EXTRA"] = "2"
    assert job.go(WAYS, body, 2)[:2] == (["2"] * len(ways), ways)
    database.close()


def test_variables_count_only_if_the_users_code_reads_them_by_name(job):
    source = """
def use():
    ran("use")
    copies = dict(os.environ), os.environ.copy(), {**os.environ}, list(os.environ.items())
    subprocess.run(["true"], env=copies[0])
    return os.environ["HF_TOKEN"], os.environ["SLURM_JOB_ID"], "MESH" in os.environ
"""
    job.variables = {"HF_TOKEN": "a", "SLURM_JOB_ID": "1", "OTHER": "1", "MESH": "a-made-up-value"}
    job.go(source, "ex.submit(use).result()")
    job.variables |= {"HF_TOKEN": "b", "SLURM_JOB_ID": "2", "OTHER": "2", "PATH": f"/nowhere:{os.environ['PATH']}"}
    assert job.go(source, "ex.submit(use).result()").ran == []
    assert b"a-made-up-value" not in job.journal.read_bytes()
    job.variables["MESH"] = "fine"
    assert "the variable MESH has changed" in job.go(source, "ex.submit(use).result()").stderr


def test_a_variable_that_only_a_program_reads_counts_once_it_is_passed_on(job):
    source = """
        import subprocess
        with farcall.Executor(workers=1, journal="run.farcall", env=["MESH"]) as ex:
            print(ex.submit(subprocess.check_output, "echo $MESH", shell=True).result())
    """
    for job.variables["MESH"] in "12":
        assert job.run(source).value == f"{job.variables['MESH']}\n".encode()


def test_relative_paths_follow_the_working_folder(job):
    source = """
        def read(): return ran("read") or open("input").read()
        journal = os.path.abspath("run.farcall")
        os.chdir(sys.argv[1])
        with farcall.Executor(workers=1, journal=journal) as ex:
            print(ex.submit(read).result())
    """
    for name in "12":
        job.write(f"{name}/input", name)
    assert [job.run(source, name).value for name in "121"] == [1, 2, 1]


def test_the_home_folder_counts_for_code_that_asks_for_it(job, tmp_path):
    for name in "ab":
        job.write(f"../{name}/input", name)
        job.variables["HOME"] = str(tmp_path / name)
        assert job.go("", "ex.submit(lambda: (Path.home() / 'input').read_text()).result()").value == name


def install(job, name, source="", entry_points=""):
    site = job.folder.parent / "site-packages"
    job.write(site / f"{name}.py", source)
    job.write(site / f"{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
    job.write(site / f"{name}-1.dist-info/RECORD", f"{name}.py,,\n")
    job.write(site / f"{name}-1.dist-info/entry_points.txt", entry_points)
    job.variables["PYTHONPATH"] = os.pathsep.join([str(site), os.environ["PYTHONPATH"]])


def test_a_new_package_reruns_the_tasks_that_had_looked_for_it(job):
    source = """
def optional():
    ran("optional")
    try:
        import booster
    except ImportError:
        return False
    return True
def metrics():
    import importlib.metadata
    return ran("metrics") or [entry.name for entry in importlib.metadata.entry_points(group="lab.metrics")]
"""
    body = "[ex.options(fresh=True).submit(task).result() for task in (optional, metrics)]"
    install(job, "first")
    assert job.go(source, body).value == [False, []]
    install(job, "unrelated", entry_points="[console_scripts]\nx = unrelated:x")
    assert job.go(source, body).ran == []
    install(job, "scores", entry_points="[lab.metrics]\nf1 = scores:f1")
    assert job.go(source, body)[:2] == ([False, ["f1"]], ["metrics"])
    install(job, "booster")
    assert job.go(source, body)[:2] == ([True, ["f1"]], ["optional"])


@pytest.mark.parametrize("load", ["__import__(name, fromlist='_')", "importlib.import_module(name)"])
def test_a_module_that_a_library_imports_by_name_counts(job, load):
    install(job, "loader", f"import importlib\ndef load(name): return {load}")
    job.write("lab/__init__.py", "")
    job.write("lab/sim.py", "import loader, os\ndef run(_): return loader.load(open('name').read()).VALUE, os.getpid()")
    job.write("name", "lab.model")

    def go(value):
        job.write("lab/model.py", f"VALUE = {value}")
        return job.go("import lab.sim", "[ex.submit(lab.sim.run, k).result() for k in range(2)]").value

    first = go(1)
    assert go(1) == first
    assert [value for value, _ in go(2)] == [2, 2]


UNDISTURBED = """
import signal, threading

def signals():
    count = [0]
    signal.signal(signal.SIGALRM, lambda *_: count.__setitem__(0, count[0] + 1))
    signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
    for _ in range(3000):
        os.stat("input")
    signal.setitimer(signal.ITIMER_REAL, 0)
    return count[0] > 0

def suspension():
    process = subprocess.Popen(["sleep", "60"])
    process.send_signal(signal.SIGSTOP)
    stopped = os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1])
    process.send_signal(signal.SIGCONT)
    process.terminate()
    return stopped == signal.SIGSTOP, process.wait()

def has_no_children():
    try:
        return os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return True

def crashing_program(): return subprocess.run(["sh", "-c", "kill -SEGV $$"]).returncode

def own_executor():
    with farcall.Executor(workers=1, journal="inner.farcall", progress=False) as inner:
        return inner.submit(os.path.getsize, "input").result()

def bad_paths():
    errors = []
    for path in "x" * 5000, "loop", "", b"\\xff/\\xfe", "input/below":
        try:
            open(path)
        except OSError as error:
            errors.append(error.errno)
    return errors

TASKS = signals, suspension, has_no_children, crashing_program, own_executor, bad_paths
"""


def test_signals_children_and_an_executor_of_its_own_work_as_in_a_plain_call(job):
    job.write("input", "123")
    (job.folder / "loop").symlink_to("loop")
    body = "[ex.options(fresh=True).submit(task).result() for task in TASKS]"
    expected = [True, (True, -signal.SIGTERM), True, -signal.SIGSEGV, 3, [36, 40, 2, 2, 20]]
    assert job.go(UNDISTURBED, body).value == expected
    job.write("input", "1234")
    assert job.go(UNDISTURBED, body).value[4] == 4


def test_a_daemon_that_a_task_leaves_can_still_open_files(job):
    source = """
def start():
    line = "until test -e go; do sleep 0.02; done; cat go > done"
    subprocess.run(["setsid", "-f", "sh", "-c", line], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
"""
    job.go(source, "ex.submit(start).result()")
    job.write("word", "hello").rename(job.folder / "go")
    wait_until(lambda: (job.folder / "done").exists() and job.read("done") == "hello")


DEBUGGER = """
import ctypes
def debug(name):
    ran("debug")
    if not (pid := os.fork()):
        os._exit(ctypes.CDLL(None).ptrace(0, 0, 0, 0))  # It asks to be traced by its parent.
    return os.waitpid(pid, 0)[1], subprocess.check_output(["sh", name], text=True)
"""


def test_a_task_that_starts_a_debugger_runs_untraced_and_is_still_safe(job):
    job.write("deck.sh", ". ./materials.sh")
    body = "[ex.submit(debug, 'deck.sh').result() for _ in range(3)]"
    for text in "12":
        job.write("materials.sh", f"echo {text}")
        done = job.go(DEBUGGER, body)
        # Only the first is stopped and starts again.
        assert (done.value, done.ran) == ([(0, f"{text}\n")] * 3, ["debug"] * 4)
    assert "materials.sh has changed, and it may have read that" in done.stderr
    assert job.go(DEBUGGER, body).ran == []


@pytest.mark.root
def test_a_set_user_id_program_has_its_rights(job):
    shutil.copy(shutil.which("id"), who := job.folder / "who")
    os.chown(who, 65534, -1)
    who.chmod(0o4755)
    assert job.go("", "ex.submit(subprocess.check_output, ['./who', '-u']).result()").value == b"65534\n"


def test_a_program_that_another_service_starts_is_judged_by_the_projects_folder(job, tmp_path):
    # Like the real one, it only passes the command on. What is read through /proc is not seen.
    job.write("../bin/srun", '#!/bin/sh\ncat "/proc/self/cwd/$1" /proc/self/cwd/included "/proc/self/root$2"', 0o755)
    job.variables["PATH"] = f"{tmp_path}/bin:{os.environ['PATH']}"
    source = f"""
def solve(k):
    ran(k)
    return subprocess.check_output(["srun", f"in/{{k}}", {str(tmp_path / "outside")!r}], text=True)
def other(): return ran("other")
"""
    body = "[ex.options(fresh=True).submit(*call).result() for call in [(solve, 0), (other,)]][0]"
    names = ["in/0", "included", "../outside"]
    for name in names:
        job.write(name, "a")
    assert job.go(source, body).value == "aaa"
    assert job.go(source, body).ran == []
    for name, expected in zip(names, ["baa", "bba", "bbb"], strict=True):
        job.write(name, "b")
        assert job.go(source, body)[:2] == (expected, ["0"])


def test_a_stopped_child_is_known_to_be_stopped(job):
    source = """
from farcall.worker.supervisor import process
process._FROZEN_SECONDS = 0.5
def freeze():
    ran("freeze")
    if not os.path.exists(GO):
        os.makedirs(GO)
        os.kill(os.getpid(), 19)
"""
    assert job.go(source, "ex.submit(freeze).result()").ran == ["freeze"] * 2


def test_a_process_ends_before_its_log_grows_without_bound(job):
    source = """
def ask(k):
    from farcall.worker.child.watching import log
    log.MOST_PATHS = 100
    return os.getpid(), [os.path.exists(f"{k}-{n}") for n in range(60)]
"""
    pids = job.go(source, "[ex.submit(ask, k).result()[0] for k in range(4)]").value
    assert pids[0] == pids[1] != pids[2] == pids[3]


@pytest.mark.parametrize(
    ("machine", "header"),
    [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")],
)
def test_the_numbers_of_calls_are_the_kernels(machine, header):
    from farcall.worker.child.watching.linux.kernel import ARCHITECTURES

    if not (path := Path("/usr/include", header)).exists():
        pytest.skip("needs the kernel's headers")
    defined = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text()))
    defined.setdefault("newfstatat", defined.get("fstatat"))
    numbers, every_call = ARCHITECTURES[machine].numbers, ARCHITECTURES["x86_64"].numbers
    assert numbers == {name: int(defined[name]) for name in every_call if name in defined}


def test_a_worker_that_is_traced_already_falls_back_on_python(job):
    source = "def read(): return subprocess.check_output('cat $(echo in)put', shell=True)"
    script = job._prepare(job.script(source, "ex.submit(read).result()"))
    # The outer task's watcher traces the whole script.
    outer = "import farcall, subprocess, sys; print(farcall.Executor(workers=1, journal=sys.argv[1])"
    outer += ".options(reuse=False).submit(subprocess.check_output, [sys.executable, sys.argv[2]], text=True).result())"
    for text in "12":
        job.write("input", text)
        command = [sys.executable, "-c", outer, job.folder.parent / "outer.farcall", script]
        assert subprocess.check_output(command, cwd=job.folder, text=True).strip() == f"b'{text}'"


@pytest.mark.slow
@pytest.mark.parametrize("load", ["pickle.loads", "pickle._loads"])
def test_a_task_depends_on_the_module_that_a_pickle_names_though_its_process_had_imported_that(job, load):
    source = f"""
import pickle, lab
def other(): return lab.VERSION
def plain(): return ran("plain") or pickle.loads(pickle.dumps(Path("a")))
def predict(): return {load}(Path("model").read_bytes())().predict()
"""
    job.write("model", "clab\nModel\n.")
    for version in 1, 2:
        job.write("lab.py", f"VERSION = {version}\nclass Model:\n    def predict(self): return VERSION")
        done = job.go(source, "[ex.submit(f).result() for f in (other, plain, predict)][::2]")
        assert done[:2] == ([version] * 2, ["plain"] if version == 1 else [])


@pytest.mark.slow
@pytest.mark.parametrize("where", ["def find(name): return sys.modules[name]", "from finding import find"])
def test_a_task_depends_on_a_module_that_it_takes_from_sys_modules(job, where):
    source = f"""
import lab
{where}
def other(): return lab.VERSION
def use(name): return ran("use") or find(name).VERSION
"""
    job.write("finding.py", "from sys import argv, modules\ndef find(name): return modules.get(name)")
    for version, ran in (1, ["use"]), (2, ["use"]), (2, []):
        job.write("lab.py", f"VERSION = {version}")
        assert job.go(source, "[ex.submit(other).result(), ex.submit(use, 'lab').result()]")[:2] == ([version] * 2, ran)


@pytest.mark.slow
def test_the_rights_to_a_file_count_for_the_tasks_that_ask_about_it_run_it_or_set_them(job):
    source = """
def ask(): return ran("ask") or os.access("tool", os.X_OK)
def start(): return ran("start") or subprocess.call("./tool", shell=True, stderr=subprocess.DEVNULL)
def read(): return ran("read") or len(open("tool").read())
def close(): return ran("close") or subprocess.call(["chmod", "a-x", "tool"])
def each(ex, *tasks): return [ex.submit(task).result() for task in tasks]
"""
    tool = job.write("tool", "#!/bin/sh")
    assert job.go(source, "each(ex, read, ask, start)").value == [9, False, 126]
    tool.chmod(0o755)
    body = "each(ex, read, ask, start, close)"
    assert job.go(source, body)[:2] == ([9, True, 0, 0], ["ask", "close", "start"])
    # A later task's change is excused, as one to the content is.
    assert job.go(source, body)[:2] == ([9, True, 0, 0], [])
    tool.chmod(0o555)
    assert job.go(source, body).ran == ["close"] and not os.access(tool, os.X_OK)
