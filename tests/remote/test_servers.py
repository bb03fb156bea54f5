"""`Executor("ssh://...")` on real hosts that have nothing but Python: connections, losses and travelling files."""

import ast
import contextlib
import fcntl
import glob
import itertools
import logging
import mmap
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path

import psutil
import pytest

import farcall
from farcall.testing import Conformance

from support import hosts as rig
from support import sshd
from support.commands import read_until
from support.processes import PEAK_BYTES, ROOT, run_python, run_script, wait_until, write_script

pytestmark = sshd.MARKS

BOTH = "ssh://ada,root@bee"
SHELL_LINES = [
    "echo more >> log",
    "echo more >> log; cat log; echo last >> log",
    "echo more >> log; echo X 1<> log",
    "[ -f in/a ] && [ ! -e in/none ] && [ -x script ] && echo in/* && find in | sort && stat -Lc %s link",
    "cp -r in out && cp in/b in/a && cat link",
    "sed -i s/of/in/ in/a && ./script && echo new > script",
    "mv in moved && cat moved/deep/c && ls moved",
    "rm -r in/deep && ! rmdir in && mkdir in/deep && ls in/deep",
    "echo new > in/a && rm in/a && ! cat in/a && echo new > link",
    "! ln -s a log && ! mkdir in && echo more >> log",
    "chmod +x in/a && cd in/deep && cat ../b /proc/self/cwd/c",
    "tar cf all.tar in && tar xOf all.tar in/a in/deep/c && rm all.tar",
    "cat in/a && echo more >> log && gzip -n in/a log && gzip -nr in/deep",
    "cp -p in/a old && echo TEXT OF in/a > in/a && touch -r old in/a",
    "ln in/a also && echo more >> also",
    "umask 077 && mkdir closed && chmod 700 in && cp -rp in/deep open",
    "mkdir lock && ! mkdir lock && rmdir lock && mkdir -p new/deep && mv new newer",
]


@pytest.fixture(scope="module")
def machines():
    with rig.hosts() as found:
        rig.build_once(found)
        yield found


@pytest.fixture(scope="class")
def hosts(machines, tmp_path_factory):
    """They see none of the tests' folders."""
    for name in "ada", "bee":
        machines[name].boot([tmp_path_factory.getbasetemp()])
    return machines


def await_workers(ex, count):
    wait_until(lambda: len(ex._run.engine.workers) == count, 120)


def on_each_host(ex, function, *args):
    """Run a function once on each of two hosts with one slot, and return the results by host."""

    def with_host(*args):
        time.sleep(0.1)
        return socket.gethostname(), function(*args)

    results = {}
    deadline = time.monotonic() + 30
    while len(results) < 2:
        assert time.monotonic() < deadline, f"only {list(results)} took tasks"
        results.update([future.result() for future in [ex.submit(with_host, *args) for _ in range(2)]])
    return results


def bytes_through_ssh():
    connections = [child for child in psutil.Process().children() if child.name() == "ssh"]
    return sum(connection.io_counters().read_chars for connection in connections)


def contents_of(folder):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode if path.is_dir() else (path.read_bytes(), os.access(path, os.X_OK))

    return {str(path.relative_to(folder)): content(path) for path in Path(folder).rglob("*")}


def check_as_at_home(ex, plain, function):
    """Compare a task, and what it leaves, with a plain call in another folder."""
    shutil.copytree("bin", plain / "bin")
    for folder in Path(), plain:
        for name in "in/a", "in/b", "in/deep/c", "log":
            write_script(folder, f"text of {name}\n", name)
        write_script(folder, "#!/bin/sh\necho ran", "script").chmod(0o755)
        (folder / "link").symlink_to("in/b")
    with contextlib.chdir(plain):
        expected = function()
    assert ex.submit(function).result() == expected
    assert contents_of(".") == contents_of(plain)


class TestConformance(Conformance):
    """The suite needs hosts that share its temporary folder and its process ids. The project is elsewhere."""

    @pytest.fixture(scope="class")
    @staticmethod
    def backend(machines, tmp_path_factory):
        project = tmp_path_factory.mktemp("project")
        for name in "ada", "bee":
            machines[name].boot([project], own_pids=False)
        with contextlib.chdir(project):
            yield BOTH

    @pytest.fixture
    def executor_options(self):
        return {"workers": 1}


