"""`farcall run --dry-run`. The property test in tests/journal/test_random_projects.py compares it with real runs."""

import re
import shutil

import pytest

from farcall import Executor

from support.commands import farcall, status_of
from support.forecasts import dry_run, state_of_files
from support.processes import ROOT, write_script

pytestmark = pytest.mark.slow

STUDY = """
    import pathlib, sys, time, farcall

    def solve(path):
        time.sleep(0.3 * (path.name == "1"))
        return path.read_text()

    def plot(n): return n + int(sys.argv[2])
    def fetch(): return 0
    def gather(values): return values

    with farcall.Executor(sys.argv[1], workers=1, journal="run.farcall") as ex:
        solved = ex.array(solve, sorted(pathlib.Path("in").iterdir()))
        ex.submit(gather, solved)
        ex.array(plot, range(2))
        ex.array(bytes, [2 << 20, *range(int(sys.argv[2]))])
        ex.options(reuse=False).submit(fetch)
        print("first", solved[0].result())
        try:
            print("second", solved[1].result())
        except BaseException:
            print("caught")
"""


def test_it_says_what_would_run_and_why_and_changes_nothing(tmp_path):
    script = write_script(tmp_path, STUDY)
    (tmp_path / "in").mkdir()
    for name in "012":
        (tmp_path / "in" / name).write_text(name)
    farcall("run", script, "local", 0, cwd=tmp_path)
    (tmp_path / "in" / "1").write_text("edited")
    before = state_of_files(tmp_path)

    found = dry_run(script, "slurm", 1, cwd=tmp_path, env={"PATH": ""})
    assert state_of_files(tmp_path) == before
    assert found.counts == {
        "solve": [3, 2, 1, 0],
        "gather": [1, 0, 1, 0],
        "plot": [2, 0, 2, 0],
        "bytes": [2, 1, 1, 0],
        "fetch": [1, 0, 1, 0],
        "all": [9, 3, 6, 0],
    }
    edited = "it has changed since the journal recorded it: sys.argv differs"
    assert found.reasons == {
        ("solve", 1): "in/1 has changed",
        ("gather", 0): "it depends on a task that would run",
        ("plot", 0): edited,
        ("plot", 1): edited,
        ("bytes", 1): "no result is recorded for it",
        ("fetch", 0): "it has reuse=False",
    }
    assert re.search(r"^solve .* (\d{3} ms|[\d.]+ s)$", found.text, re.MULTILINE)
    line = script.read_text().splitlines().index('        print("second", solved[1].result())') + 1
    assert "first 0" in found.text and f"Stopped at script.py, line {line}," in found.text
    assert "second" not in found.text and "caught" not in found.text


def test_what_only_a_worker_can_check_is_unknown(tmp_path):
    source = """
        import os, sys, farcall
        def mesh(): return os.getenv("MESH")
        options = {"backend": "slurm", "setup": ["module load solver"]} if sys.argv[1:] else {"workers": 1}
        farcall.Executor(journal="run.farcall", **options).submit(mesh).result()
    """
    script = write_script(tmp_path, source)
    farcall("run", script, cwd=tmp_path)
    found = dry_run(script, "on the cluster", cwd=tmp_path)
    assert found.counts == {"mesh": [1, 0, 0, 1]}
    assert found.reasons["mesh", 0].startswith("unknown: no worker could check MESH")


@pytest.mark.parametrize(
    ("body", "status", "ending"),
    [
        ("list(concurrent.futures.as_completed([ex.submit(abs, n) for n in range(3)]))", 0, "Stopped at script.py"),
        ("ex.array(abs, range(3))", 0, "come to its end"),
        ("with ex: ex.array(abs, range(3)); 1 / 0", 1, "raised an exception"),
    ],
)
def test_however_a_first_run_waits_no_journal_is_made(tmp_path, body, status, ending):
    script = write_script(tmp_path, f"import concurrent.futures, farcall\nex = farcall.Executor()\n{body}")
    found = dry_run("--journal", "new.farcall", script, cwd=tmp_path, status=status)
    assert found.counts == {"abs": [3, 0, 3, 0]} and ending in found.text
    assert list(tmp_path.iterdir()) == [script]


def test_a_journal_of_an_earlier_format_is_read_and_not_upgraded(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "journal" / "formats" / "format-2.zip", tmp_path)
    source = """
        import farcall
        with farcall.Executor(journal="run.farcall") as ex:
            print(ex.submit(bytes, 3 << 20).result().count(0))
    """
    script, before = write_script(tmp_path, source), state_of_files(tmp_path)
    text = dry_run(script, cwd=tmp_path).text
    assert text.startswith("3145728\n") and "No task would run.\n\nThe script has ended." in text
    assert state_of_files(tmp_path) == before


def test_what_a_dry_run_cannot_cover_is_refused(tmp_path):
    source = """
        import subprocess, sys, farcall
        subprocess.run([sys.executable, "-c", "import farcall; farcall.Executor().submit(open, 'ran', 'w')"])
        farcall.Executor(journal="run.farcall")
    """
    script = write_script(tmp_path, source)
    with Executor("local", workers=1, journal=tmp_path / "run.farcall"):
        said = farcall("run", "--dry-run", script, cwd=tmp_path, status=1).stderr
    assert "only the script's own process" in said and "in use by another run" in said
    assert not (tmp_path / "ran").exists()
    assert "without --on or --detach" in farcall("run", "--dry-run", "--detach", script, status=2).stderr


def test_it_names_a_task_that_failed_and_one_whose_file_another_would_write_again(tmp_path):
    source = """
        import pathlib, sys, time, farcall

        def mesh(size): pathlib.Path("mesh").write_text(size)
        def post(_): return pathlib.Path("mesh").read_text()

        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            ex.submit(mesh, sys.argv[1])
            ex.submit(post, ex.submit(abs, ex.submit(abs, 1).result()).result())
            ex.array(int, ["1", "x"])
    """
    script = write_script(tmp_path, source)
    farcall("run", script, 1, cwd=tmp_path)
    reasons = dry_run(script, 2, cwd=tmp_path).reasons
    assert reasons["post", 0] == "a task that would run may change mesh first"
    assert reasons["int", 1] == "it failed last time"


@pytest.mark.large
def test_a_new_case_does_not_count_against_those_that_only_move(tmp_path):
    source = """
        import pathlib, sys, farcall

        def deck(case):
            pathlib.Path(case).write_text(case)
            return pathlib.Path(case)
        def solve(path): return path.read_text()

        with farcall.Executor(workers=1, journal="run.farcall") as ex:
            ex.array(solve, ex.array(deck, list(sys.argv[1])))
    """
    script = write_script(tmp_path, source)
    farcall("run", script, "abc", cwd=tmp_path)
    found = dry_run(script, "zaybc", cwd=tmp_path)
    assert set(found.reasons) == {("deck", 0), ("deck", 2), ("solve", 0), ("solve", 2)}
    farcall("run", script, "zaybc", cwd=tmp_path)
    reused = [stage["reused"] for stage in status_of(tmp_path / "run.farcall")["stages"]]
    assert reused == [found.counts["deck"][1], found.counts["solve"][1]] == [3, 3]
    # The place of the new case has had an outdated result of one that is still there.
    (tmp_path / "c").unlink()
    farcall("run", script, "ca", cwd=tmp_path)
    assert set(dry_run(script, "caxwv", cwd=tmp_path).reasons) == {
        (name, number) for name in ("deck", "solve") for number in (2, 3, 4)
    }
