"""`farcall keep`: the next run takes recorded results by their arguments, and the run after it by the normal rule."""

import shlex

import pytest

from farcall import cli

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


CASES = """
    def solve(case): return ran(case) or case * int(open("factor.txt").read()) + 0
    def post(value): return -value
    with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
        cases = list(map(int, sys.argv[1]))
        values = list(ex.map(solve, cases)) if MAPS else [ex.submit(solve, case).result() for case in cases]
        print([-value for value in ex.map(post, values)])
"""


class Campaign:
    """A study whose results are `case * factor + offset`. The factor is in a file, and the offset in the code."""

    def __init__(self, job, maps=True):
        self.job, self.source, self.factor, self.offset = job, CASES.replace("MAPS", str(maps)), 2, 0
        self.file = job.folder / "factor.txt"
        self.file.write_text("2")

    def change(self, what):
        if what == "file":
            self.factor += 1
            self.file.write_text(str(self.factor))
        else:
            self.source = self.source.replace(f") + {self.offset}", f") + {self.offset + 1}")
            self.offset += 1

    def touch_up(self, what):
        if what == "file":
            self.file.write_text(self.file.read_text() + " ")
        elif what == "code":
            self.source = self.source.replace("ran(", "ran(+")
        else:
            self.source = self.source.replace("return -value", "return 0 - value")

    def keep(self, *stages):
        assert cli.main(["keep", str(self.job.journal), *stages]) == 0

    def run(self, cases):
        """Return the cases that ran, once their values are found to be those of a plain run."""
        self.last = self.job.run(self.source, cases)
        assert self.last.value == [int(case) * self.factor + self.offset for case in cases]
        return "".join(self.last.ran)


@pytest.mark.parametrize(
    ("real", "harmless", "stages"),
    [
        ("file", "file", ["solve"]),
        pytest.param("code", "code", ["solve"], marks=pytest.mark.large),
        pytest.param("file", "code", ["solve"], marks=pytest.mark.large),
        pytest.param("code", "file", [], marks=pytest.mark.large),
        pytest.param("file", "another stage", [], marks=pytest.mark.large),
    ],
)
def test_a_result_that_was_out_of_date_before_the_change_is_not_revived(job, real, harmless, stages):
    study = Campaign(job, maps=real == "file")
    study.run("123")
    study.change(real)
    study.run("13")
    study.touch_up(harmless)
    study.keep(*stages)
    assert study.run("123") == "2"
    assert "was last used in run 1" in study.last.stderr


@pytest.mark.parametrize("what", ["code", pytest.param("file", marks=pytest.mark.large)])
def test_it_outlasts_short_starts_but_no_further_change(job, what):
    study = Campaign(job, maps=what == "code")
    study.run("12345")
    study.run("1")
    study.touch_up(what)
    study.keep()
    assert study.run("12") == study.run("123") == ""
    study.touch_up("file")
    study.keep()
    assert study.run("1") == study.run("4") == ""
    study.change(what)
    assert study.run("15") == "15"


@pytest.mark.large
def test_several_changes_are_kept_as_one_after_a_short_start_without_them(job):
    study = Campaign(job)
    study.run("123")
    original = study.source
    for _ in range(2):
        study.touch_up("code")
        assert study.run("1") == "1"
    edited, study.source = study.source, original
    assert study.run("2") == ""
    study.source = edited
    study.keep()
    assert study.run("123") == ""


@pytest.mark.large
@pytest.mark.parametrize("what", ["code", "file"])
def test_a_named_stage_is_kept_across_a_change_that_a_run_has_met(job, what):
    study = Campaign(job)
    study.run("123")
    study.touch_up(what)
    assert study.run("1") == "1"
    study.keep("solve")
    assert study.run("12") == ""
    study.touch_up(what)
    study.keep("solve")
    assert study.run("123") == ""
