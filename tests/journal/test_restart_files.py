"""The manual's recipe for a solver with a restart file gives what a serial run gives, whatever happens between legs."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

import farcall
from farcall.protocol.batches import Order
from farcall.worker.supervisor.host import Host

from support.pages import PAGES, blocks
from support.processes import wait_until
from support.projects import GO, Project

pytestmark = pytest.mark.slow

# Nothing in `__pycache__` counts. Until it may go, the first leg lasts long enough to be saved, and the second
# stands still when its files are one step ahead.
SOLVER = f"""#!/bin/sh
notes=../../__pycache__ step=0 total=0
if [ "$2" = --restart ]; then read step total < restart; else : > history; fi
for _ in 1 2; do
    read rate < "$1"
    step=$((step + 1)) total=$((2 * total + rate))
    echo $step $total > draft; mv draft restart; echo $total >> history; echo $step >> $notes/steps
    if [ $step -ge 6 ]; then cp history result.txt; exit; fi
    [ $step = 2 ] && [ ! -e ../../{GO} ] && sleep 1.1
    [ $step = 3 ] && echo $PPID > $notes/waiting && until [ -e ../../{GO} ]; do sleep 0.05; done
done
exit 10
"""
ALL_STEPS = list("123456")
CALL = "ex.submit(solve_in_legs, Path('a.in')).result()"


class Campaign(Project):
    def __init__(self, folder):
        super().__init__(folder)
        (self.recipe,) = [block for block in blocks(PAGES["campaign"]) if "def solve_in_legs" in block]
        self.write("solver", SOLVER, 0o755)
        self.write("a.in", "10\n")
        self.write("__pycache__/steps", "")

    def wait_until_ahead(self):
        """Return the id of the task's process, once its checkpoint is stored and its files are ahead of that."""
        waiting = self.folder / "__pycache__/waiting"
        wait_until(lambda: waiting.exists() and waiting.read_text() and self.select("SELECT file FROM checkpoints"))
        return int(waiting.read_text())

    def kill_half_way(self):
        with self.start(self.script(self.recipe, CALL)):
            self.wait_until_ahead()
        wait_until(lambda: not list(self.folder.glob("run.farcall.values/.ended-*/*")))
        self.write(GO, "")

    def by_hand(self, deck, folder):
        """Run the solver to its end without farcall, and return its result."""
        (folder := self.folder / "runs" / folder).mkdir(exist_ok=True)
        command = [self.folder / "solver", self.folder / deck]
        while subprocess.call(command, cwd=folder):
            command[2:] = ["--restart"]
        return (folder / "result.txt").read_text()

    def steps(self):
        return self.read("__pycache__/steps").split()


@pytest.fixture
def job(tmp_path):
    return Campaign(tmp_path / "project")


def test_after_a_kill_it_goes_on_with_files_that_are_ahead(job):
    job.kill_half_way()
    value = job.go(job.recipe, CALL).value
    assert job.steps() == ALL_STEPS
    assert value == job.by_hand("a.in", "serial")
    assert [file.name for file in (job.folder / "run.farcall.values").iterdir()] == ["lock"]


@pytest.mark.parametrize("writer", ["the user", pytest.param("another call", marks=pytest.mark.large)])
def test_it_starts_again_once_something_else_has_written_its_files(job, writer):
    job.kill_half_way()
    job.write("other/a.in", "99\n")
    if writer == "the user":
        job.by_hand("other/a.in", "a")
    else:
        job.go(job.recipe, CALL.replace("a.in", "other/a.in"))
    value, _, warnings = job.go(job.recipe, CALL)
    assert value == job.by_hand("a.in", "serial")
    assert "starts from the beginning" in warnings


@pytest.mark.parametrize("deck", ["10\n", "99\n"])
def test_within_a_run_it_goes_on_only_with_the_same_input(job, deck):
    with job.start(job.script(job.recipe, f"open('value', 'w').write({CALL})")) as script:
        task = job.wait_until_ahead()
        os.killpg(task, signal.SIGSTOP)
        if deck != job.read("a.in"):
            job.write("a.in", deck)
        job.write(GO, "")
        os.killpg(task, signal.SIGKILL)
        assert script.wait(60) == 0
    assert job.steps() == (ALL_STEPS if deck == "10\n" else ["1", "2", "3", *ALL_STEPS])
    assert job.read("value") == job.by_hand("a.in", "serial")


def test_it_starts_again_if_its_files_are_overwritten_while_it_waits_for_a_worker(job, monkeypatch):
    run, waited = Host.run, []

    def after_a_wait(host, attempt, payload, **keywords):
        if Order.decode(payload).rests_on and not waited:
            time.sleep(0.05)  # The clock of files is coarse.
            waited.append(job.by_hand("other.in", "a"))
        return run(host, attempt, payload, **keywords)

    monkeypatch.setattr(Host, "run", after_a_wait)
    monkeypatch.chdir(job.folder)
    job.write("other.in", "99\n")
    exec(job.recipe, space := {"Path": Path, "subprocess": subprocess, "farcall": farcall})
    with farcall.Executor(workers=2, journal=job.journal) as ex:  # The second child is idle, and must wait too.
        future = ex.submit(space["solve_in_legs"], Path("a.in"))
        os.killpg(task := job.wait_until_ahead(), signal.SIGSTOP)
        job.write(GO, "")
        os.killpg(task, signal.SIGKILL)
        assert future.result(60) == job.by_hand("a.in", "serial") != waited[0]


def test_a_run_whose_result_mixes_two_inputs_ends_with_a_warning(job):
    source = f"""{job.recipe}
def edit_half_way():
    while not os.path.exists("__pycache__/waiting"):
        time.sleep(0.01)
    Path("a.in").write_text("99\\n")
    Path(GO).touch()
"""
    mixed, _, warnings = job.go(source, "(ex.submit(solve_in_legs, Path('a.in')), edit_half_way())[0].result()")
    assert "a.in changed while tasks of solve_in_legs had it" in warnings
    value, _, warnings = job.go(source, CALL)
    assert mixed != value == job.by_hand("a.in", "serial")
    assert "may mix" not in warnings
