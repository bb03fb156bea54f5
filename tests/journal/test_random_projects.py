"""Random projects, layouts, edits and kills. Each answer and each final file must be those of a plain serial run.

A dry run must name the tasks that the next run runs.
"""

import ast
import os
import random
import shutil
import subprocess
import sys

import pytest

from support.commands import farcall
from support.forecasts import dry_run
from support.projects import Project

CASES = 4
# Otherwise only one round of each trial has a dry run.
IS_THOROUGH = "RANDOM_PROJECTS" in os.environ
READERS = {
    "python": "Path(path).read_text()",
    "program": "subprocess.check_output('sh', input=f'cat {path}', text=True)",
}
# The argument of case k, and how the task gets its input from that.
NAMINGS = [
    ("Path(f'in/{k}/deck')", "read(given)"),
    ("f'in/{k}/deck'", "read(given)"),
    ("Path(f'in/{k}')", "read(given / 'deck')"),
    ("None", "read(f'in/{k}/deck')"),
    ("None", "table()[k]"),
]
# Where a case's output goes, with and without one working folder for all.
OUTPUTS = ["f'runs/{k}/out'", "f'in/{k}/out'", "f'out-{k}'"]
EXTRAS = [
    "pass",
    "print(k, file=open('all.log', 'a'))",
    "Path('last.txt').write_text(str(k))",
    "os.listdir(out.parent) if out.parent.name else None",
    "with tempfile.TemporaryDirectory(dir='.') as folder: Path(folder, 'x').write_text(text)",
]
# What the second stage does with an output, after it has made `text` of it.
CONVERSIONS = ["pass", "Path(f'{out}.csv').write_text(text)", "out.write_text(text)", "out.unlink()"]

SOURCE = """
def read(path): return {reader}

@functools.cache
def table(): return [read(f"in/{{k}}/deck") for k in range({cases})]

def maybe_kill(label):
    if os.environ.get("KILL_TOKEN") == label:
        os.kill(os.getppid(), 9)
        time.sleep(60)

def solve(k, given):
    ran("solve", k)
    text = {use} + read("latest/materials") + (read("override") if os.path.exists("override") else "")
    (out := Path({output})).parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text[:1])
    {extra}
    maybe_kill(f"solve {{k}}")
    out.write_text(text + os.environ["MESH"])
    return out

def convert(out, k):
    ran("convert", k)
    text = read(out) + {suffix!r}
    {conversion}
    maybe_kill(f"convert {{k}}")
    return text

def gather(texts):
    ran("gather")
    Path("total").write_text(total := "|".join([*texts, *sorted(glob.glob("in/*/note*"))]))
    return total

GIVEN = [{given} for k in range({cases})]

def plainly(): return gather([convert(solve(k, GIVEN[k]), k) for k in range({cases})])

def by_arrays(ex):
    return ex.submit(gather, ex.array(convert, ex.array(solve, range({cases}), GIVEN), range({cases}))).result()

def by_futures(ex):
    return ex.submit(gather, [ex.submit(convert, ex.submit(solve, k, GIVEN[k]), k) for k in range({cases})]).result()

def one_by_one(ex):
    solved = [ex.submit(solve, k, GIVEN[k]) for k in range({cases})]
    texts = [ex.submit(convert, out, k).result() for k, out in enumerate(solved)]
    return ex.submit(gather, texts).result()
"""