class TestFiles:
    @pytest.fixture(scope="class")
    @staticmethod
    def shared(hosts, tmp_path_factory):
        project = tmp_path_factory.mktemp("it's a $project")
        write_script(project, "#!/bin/sh\necho ran $1", "bin/tool").chmod(0o755)
        with contextlib.chdir(project), farcall.Executor(BOTH, workers=1, files=["bin"], progress=False) as ex:
            await_workers(ex, 2)
            yield ex, project

    @pytest.fixture
    def ex(self, shared):
        ex, project = shared
        yield ex
        for path in set(project.iterdir()) - {project / "bin"}:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def test_a_task_has_what_it_names_and_what_is_listed_before_it_looks(self, ex):
        names = "case/a b.txt", "case/.zarray", "case/.env", "case/id_rsa", "one.txt", "other.txt"
        for name in names:
            write_script(".", name, name)
        Path("case/empty").mkdir()

        def look(settings):
            said = subprocess.check_output(["bin/tool", settings["one"].read_text()], text=True)
            return said, farcall.locate("bin/tool").samefile("bin/tool"), os.getcwdb()  # A text is translated.

        said, is_located, copy = ex.submit(look, {"one": Path("one.txt"), "all": [Path("case")]}).result()
        assert (said, is_located) == ("ran one.txt\n", True)
        copy = Path(os.fsdecode(copy))
        found = sorted(str(path.relative_to(copy)) for path in copy.rglob("*"))
        assert found == ["bin", "bin/tool", "case", "case/.zarray", "case/a b.txt", "case/empty", "one.txt"]
        with pytest.raises(farcall.FarcallError, match="id_rsa is not sent"):
            ex.submit(Path.read_text, Path("case/id_rsa")).result()

    def test_a_missing_file_says_how_to_have_it_sent(self, ex, tmp_path):
        (tmp_path / "data.txt").write_text("here")
        error = ex.submit(Path.read_text, tmp_path / "data.txt").exception()
        assert isinstance(error, FileNotFoundError) and "put it or a link to it there" in error.__notes__[0]
        Path("data.txt").symlink_to(tmp_path / "data.txt")
        assert ex.submit(Path.read_text, Path("data.txt")).result() == "here"

    def test_a_whole_path_of_the_clients_in_a_text_is_refused(self, ex):
        write_script(".", "", "in/a")
        for function, name in (os.path.exists, "in/a"), (glob.glob, "in/*"):
            with pytest.raises(farcall.FarcallError, match=r"/in.*is a path on the client"):
                ex.submit(function, os.path.abspath(name)).result()
        assert ex.submit(os.path.exists, Path("in/a").absolute()).result()

    @pytest.mark.parametrize("line", SHELL_LINES)
    def test_a_program_does_what_it_does_at_home_with_files_that_nobody_named(self, ex, tmp_path, line):
        check_as_at_home(ex, tmp_path, lambda: subprocess.check_output(line, shell=True))

    def test_compiled_code_adds_to_a_file_that_nobody_named(self, ex):
        import h5py

        def add(name, mode):
            with h5py.File("all.h5", mode) as file:
                file[name] = 1
                return sorted(file)

        add("home", "w")
        assert ex.submit(add, "host", "a").result() == ["home", "host"]
        assert add("again", "a") == ["again", "home", "host"]
        assert ex.submit(add, "anew", "w").result() == ["anew"]

    def test_a_file_that_is_only_looked_at_added_to_or_replaced_does_not_cross(self, ex):
        Path("large").write_bytes(os.urandom(5_000_000))
        before = bytes_through_ssh()
        line = "stat -c %s *e; echo more >> large"
        assert ex.submit(subprocess.check_output, line, shell=True).result() == b"5000000\n"
        assert Path("large").stat().st_size == 5_000_005
        ex.submit(subprocess.check_call, "test -f large && echo new > large", shell=True).result()
        assert Path("large").read_text() == "new\n" and bytes_through_ssh() - before < 1_000_000

    @pytest.mark.parametrize("name", [".netrc", ".git/config", "id_rsa", "given/.env"])
    def test_a_file_that_may_not_go_is_refused_by_name_and_stays_as_it_is(self, ex, name):
        def load_or_make(_):
            subprocess.call(f"cat {name} || echo default > {name}", shell=True)

        write_script(".", "secret", name)
        with pytest.raises(farcall.FarcallError, match=f"{name},? (which )?is not sent"):
            ex.submit(load_or_make, Path("given")).result()
        assert Path(name).read_text() == "secret"
        if name != "id_rsa":
            assert ex.submit(Path.read_text, Path(name)).result() == "secret"

    def test_a_hidden_file_of_a_folder_comes_when_it_is_opened(self, ex):
        write_script(".", "*.o", "template/.gitignore")
        ex.submit(shutil.copytree, "template", "copy").result()
        assert Path("copy/.gitignore").read_text() == "*.o"

    def test_a_task_that_cannot_be_traced_runs_and_never_replaces_a_file_unseen(self, ex):
        def untraced(line, *named):
            command = ["strace", "-o", "/dev/null", "sh", "-c", f"f=../lo; {line} ${{f}}g"]
            return subprocess.check_output(command, cwd="run")

        Path("log").write_text("home\n")
        write_script(".", "text", "run/deep/input")
        assert ex.submit(untraced, "cat */*; :").result() == b"text"
        with pytest.raises(farcall.FarcallError, match=r"log: it exists here.*pathlib.Path"):
            ex.submit(untraced, "echo host >>").result()
        assert Path("log").read_text() == "home\n"
        ex.submit(untraced, "echo host >>", Path("log")).result()
        assert Path("log").read_text() == "home\nhost\n"

    @pytest.mark.parametrize("is_traced", [True, False])
    def test_python_does_what_it_does_at_home_with_files_that_nobody_named(self, ex, tmp_path, is_traced):
        def use():
            found = os.path.exists("in/a"), Path("in/b").is_file(), os.path.getsize("link"), sorted(glob.glob("*/*/*"))
            with open("log", "a") as file:
                print(file.tell(), Path("in/a").read_text(), file=file)
            os.makedirs("in/deep", exist_ok=True)
            with open("in/b", "a") as file:
                file.truncate(0)
                file.write("longer than it was before")
            before = os.stat("script")
            Path("script").write_text("#" * before.st_size)
            os.utime("script", ns=(before.st_atime_ns, before.st_mtime_ns))
            shutil.rmtree("in/deep")
            return found

        def use_untraced():
            subprocess.check_call(["strace", "-o", "/dev/null", "true"])
            return use()

        check_as_at_home(ex, tmp_path, use if is_traced else use_untraced)

    def test_no_placeholder_is_left_for_a_program_that_is_not_watched(self, ex):
        def read_elsewhere():
            os.listdir("in")
            subprocess.call(["ssh", "-V"])
            return os.path.abspath(b"in/a")

        write_script(".", "content", "in/a")
        assert Path(os.fsdecode(ex.submit(read_elsewhere).result())).read_text() == "content"

    def test_a_file_is_as_it_is_at_home_now(self, ex):
        for text in "one", "two", "six":
            Path("data").write_text(text)
            assert set(on_each_host(ex, Path.read_text, Path("data")).values()) == {text}
        ex.submit(Path.write_text, Path("data"), "ten").result()
        assert on_each_host(ex, Path.read_text, Path("data")) == {"ada": "ten", "bee": "ten"}
        Path("data").unlink()
        assert on_each_host(ex, Path.exists, Path("data")) == {"ada": False, "bee": False}

    def test_whole_paths_lead_into_the_copy_and_back_and_others_are_the_hosts(self, ex, hosts, tmp_path):
        source, folder = Path("in.txt").absolute(), Path("out").absolute()
        source.write_text("text")

        def copy(source):
            folder.mkdir()
            return shutil.copyfile(source, folder / "copy.txt").resolve()

        assert ex.submit(copy, source).result() == folder / "copy.txt"
        assert (folder / "copy.txt").read_text() == "text"
        (alias := tmp_path / Path.cwd().name).symlink_to(Path.cwd())
        assert ex.submit(Path.read_text, alias / "in.txt").result() == "text"
        assert on_each_host(ex, Path.exists, hosts["ada"].home / ".cache") == {"ada": True, "bee": False}

    def test_outputs_reach_dependents_by_any_kind_of_dependency(self, ex):
        def write(n):
            time.sleep(0.05)
            os.makedirs("out", exist_ok=True)
            Path(f"out/{n}").write_text(str(n))
            return n

        def read(n):
            time.sleep(0.05)
            return int(Path(f"out/{n}").read_text())

        rows = ex.array(write, range(12))
        assert all(Path(f"out/{n}").read_text() == str(n) for n in rows.results())
        assert list(ex.array(read, rows[[*range(11, -1, -1)]]).results()) == [*range(11, -1, -1)]
        assert list(ex.options(after=rows).map(read, range(12))) == [*range(12)]
        assert ex.submit(lambda some: sum(map(read, some)), rows[2:5]).result() == 9
        one = ex.submit(write, 20)
        assert [f.result() for f in [ex.options(after=one).submit(read, 20) for _ in range(6)]] == [20] * 6

    def test_no_result_is_seen_before_its_files_while_a_slow_task_holds_its_batch(self, ex):
        def write(n):
            time.sleep(2 if n == 60 else 0)
            Path(f"{n}.txt").touch()
            return n

        assert all(Path(f"{n}.txt").exists() for n in ex.map(write, range(70), ordered=False))

    def test_every_kind_of_change_comes_home_also_from_a_task_that_raises(self, ex):
        for name in "gone", "old", "becomes a folder", "sub/deep", "sub/.unseen":
            write_script("run", name, name)

        def change(run):
            (run / "gone").unlink()
            (run / "old").rename(run / "new")
            (run / "new").chmod(0o755)
            (run / "becomes a folder").unlink()
            (run / "becomes a folder").mkdir()
            shutil.rmtree(run / "sub")
            (run / "link").symlink_to("new")
            raise ValueError

        assert isinstance(ex.submit(change, Path("run")).exception(), ValueError)
        found = sorted(str(path.relative_to("run")) for path in Path("run").rglob("*"))
        assert found == ["becomes a folder", "link", "new"]
        assert Path("run/link").read_text() == "old" and os.access("run/new", os.X_OK)
        assert Path("run/becomes a folder").is_dir()

    def test_nothing_is_written_outside_the_project(self, ex, tmp_path, caplog):
        error = ex.submit(lambda: [Path(name).touch() for name in ("kept", "../stray", "done")]).exception()
        assert "../stray: it is outside the project's folder" in str(error)
        assert not Path("../stray").exists() and Path("kept").exists() and not Path("done").exists()
        ex.submit(os.symlink, str(tmp_path), "door").result()
        assert "door stays on its host" in caplog.text and not os.path.lexists("door")

    @pytest.mark.parametrize(
        "line",
        [
            "echo > far/new",
            "echo > far/in",
            "echo >> far/in",
            "rm far/in",
            "mkdir far/new",
            "ln -s in far/new",
            "mv far/in moved",
            "echo > file",
            "echo >> file",
            "echo > dangling",
        ],
    )
    def test_the_projects_own_links_are_read_through_and_not_written_through(self, ex, tmp_path, line):
        (tmp_path / "in").write_text("far")
        for name, target in ("far", ""), ("file", "in"), ("dangling", "new"):
            Path(name).symlink_to(tmp_path / target)
        assert ex.submit(subprocess.check_output, ["cat", "far/in", "file"]).result() == b"farfar"
        with pytest.raises(farcall.FarcallError, match="outside the project's folder"):
            ex.submit(subprocess.check_call, line, shell=True).result()
        assert contents_of(tmp_path) == {"in": (b"far", False)}

    def test_a_task_whose_files_cannot_come_home_fails_alone(self, ex):
        def write(n):
            Path("../stray" if n == 150 else f"{n}.txt").touch()
            with open("log", "a") as file:
                print(n, file=file)

        results = ex.options(return_exceptions=True).map(write, range(200))
        assert [n for n, result in enumerate(results) if result] == [150]
        assert len(glob.glob("*.txt")) == 199

    def test_what_lies_above_the_project_is_seen_and_refused_by_name(self, ex):
        write_script("..", "text", "beside/shared.txt")
        assert ex.submit(glob.glob, "../beside/*.txt").result() == ["../beside/shared.txt"]
        with pytest.raises(
            farcall.FarcallError, match=r"shared.txt, which is outside the project's folder.*Put a link"
        ):
            ex.submit(subprocess.call, ["cat", "../beside/shared.txt"]).result()

    def test_texts_in_results_and_errors_do_not_name_the_copy(self, ex):
        whole = os.path.abspath("out")
        assert ex.submit(os.path.abspath, "out").result() == whole
        assert ex.submit(lambda: [os.path.abspath("out")]).result() == [whole]
        many = ex.submit(lambda: {"all": [f"see {os.path.abspath('out')}"] * 2, "more": bytes(200_000)}).result()
        assert many == {"all": [f"see {whole}"] * 2, "more": bytes(200_000)}
        assert ex.submit(Path.read_text, Path(whole)).exception().filename == whole

    def test_only_one_task_makes_a_folder(self, ex):
        def take_the_next():
            for number in itertools.count():
                with contextlib.suppress(FileExistsError):
                    os.mkdir(f"run{number}")
                    time.sleep(0.3)
                    return number

        assert sorted(future.result() for future in [ex.submit(take_the_next) for _ in range(4)]) == [0, 1, 2, 3]
        lost = ex.submit(lambda: (os.mkdir("unfinished"), time.sleep(600)))
        wait_until(Path("unfinished").exists)
        farcall.cancel(lost)
        wait_until(lambda: not Path("unfinished").exists())

    @pytest.mark.parametrize(
        ("line", "by_a_task", "words"),
        [
            ("n=$(cat n); GATE; echo $((n + 1)) > n", True, "has changed since the task was sent it"),
            ("test -e new || GATE; echo $$ > new", True, "did not find it"),
            ("test -e new || { GATE; echo header >> new; }; echo row >> new", True, "might get a second header"),
            ("test -s none || { GATE; echo header >> none; }; echo row >> none", True, "might get a second header"),
            ("echo $$ > n; GATE", False, "written here while the task ran"),
        ],
    )
    def test_a_task_undoes_no_change_that_was_made_while_it_ran(self, ex, line, by_a_task, words):
        Path("n").write_text("0")
        Path("none").touch()
        with tempfile.TemporaryDirectory(dir="/tmp") as seen_by_all:
            gate = f"{{ touch {seen_by_all}/gate; while [ -d {seen_by_all} ]; do sleep 0.02; done; }}"
            slow = ex.submit(os.system, line.replace("GATE", gate))
            wait_until(lambda: os.listdir(seen_by_all))
            other = line.replace("GATE", "true")
            ex.submit(os.system, other).result() if by_a_task else os.system(other)
            expected = contents_of(".")
        assert words in str(slow.exception()) and contents_of(".") == expected

    def test_a_file_that_the_script_has_open_is_not_replaced_under_it(self, ex):
        with open("notes", "w"):
            assert "your script has it open" in str(ex.submit(Path.write_text, Path("notes"), "new").exception())
            ex.submit(os.system, "echo line >> notes").result()
        assert Path("notes").read_text() == "line\n"

    def test_a_file_that_stays_open_over_a_checkpoint_comes_home_whole(self, ex):
        def simulate():
            with open("trace", "x", buffering=1) as file:
                print(1, file=file)
                time.sleep(1.2)
                farcall.checkpoint(1)
                print(2, file=file)

        ex.submit(simulate).result()
        assert Path("trace").read_text() == "1\n2\n"

    def test_lines_that_tasks_append_all_arrive(self, ex):
        def note(n, *named):
            time.sleep(0.05)
            with open("log", "a") as file:
                print(n, file=file)

        Path("log").write_text("-1\n")
        list(ex.map(note, range(10)))
        list(ex.map(note, range(10, 20), [Path("log")] * 10))
        assert sorted(map(int, Path("log").read_text().split())) == [*range(-1, 20)]
        ex.submit(lambda: (Path("log").unlink(missing_ok=True), note(7))).result()
        assert Path("log").read_text() == "7\n"

    @pytest.mark.parametrize(("call", "options"), [("flock", {}), ("lockf", {}), ("flock", {"concurrency": 4})])
    def test_a_lock_holds_between_hosts(self, ex, call, options):
        def count():
            with open("lock", "w") as lock:
                getattr(fcntl, call)(lock, fcntl.LOCK_EX)
                number = int(Path("count").read_text()) + 1
                time.sleep(0.3)
                Path("count").write_text(str(number))
            return number

        Path("count").write_text("0")
        submit = ex.options(**options).submit
        assert sorted(future.result(60) for future in [submit(count) for _ in range(4)]) == [1, 2, 3, 4]
        assert set(on_each_host(ex, os.system, "flock lock true").values()) == {0}

    def test_a_lock_ends_with_a_task_that_is_lost(self, ex):
        lost = ex.submit(os.system, "flock lock sh -c 'mkdir held; sleep 600'")
        wait_until(Path("held").exists)
        waiting = ex.submit(os.system, "flock lock true")
        farcall.cancel(lost)
        assert waiting.result(60) == 0

    def test_an_update_never_undoes_another(self, ex):
        def insert(gate=None):
            with contextlib.closing(sqlite3.connect("rows.db")) as database, database:
                database.execute("insert into rows values (?)", [bool(gate)])
            if gate:
                os.mkdir(gate)
                while os.path.exists(gate):
                    time.sleep(0.01)

        with contextlib.closing(sqlite3.connect("rows.db")) as database:
            database.execute("create table rows(n)")
        with tempfile.TemporaryDirectory(dir="/tmp") as seen_by_all:
            slow = ex.submit(insert, gate := f"{seen_by_all}/gate")
            wait_until(lambda: os.path.exists(gate))
            ex.submit(insert).result()
        assert "has changed since the task was sent it" in str(slow.exception())
        with contextlib.closing(sqlite3.connect("rows.db")) as database:
            assert database.execute("select n from rows").fetchall() == [(0,)]

    def test_a_checkpoint_brings_the_tasks_files_with_it(self, ex):
        def simulate():
            if farcall.restore():
                return Path("state").read_text()
            Path("state").write_text("half")
            time.sleep(1.2)
            farcall.checkpoint(1)
            os._exit(1)

        assert ex.submit(simulate).result() == "half"

    def test_a_task_that_moves_keeps_the_rows_that_it_had_not_flushed(self, ex):
        def simulate():
            with open("trace", "a") as trace:
                for step in range(farcall.restore(0), 4):
                    print(step, file=trace)
                    if step == 1:
                        os.kill(os.getpid(), signal.SIGTERM)
                    farcall.checkpoint(step + 1)

        ex.submit(simulate).result()
        assert Path("trace").read_text() == "0\n1\n2\n3\n"

    @pytest.mark.large
    def test_a_crash_leaves_no_more_rows_ahead_of_the_checkpoint_than_at_home(self, ex, tmp_path):
        def simulate(name, cuts):
            step, size = farcall.restore((0, 0))
            is_first = not step
            with open(name, "a") as trace:
                if cuts:
                    trace.truncate(size)
                while step < 4:
                    print(step, file=trace, flush=True)
                    if is_first and step == 2:
                        os._exit(1)
                    step += 1
                    time.sleep(1.5 if is_first and step == 2 else 0)
                    farcall.checkpoint((step, trace.tell()))
            return Path(name).read_text().split()

        with farcall.Executor(workers=1, progress=False) as local:
            assert local.submit(simulate, "local", False).result() == list("01223")
            assert local.submit(simulate, "local cut", True).result() == list("0123")
        assert ex.submit(simulate, "host", False).result() == list("0123")
        assert ex.submit(simulate, "host cut", True).result() == list("0123")
        assert Path("host").read_text() == Path("host cut").read_text() == "0\n1\n2\n3\n"

    def test_a_worker_has_the_name_of_its_host(self, ex):
        assert {worker.name for worker in ex._run.engine.workers} == {"ada", "root@bee"}
        error = ex.submit(os._exit, 1).exception()
        assert re.search(r"\b(ada|root@bee)\b", str(error)) and "inproc" not in str(error)

    def test_equal_content_crosses_once_for_each_host(self, ex):
        size = 5_000_000
        Path("a").write_bytes(os.urandom(size))
        shutil.copy("a", "b")
        before = bytes_through_ssh()
        for name in "aab":
            assert set(on_each_host(ex, os.path.getsize, Path(name)).values()) == {size}
        ex.submit(shutil.copy, Path("a"), "c").result()
        assert 2 * size < bytes_through_ssh() - before < 2.5 * size
        assert Path("c").read_bytes() == Path("a").read_bytes()

    def test_equal_outputs_come_home_once(self, ex):
        def received():
            return sum(
                child.io_counters().write_chars for child in psutil.Process().children() if child.name() == "ssh"
            )

        before = received()
        ex.submit(subprocess.check_call, "head -c 5000001 /dev/urandom | tee a b > c", shell=True).result()
        assert received() - before < 7_000_000
        assert Path("a").read_bytes() == Path("b").read_bytes() == Path("c").read_bytes() != b""


