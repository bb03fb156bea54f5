"""`farcall keep`: the next run takes recorded results by their arguments, and the run after it by the normal rule."""

import shlex

import pytest

from support.commands import farcall
from support.processes import write_script
from support.resuming import Job

pytestmark = pytest.mark.slow

STUDY = """
    import dataclasses, functools

    @dataclasses.dataclass
    class Case:
        size: int
        def doubled(self): return self.size * 2

    def solve(case, scale=1): return ran("solve", case.size, scale) or (case.doubled() * scale, noise())
    def score(solved): return ran("score", solved[0]) or (solved, noise())
    def draw(): return ran("draw") or noise()
    def build(size): return ran("build") or Case(size)

    with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
        cases = [Case(int(size)) for size in sys.argv[1]]
        solved = ex.array(solve, cases)
        scaled = [ex.submit(functools.partial(solve, scale=scale), Case(1)) for scale in (10, 20)]
        futures = [*ex.array(score, solved), *(ex.submit(score, each) for each in scaled)]
        futures += [ex.submit(draw) for _ in range(2)]
        assert ex.submit(build, 1).result() == Case(1)
        print([future.result() for future in futures])
"""
EDITED = STUDY.replace(
    "self.size * 2", "self.size + self.size\n        def halved(self): return self.size / 2"
).replace('ran("draw")', 'ran("dr" + "aw"[:])')


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_results_and_dependents_outlast_an_edit_also_of_an_arguments_class(job):
    first = job.run(STUDY, "12").value
    farcall("keep", job.journal)
    kept = job.run(EDITED, "321")
    assert kept.ran == ["score 6", "solve 3 1"]
    assert kept.value[1:] == [first[1], first[0], *first[2:]]
    assert job.run(EDITED, "321") == (kept.value, [], "")
    # The old keys still hold their results, and dropping those loses nothing of the new ones.
    assert job.run(STUDY, "12") == (first, [], "")
    job.run(EDITED, "32")
    farcall("prune", job.journal)
    assert job.run(EDITED, "2") == (kept.value[1:2] + kept.value[3:], [], "")


def test_it_holds_for_the_named_stages_and_for_one_start_of_the_script(job):
    first = job.run(STUDY, "1").value
    assert "build, draw, score, solve" in farcall("keep", job.journal, "nothing", status=2).stderr
    farcall("keep", job.journal, "solve")
    kept = job.run(EDITED, "1")
    assert (kept.value[:3], kept.ran) == (first[:3], ["build", "draw", "draw"])
    wrong = job.run(EDITED.replace("self.size + self.size", "self.size * 3"), "1")
    assert wrong.value[0][0][0] == 3


FILES = """
    def read(name): return ran("read", name) or (open(name).read(), noise())
    with farcall.Executor(workers=1, journal="run.farcall", progress=False, env={"LEVEL": sys.argv[1]}) as ex:
        print([*ex.map(read, ["in.txt"] * int(sys.argv[2])), ex.submit(read, "in.txt").result()])
"""


def test_the_warnings_command_keeps_results_after_a_change_of_variables(job):
    (job.folder / "in.txt").write_text("a")
    job.run(FILES, 1, 1)
    rerun = job.run(FILES, 2, 1)
    command = shlex.split(rerun.stderr.split("`")[1])
    assert command[:2] == ["farcall", "keep"]
    farcall(*command[1:])
    assert job.run(FILES, 3, 1) == (rerun.value, [], "")


def test_results_outlast_a_changed_file_and_no_two_calls_get_the_same_one(job):
    (job.folder / "in.txt").write_text("a")
    first = job.run(FILES, 1, 2).value
    (job.folder / "in.txt").write_text("a # a comment")
    farcall("keep", job.journal)
    assert job.run(FILES, 1, 2) == (first, [], "")
    assert job.run(FILES, 1, 2) == (first, [], "")
    unchecked = FILES.replace("ex.map", "ex.options(check_files=False).map")
    more = job.run(unchecked, 1, 4).value[:4]
    assert more[:2] == first[:2] and len(set(more)) == 4


def test_results_that_only_a_global_tells_apart_are_not_guessed(job):
    source = """
        def scaled(x): return ran(SCALE) or x * SCALE
        results = []
        for SCALE in map(int, sys.argv[1]):
            with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
                results.append(ex.submit(scaled, 5).result())
        print(results)
    """
    job.run(source, "12")
    farcall("keep", job.journal)
    again = job.run(source.replace("x * SCALE", "SCALE * x"), "2")
    assert again.value == [10] and "in spite of `farcall keep`" in again.stderr


def test_it_holds_for_every_executor_of_the_script_and_for_its_modules(job):
    source = """
        import model
        results = []
        for numbers in [1, 2], [3]:
            with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
                results += ex.map(model.draw, numbers)
        print(results)
    """
    write_script(job.folder, "import os\ndef draw(n): return os.urandom(n + 4)", "model.py")
    first = job.run(source).value
    write_script(job.folder, "import os\ndef draw(n, loud=False): return os.urandom(4 + n)", "model.py")
    farcall("keep", job.journal)
    assert job.run(source) == job.run(source) == (first, [], "")
