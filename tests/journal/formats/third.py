"""A study for a journal of format 3. Its tasks import no package, since a new version of one would rerun them.

Copy it beside the journal and run it there. Every task draws noise, so only a reused result is the same.
`python third.py --make FOLDER` writes third-python3.N.tar.gz. One that a release has written must never change.
The journal holds the paths of Python and of farcall, so install the release in a temporary environment for that.
"""

import contextlib
import dataclasses
import glob
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import farcall

# No file in this folder counts for a task.
IS_RECORDING = "__pycache__/recording"
PROJECT = {
    IS_RECORDING: "",
    "lab/__init__.py": "",
    "lab/sim.py": "import os\n\nSCALE = 1\n\ndef simulate(size):\n    return size * SCALE, os.urandom(4).hex()\n",
    "inputs/a.txt": "1",
    "inputs/b.txt": "2",
    "comment.txt": "first",
    "tool": "#!/bin/sh\necho made > by_tool.out\n",
    "out/junk": "",
}


@dataclasses.dataclass
class Point:
    x: float


def noise(*_, **__):
    return os.urandom(4).hex()


def reads(path, *_):
    return Path(path).read_text(), noise()


def looks():
    return sorted(glob.glob("inputs/*.txt")), os.path.exists("absent"), os.environ["LEVEL"], noise()


def runs_a_tool():
    return os.access("tool", os.X_OK), subprocess.call("./tool"), noise()


def clears():
    shutil.rmtree("out")
    os.mkdir("out")
    Path("out/deck").write_text("deck")
    with open("study.log", "a") as log:
        print("cleared", file=log)
    return Path("study.log"), noise()


def updates(_):
    deck = Path("out/deck")
    deck.write_text(deck.read_text() + " solved")
    return deck, noise()


def writes(name):
    Path(f"{name}.out").write_text(noise())
    return reads(f"{name}.out")


def ignores_its_input():
    print(Path("comment.txt").read_text(), file=sys.stderr)
    return "the same"


def draws(_):
    return random.random(), noise()


def goes_on(number):
    """While the study is being recorded, it saves a checkpoint and then fails."""
    state = farcall.restore()
    if os.path.exists(IS_RECORDING):
        if state is None:
            farcall.checkpoint(f"saved by {number}")
            os.kill(os.getpid(), signal.SIGTERM)  # The next call saves for certain, and the task starts again.
            farcall.checkpoint(f"saved by {number}")
        raise RuntimeError(f"{number} was cut short")
    return state


def calls(ex, is_first):
    from lab import sim

    sim.SCALE = 3
    yield "spared", [ex.submit(noise, ex.submit(ignores_its_input))]
    simulated = ex.array(sim.simulate, [2, 0] if is_first else range(4))
    yield "package", list(simulated)
    if is_first:
        return
    yield "dependents", [*ex.array(noise, simulated), ex.options(after=simulated).submit(noise, Point(1.5))]
    yield "twins", [*(ex.submit(noise) for _ in range(3)), *ex.array(noise, [0] * 3)]
    yield "seeded", [ex.submit(draws, 0), *ex.array(draws, [0, 0])]
    yield "large", [ex.submit(noise, ex.submit(bytes, 2 << 20))]
    yield "inputs", list(ex.array(reads, [Path("inputs/a.txt"), Path("inputs/b.txt")]))
    fresh = ex.options(fresh=True)
    yield "looks", [fresh.submit(looks)]
    yield "tool", [fresh.submit(runs_a_tool)]
    yield "in place", [cleared := fresh.submit(clears), fresh.submit(updates, cleared)]
    yield "concurrent", list(ex.options(concurrency=2).array(writes, ["first", "second"]))
    yield "ranks", [ex.options(ranks=2).submit(noise, "ranks")]
    yield "checkpoints", [fresh.submit(goes_on, 0)]


def study(is_first=False):
    random.seed(0)
    with farcall.Executor(workers=2, journal="run.farcall", env={"LEVEL": "3"}, progress=False) as ex:
        results = {
            name: [str(future.exception() or future.result()) for future in futures]
            for name, futures in calls(ex, is_first)
        }
    print(results)


def make(destination):
    """Record a part of the study, and after an edit all of it, so that some results have moved and one is equal."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in PROJECT.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        Path(folder, "tool").chmod(0o755)
        script = shutil.copy(__file__, folder)
        subprocess.run([sys.executable, "-B", script, "--first"], cwd=folder, stdout=subprocess.DEVNULL, check=True)
        Path(folder, "comment.txt").write_text("second")
        printed = subprocess.check_output([sys.executable, "-B", script], cwd=folder)
        Path(folder, "printed.txt").write_bytes(printed)
        os.remove(script)
        shutil.rmtree(Path(folder, IS_RECORDING).parent)
        with contextlib.closing(sqlite3.connect(Path(folder, "run.farcall"))) as database:
            database.executescript(
                "UPDATE runs SET host = 'host'; UPDATE batches SET worker = 'host';"
                "UPDATE failures SET worker = 'host'; VACUUM"
            )
        # Unlike a zip, this keeps the files' rights.
        with tarfile.open(Path(destination, "third-python{}.{}.tar.gz".format(*sys.version_info)), "x:gz") as archive:
            archive.add(folder, ".")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--make"]:
        make(sys.argv[2])
    else:
        study(is_first="--first" in sys.argv)