def test_a_host_drops_the_oldest_content_when_it_takes_more_room_than_is_free(tmp_path, monkeypatch):
    from farcall.remote.servers.contents import ContentStore
    from farcall.remote.servers.versions import read_version

    crossed = []
    store = ContentStore(str(tmp_path / "kept"), lambda path, write: crossed.append(path) or read_version(path, write))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=250))
    paths = {name: str(write_script(tmp_path, name * 100, name)) for name in "abc"}
    for number, name in enumerate("abacab"):
        store.place(paths[name], read_version(paths[name]), str(tmp_path / str(number)))
        assert (tmp_path / str(number)).read_text() == name * 100
    store.transfers.end()
    assert crossed == [paths[name] for name in "abcb"]


def test_of_two_copies_that_wait_for_each_others_locks_one_is_refused():
    from farcall.remote.servers.locks import CopyLocks

    locks = CopyLocks()
    assert locks.take("one", "a") and locks.take("two", "b") and not locks.take("one", "b")
    with pytest.raises(farcall.FarcallError, match="in the same order"):
        locks.take("two", "a")
    locks.release("two")
    assert locks.take("one", "b")


def test_no_file_of_a_batch_lands_before_all_have_arrived_and_no_draft_stays(tmp_path):
    source = """
        import os, sys, time
        from farcall.remote.servers.arrivals import CopyChanges, FileChange, WritableHome
        from farcall.remote.servers.versions import FileVersion

        def read(path, start, write):
            write(b"new")
            if path.endswith("field") and sys.argv[1] == "killed":
                time.sleep(0.3)
                os._exit(0)
            return FileVersion((3, 1, 1, None), path, 0o644)

        written = {os.path.abspath(name): FileChange(FileVersion((3, 1, 1, None))) for name in ("field", "DONE")}
        WritableHome(os.getcwd()).apply(CopyChanges([], written, [], dict.fromkeys(written, {0})), read)
    """
    script, project = write_script(tmp_path, source), tmp_path / "project"
    project.mkdir()
    run_python(script, "killed", cwd=project)
    assert {name[0] for name in os.listdir(project)} == {"."}
    run_python(script, "whole", cwd=project)
    assert sorted(os.listdir(project)) == ["DONE", "field"]