class Trial:
    def __init__(self, folder, seed, view):
        self.random = rng = random.Random(seed)
        self.job, self.plain, self.view = Project(folder / "project"), Project(folder / "plain"), view
        given, use = rng.choice(NAMINGS)
        self.parts = {
            "reader": rng.choice(list(READERS.values())),
            "given": given,
            "use": use,
            "output": rng.choice(OUTPUTS),
            "extra": rng.choice(EXTRAS),
            "conversion": rng.choice(CONVERSIONS),
            "suffix": "s",
            "cases": CASES,
        }
        self.style, self.workers = rng.choice(["by_arrays", "by_futures", "one_by_one"]), rng.choice([1, 2])
        self.inputs = dict.fromkeys(("v1/materials", "v2/materials", *(f"in/{k}/deck" for k in range(CASES))), "1")
        self.version, self.story = "v1", [seed, self.parts, self.style, self.workers]
        self.job.variables = {"MESH": "m", "FARCALL_WATCH": view}
        self.lay_out(self.job)

    def lay_out(self, project):
        for name, text in self.inputs.items():
            project.write(name, text)
        (project.folder / "latest").unlink(missing_ok=True)
        (project.folder / "latest").symlink_to(self.version)

    def edit(self):
        rng, folder = self.random, self.job.folder
        edit = rng.choice(["input", "input", "input", "optional", "link", "code", "variable", "output", "touch"])
        if edit == "input":
            self.inputs[name := rng.choice(sorted(self.inputs))] = rng.choice("123")
            edit += f" {name}"
        elif edit == "optional":
            name = rng.choice(["override", "in/1/note"])
            if self.inputs.pop(name, None):
                (folder / name).unlink()
            else:
                self.inputs[name] = "o"
        elif edit == "link":
            self.version = "v2" if self.version == "v1" else "v1"
        elif edit == "code":
            self.parts["suffix"] = rng.choice("st")
        elif edit == "variable":
            self.job.variables["MESH"] = rng.choice("mn")
        elif edit == "output" and (outputs := sorted(self.outputs(folder))):
            path = folder / rng.choice(outputs)
            path.unlink() if rng.random() < 0.5 else path.write_text("spoiled")
            edit += f" {path.name}"
        elif edit == "touch":
            for name in self.outputs(folder):
                os.utime(folder / name)
        self.story.append(edit)
        self.lay_out(self.job)

    def outputs(self, folder):
        found = (path for pattern in ("**/out*", "total") for path in folder.glob(pattern))
        return {str(path.relative_to(folder)): path.read_text() for path in found}

    def script(self):
        return self.job.script(SOURCE.format(**self.parts), f"{self.style}(ex)", self.workers)

    def kill(self):
        label = f"{self.random.choice(['solve', 'convert'])} {self.random.randrange(CASES)}"
        self.story.append(f"kill in {label}")
        self.job.variables["KILL_TOKEN"] = label
        with self.job.start(self.script()) as process:
            process.communicate()
        del self.job.variables["KILL_TOKEN"]

    def forecast(self):
        env = self.job.prepare(self.script())
        return dry_run("script.py", cwd=self.job.folder, env=env)

    def check_forecast(self, forecast, ran):
        """It must name each task that has then run, unless the script waits for another before it submits that."""
        for name, _, number in (task.partition(" ") for task in ran):
            is_submitted = int(number or 0) < forecast.counts.get(name, [0])[0]
            is_excused = self.style == "one_by_one" and not is_submitted and "Stopped at" in forecast.text
            assert is_excused or (name, int(number or 0)) in forecast.reasons, (forecast.text, self.story)
        assert bool(ran) or "No task would run" in forecast.text, (forecast.text, self.story)

    def check(self, *, with_a_dry_run=False):
        shutil.rmtree(self.plain.folder)
        self.lay_out(self.plain)
        source = "import functools, glob, os, subprocess, tempfile\nfrom pathlib import Path\nran = lambda *_: None\n"
        source += SOURCE.format(**self.parts) + "print(repr(plainly()))"
        command, env = [sys.executable, "-S", "-c", source], os.environ | self.job.variables
        expected = ast.literal_eval(subprocess.check_output(command, cwd=self.plain.folder, env=env, text=True))
        forecast = with_a_dry_run and self.forecast()
        done = self.job.run(self.script())
        self.story.append(done.ran)
        if forecast:
            self.check_forecast(forecast, done.ran)
        assert done.value == expected, self.story
        assert self.outputs(self.job.folder) == self.outputs(self.plain.folder), self.story

    def run(self, rounds):
        self.check()
        for number in range(rounds):
            for _ in range(self.random.randint(1, 2)):
                self.edit()
            if self.random.random() < 0.3:
                self.kill()
            self.check(with_a_dry_run=IS_THOROUGH or number == self.story[0] % rounds)
            if self.random.random() < 0.15:
                self.story.append("prune")
                farcall("prune", self.job.journal)
            again = self.job.run(self.script())
            assert again.ran == [], (again.stderr, self.story)


SEEDS = range(*map(int, os.environ.get("RANDOM_PROJECTS", "0 4").split()))


@pytest.mark.slow
@pytest.mark.parametrize("view", ["kernel", "python"])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_resumed_run_agrees_with_a_serial_one_and_the_next_runs_nothing(tmp_path, seed, view):
    Trial(tmp_path, seed, view).run(rounds=4)