class TestHosts:
    def test_one_login_each_no_port_and_nothing_left(self, hosts, tmp_path, monkeypatch):
        def ports():
            return {line.laddr for line in psutil.net_connections() if line.status in ("LISTEN", "NONE")}

        def logs_until_the_end(settings):
            assert subprocess.check_output(["cat", settings]) == b"hidden"
            logging.basicConfig(filename=f"{socket.gethostname()}.log", force=True)

        monkeypatch.chdir(tmp_path)
        before, logins = ports(), [hosts[name].logins() for name in ("ada", "bee")]
        set_up = {"initializer": logs_until_the_end, "initargs": [write_script(tmp_path, "hidden", ".settings")]}
        with farcall.Executor(BOTH, workers=1, progress=False, **set_up) as ex:
            await_workers(ex, 2)
            assert [worker.slots for worker in ex._run.engine.workers] == [1, 1]
            for _ in range(2):
                on_each_host(ex, lambda: logging.root.handlers[0].stream.write("unflushed\n"))
            ex.submit(lambda: subprocess.Popen(["sleep", "600"], start_new_session=True).pid).result()
            assert ports() == before
            assert hosts["ada"].stored()[0].stat().st_mode & 0o077 == 0
        assert (tmp_path / "ada.log").read_text().count("unflushed") >= 2
        for name, count in zip(("ada", "bee"), logins, strict=True):
            assert (hosts[name].logins(), hosts[name].stored()) == (count + 1, [])
        wait_until(lambda: not hosts["ada"].processes() and not hosts["bee"].processes())

    def test_nothing_runs_there_after_a_killed_client(self, hosts, tmp_path):
        source = """
            import subprocess, farcall
            farcall.Executor("ssh://ada").submit(subprocess.call, "echo started; sleep 600", shell=True).result()
        """
        command = [sys.executable, "-u", write_script(tmp_path, source)]
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as client:
            read_until(client.stdout, "started")
            client.send_signal(signal.SIGKILL)
        wait_until(lambda: not hosts["ada"].processes() and not hosts["ada"].stored())

    def test_a_build_ends_with_its_client(self, hosts, tmp_path):
        cee, cache = hosts["cee"], hosts["cee"].home / ".cache"
        cache.rename(built := cache.with_name("built"))
        write_script(cee.home, "#!/bin/sh\ntouch ~/installs; exec sleep 600", "bin/uv").chmod(0o755)
        cee.boot([tmp_path], variables=f"PATH={cee.home}/bin:{os.environ['PATH']}")
        command = [sys.executable, "-c", "import farcall; farcall.Executor('ssh://cee')"]
        with subprocess.Popen(command, cwd=tmp_path) as client:
            try:
                wait_until((cee.home / "installs").exists, 60)
            finally:
                client.kill()
        wait_until(lambda: not cee.processes())
        cee.kill()
        shutil.rmtree(cache)
        built.rename(cache)

    def test_a_host_comes_late_is_killed_and_comes_back(self, hosts, tmp_path, monkeypatch, caplog):
        def make(n):
            time.sleep(0.2)
            Path(f"{n}.out").write_text(str(n))
            return socket.gethostname(), os.urandom(2 << 20)

        monkeypatch.chdir(tmp_path)
        bee = hosts["bee"]
        bee.kill()
        with farcall.Executor("ssh://ada, bee, nowhere", workers=1, progress=False) as ex:
            assert ex.submit(socket.gethostname).result() == "ada"
            bee.boot([tmp_path])
            await_workers(ex, 2)
            early = [ex.submit(make, n) for n in range(6)]
            farcall.wait(early)
            running = ex.array(make, range(6, 30))
            running[3].result()
            bee.kill()
            await_workers(ex, 1)
            assert len(bee.stored()) == 1
            bee.boot([tmp_path])
            assert {name for name, _ in (future.result() for future in early)} == {"ada", "bee"}
            assert len(list(running.results())) == 24
            await_workers(ex, 2)
            assert on_each_host(ex, Path.read_text, Path("29.out")) == {"ada": "29", "bee": "29"}
            assert len(bee.stored()) == 1
        assert sorted(int(path.read_text()) for path in tmp_path.glob("*.out")) == [*range(30)]
        assert len(re.findall("nowhere cannot be used.*Connection refused", caplog.text)) == 1
        assert (caplog.text.count("bee cannot be used"), caplog.text.count("bee has joined")) == (2, 2)

    @pytest.mark.large
    def test_tasks_wait_while_every_host_is_lost_and_go_on_from_their_checkpoints(self, hosts, tmp_path, monkeypatch):
        def simulate():
            if farcall.restore():
                return Path("state").read_text()
            for _ in range(600):
                Path("state").write_text("half")
                farcall.checkpoint(1)
                time.sleep(0.1)

        monkeypatch.chdir(tmp_path)
        with farcall.Executor("ssh://ada", workers=1, progress=False) as ex:
            running = ex.submit(simulate)
            # The first checkpoint has followed its files home by the time that they have come twice more.
            times = set()
            wait_until(lambda: os.path.exists("state"), 60)
            wait_until(lambda: times.add(os.stat("state").st_mtime_ns) or len(times) > 2, 60)
            hosts["ada"].kill()
            await_workers(ex, 0)
            waiting = ex.submit(socket.gethostname)
            hosts["ada"].boot([tmp_path])
            assert (running.result(), waiting.result()) == ("half", "ada")

    @pytest.mark.large
    def test_the_tasks_of_a_silent_host_go_on_elsewhere(self, hosts, tmp_path, monkeypatch):
        def freeze(gate):
            if socket.gethostname() == "bee":
                gate.mkdir()
                time.sleep(600)
            return socket.gethostname()

        monkeypatch.chdir(tmp_path)
        gate = hosts["bee"].home / "gate"
        with farcall.Executor(BOTH, workers=1, progress=False) as ex:
            await_workers(ex, 2)
            futures = []
            wait_until(lambda: futures.extend(ex.submit(freeze, gate) for _ in range(2)) or gate.exists())
            for process in hosts["bee"].processes():
                process.suspend()
            assert {future.result(90) for future in futures} == {"ada"}
            hosts["bee"].boot([tmp_path])

    def test_each_host_offers_its_own_totals(self, hosts, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        hosts["cee"].boot([tmp_path], cpus=1, variables="CUDA_VISIBLE_DEVICES=3,5")
        with farcall.Executor("ssh://ada,cee", progress=False) as ex:
            await_workers(ex, 2)
            assert [worker.slots for worker in ex._run.engine.workers] == [len(os.sched_getaffinity(0)), 1]
            found = ex.options(resources={"GPU": 2}).submit(
                lambda: (socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"])
            )
            assert found.result() == ("cee", "3,5")
        hosts["cee"].kill()

    @pytest.mark.large
    def test_the_guide_to_long_searches(self, hosts, tmp_path):
        guide = (ROOT / "docs" / "guides" / "search.md").read_text()
        write_script(tmp_path, re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], "search.py")
        command = re.search(r"^farcall run .*ssh://.*", guide, re.MULTILINE)[0].replace("me@", "root@")
        run_python("-m", *command.split(), cwd=tmp_path)
        wait_until(lambda: "found with seed" in (tmp_path / "search.farcall.log").read_text(), 120)
        wait_until(lambda: not hosts["ada"].processes() and not hosts["bee"].processes(), 60)

    @pytest.mark.parametrize(
        ("url", "words"),
        [
            ("ssh://nowhere", "no host can be used. nowhere: .*Connection refused"),
            ("ssh", "names no host"),
            ("ssh://ada:22", "ports and options go in"),
            ("ssh://-oProxyCommand=x", "is not a host"),
        ],
    )
    def test_hosts_that_cannot_be_used_are_refused(self, machines, url, words):
        with pytest.raises(farcall.BackendError, match=words):
            farcall.Executor(url)

    def test_a_site_in_a_list_with_this_machine_and_a_file_of_any_size(self, hosts, tmp_path):
        write_script(tmp_path, '[lab]\nbackend = "ssh://ada"\nresources = { licence = 1 }', "farcall.toml")
        source = f"""
            import os, pathlib, socket, farcall

            def grow(path):
                with open("large", "rb") as source, open(path, "wb") as file:
                    file.write(b"+")
                    while part := source.read(1 << 20):
                        file.write(part)
                agent = open(f"/proc/{{os.getppid()}}/status").read()
                return socket.gethostname(), int(agent.split("VmHWM:")[1].split()[0]) * 1024

            with open("large", "wb") as file:
                file.truncate(300_000_000)
            with farcall.Executor(["local", "lab"], files=["large"]) as ex:
                there = ex.options(resources={{"licence": 1}}).submit(grow, pathlib.Path("larger"))
                print((*there.result(), ex.submit(lambda _: os.path.getsize("larger"), there).result(), {PEAK_BYTES}))
        """
        host, hosts_peak, size, clients_peak = ast.literal_eval(run_script(tmp_path, source).stdout)
        assert (host, size) == ("ada", 300_000_001) and max(hosts_peak, clients_peak) < 200_000_000

    def test_a_file_that_stays_mapped_comes_home_after_each_task(self, hosts, tmp_path, monkeypatch):
        def open_map():
            with open("array", "r+b") as file:
                return mmap.mmap(file.fileno(), 0)

        monkeypatch.chdir(tmp_path)
        Path("array").write_bytes(bytes(3))
        with farcall.Executor("ssh://ada", workers=1, progress=False) as ex:
            array = farcall.per_worker(open_map)
            for n in range(3):
                ex.submit(lambda array, n: array.__setitem__(n, n + 1), array, n).result()
                assert Path("array").read_bytes()[n] == n + 1


class TestShapes:
    """Ranks share one copy of the project, and so do the concurrent tasks of a process."""

    @pytest.mark.large
    def test_ranks_see_each_others_files_and_all_come_home(self, hosts, tmp_path):
        source = """
            import os, time, farcall
            from pathlib import Path

            def solve(deck):
                print("ran")
                rank = int(os.environ["RANK"])
                Path(f"draft{rank}").write_text(deck.read_text() + Path(f"extra{rank}").read_text())
                os.rename(f"draft{rank}", f"part{rank}")
                while not os.path.exists(f"part{1 - rank}"):
                    time.sleep(0.01)
                return Path(f"part{1 - rank}").read_text(), Path(f"part{rank}").resolve()

            with farcall.Executor("ssh://ada", workers=2, journal="run.farcall") as ex:
                task = ex.options(ranks=2).submit(solve, Path("deck"))
                print([(seen, own.read_text()) for seen, own in task.result()])
        """

        def run():
            printed = run_script(tmp_path, source).stdout
            return "ran" in printed, ast.literal_eval(printed.splitlines()[-1])

        for name, text in {"deck": "d", "extra0": "0", "extra1": "1"}.items():
            (tmp_path / name).write_text(text)
        assert run() == (True, [("d1", "d0"), ("d0", "d1")])
        assert run() == (False, [("d1", "d0"), ("d0", "d1")])
        (tmp_path / "extra1").write_text("new")
        has_run, values = run()
        assert has_run and [own for _, own in values] == ["d0", "dnew"]

    @pytest.mark.large
    def test_a_lock_holds_when_another_rank_has_ended(self, hosts, tmp_path, monkeypatch):
        def count():
            if os.environ["RANK"] == "1":
                time.sleep(1)
                with open("lock", "w") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    number = int(Path("count").read_text()) + 1
                    time.sleep(2)
                    Path("count").write_text(str(number))

        monkeypatch.chdir(tmp_path)
        Path("count").write_text("0")
        with farcall.Executor("ssh://ada", workers=4, progress=False) as ex:
            for future in [ex.options(ranks=2).submit(count) for _ in range(2)]:
                future.result(120)
        assert Path("count").read_text() == "2"

    @pytest.mark.large
    def test_a_concurrent_task_finds_what_is_at_home_and_fails_for_its_own_files(self, hosts, tmp_path, monkeypatch):
        def read(name):
            return os.getpid(), Path(name).read_text() if os.path.exists(name) else None

        def stay():
            print(read("old"))
            while not os.path.exists("go"):
                time.sleep(0.02)
            return "stayed"

        monkeypatch.chdir(tmp_path)
        Path("old").write_text("1")
        with farcall.Executor("ssh://ada", workers=1, progress=False) as ex:
            limited = ex.options(concurrency=10)
            staying = limited.submit(stay)
            pid, text = limited.submit(read, "old").result(60)
            assert text == "1" and limited.submit(read, "new").result(60) == (pid, None)
            Path("new").write_text("2")
            assert limited.submit(read, "new").result(60) == (pid, "2")
            limited.submit(lambda: Path("made").write_text("3")).result(60)
            assert Path("made").read_text() == "3"
            Path("go").touch()
            limited.submit(int).result(60)  # The copy is looked at again for each task that comes.
            assert staying.result(60) == "stayed"

            Path("go").unlink()
            staying = limited.submit(stay)
            assert limited.submit(read, "old").result(60)[1] == "1"
            Path("old").write_text("edited")
            assert limited.submit(read, "old").result(60)[1] == "edited"
            farcall.cancel([staying])

            errors = limited.options(return_exceptions=True).map(
                lambda name: (time.sleep(0.2), Path(name).write_text("x"))[1], ["a", "../outside", "b"], timeout=60
            )
            assert [type(error) for error in errors] == [int, farcall.FarcallError, int]

    @pytest.mark.large
    def test_concurrent_tasks_write_side_by_side_and_are_reused(self, hosts, tmp_path):
        source = """
            import asyncio, os, farcall
            from pathlib import Path

            async def download(number):
                with open("log", "a") as log:
                    print(number, file=log)
                os.makedirs("out", exist_ok=True)
                with open(f"out/{number}.part", "w") as file:
                    for _ in range(3):
                        print(number, file=file, flush=True)
                        await asyncio.sleep(number % 5 / 50)
                os.rename(file.name, f"out/{number}")

            with farcall.Executor("ssh://ada,bee", workers=1, journal="run.farcall") as ex:
                list(ex.options(concurrency=20).map(download, range(60)))
        """
        for _ in range(2):
            run_script(tmp_path, source)
            assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(60))
        assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {
            str(number): f"{number}\n" * 3 for number in range(60)
        }


class TestJournal:
    def test_the_files_of_the_script_and_of_its_modules_lead_into_the_copy(self, hosts, tmp_path):
        module = """
            from pathlib import Path
            TOP = Path(__file__).resolve().parents[1]

            def save(text):
                (TOP / "lab" / "out").write_text(text + "".join(path.read_text() for path in TOP.glob("data/*")))
        """
        source = """
            import os, farcall, lab.saving

            def task():
                print("ran", os.path.getsize("in"), os.path.exists("data/a"))
                lab.saving.save(open(os.path.join(os.path.dirname(__file__), "in")).read())

            with farcall.Executor("ssh://ada", journal="run.farcall") as ex:
                ex.submit(task).result()
        """
        for name, text in {"lab/__init__.py": "", "lab/saving.py": module, "in": "1"}.items():
            write_script(tmp_path, text, name)
        for text, runs in ("2", 1), ("2", 0), ("3", 1):
            write_script(tmp_path, text, "data/a")
            assert run_script(tmp_path, source).stdout.count("ran") == runs
            assert (tmp_path / "lab" / "out").read_text() == f"1{text}"

    def test_a_library_stays_as_it_was_sent_unless_a_task_builds_it(self, hosts, tmp_path):
        module = """
            import ctypes, shutil
            from pathlib import Path
            LIBRARY = Path(__file__).parent / "libk.so"

            def call(*_):
                return ctypes.CDLL(LIBRARY).k()

            def build():
                shutil.copy(Path("3.so"), LIBRARY)

            def build_and_call():
                Path(shutil.copy(Path("4.so"), "draft")).rename(LIBRARY)
                return call()
        """
        source = """
            import shutil, farcall, lab

            with farcall.Executor("ssh://ada", journal="run.farcall") as ex:
                fresh = ex.options(fresh=True)
                print(fresh.submit(lab.call, "before").result())
                shutil.move("2.so", lab.LIBRARY)
                print(fresh.submit(lab.call, "after").result())
                print(fresh.submit(lab.call, fresh.submit(lab.build)).result())
                print(fresh.submit(lab.build_and_call).result())
        """
        write_script(tmp_path, module, "lab/__init__.py")
        for value, name in enumerate(["lab/libk.so", "2.so", "3.so", "4.so"], 1):
            command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
            subprocess.run(command, input=f"int k(void) {{ return {value}; }}", text=True, check=True)
        assert run_script(tmp_path, source).stdout.split() == ["1", "1", "3", "4"]

    def test_the_campaign_is_judged_at_home(self, hosts, tmp_path):
        folder = shutil.copytree(ROOT / "examples" / "campaign", tmp_path / "campaign")
        cases = ["medium", "thick", "thin"]

        def check(losses, backend="ssh://ada"):
            done = run_python("campaign.py", cwd=folder, env={"FARCALL_BACKEND": backend})
            assert ast.literal_eval(done.stdout.splitlines()[-1]) == dict(zip(cases, losses, strict=True))
            return [sorted(re.findall(rf"{verb} (\w+)", done.stdout)) for verb in ("solving", "analysing")]

        def edit(name, old, new):
            (folder / name).write_text((folder / name).read_text().replace(old, new))

        edit("campaign.py", "Executor(", 'Executor(files=["solver", "materials.inc"], ')
        assert check([80, 40, 160]) == [cases, cases]
        assert check([80, 40, 160]) == [[], []]
        edit("cases/thin.in", "0.1", "0.5")
        (folder / "out" / "thick.h5").unlink()
        assert check([80, 40, 32])[0] == ["thick", "thin"]
        assert check([80, 40, 32], "local") == [[], []]

    @pytest.mark.large
    def test_a_resumed_run_sends_what_reused_tasks_left_and_sees_edits(self, hosts, tmp_path):
        source = """
            import os, sys, farcall
            from pathlib import Path

            def join(folder):
                print("ran join")
                Path("joined").write_bytes(b"".join(path.read_bytes() for path in sorted(folder.iterdir())))

            def count(extra):
                print("ran count")
                return len(Path("joined").read_bytes()) + extra

            with farcall.Executor("ssh://ada", journal="run.farcall") as ex:
                print(ex.options(after=ex.submit(join, Path("in"))).submit(count, int(sys.argv[1])).result())
        """

        def run(extra):
            return re.findall(r"(?<=ran )\w+|^\d+$", run_script(tmp_path, source, extra).stdout, re.MULTILINE)

        write_script(tmp_path, "", "in/.hidden")
        (tmp_path / "in" / "large").write_bytes(bytes(30_000_000))
        (tmp_path / "in" / "link").symlink_to(write_script(tmp_path, "1", "one"))
        assert run(0) == ["join", "count", "30000001"]
        assert run(100) == ["count", "30000101"]
        (tmp_path / "in" / "link").unlink()
        (tmp_path / "in" / "link").symlink_to(write_script(tmp_path, "22", "two"))
        assert run(100) == ["join", "count", "30000102"]
