"""A study that the second release recorded in second-python3.11.zip, with the payloads that it alone could make.

Copy it beside the journal and run it there. Every task draws noise, so only a reused result is the same.
The archive must never change. `python second.py --make` wrote it, with that release on the path.
"""

import contextlib
import dataclasses
import functools
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import farcall

PROJECT = {
    "lab/__init__.py": "",
    "lab/units.py": "import pint\n\nregistry = pint.UnitRegistry()\n",
    "lab/sim.py": (
        "import dataclasses, os\n\n"
        "@dataclasses.dataclass\nclass Case:\n    size: int\n\n"
        "def simulate(case):\n    return getattr(case, 'size', case) * 2, os.urandom(4).hex()\n"
    ),
    "lab/post.py": "import os\n\ndef reduce(row):\n    return row[0] + 1, os.urandom(4).hex()\n",
    "inputs/a.txt": "1",
    "inputs/b.txt": "2",
    "factor.txt": "7",
}
TABLE = {"k": 2}


@dataclasses.dataclass
class Point:
    x: float


def noise(*_, **__):
    return os.urandom(4).hex()


def reader():
    return TABLE["k"]


def calls_back(callback, x=0):
    return callback() + TABLE["k"] + x, noise()


def scales(path):
    return int(path.read_text()) * int(Path("factor.txt").read_text()), noise()


def writes(name):
    path = Path(f"{name}.out")
    path.write_text(noise())
    return path


def reads(path):
    return path.read_text(), noise()


def goes_on(number):
    """It fails until it has a checkpoint to go on from."""
    if (state := farcall.restore()) is None:
        for _ in range(25):  # Most calls save nothing.
            time.sleep(0.1)
            farcall.checkpoint(f"saved by {number}")
        raise RuntimeError(f"{number} was cut short")
    return state


def prepare(label):
    os.environ["PREPARED"] = label


def prepared(x):
    return os.environ["PREPARED"], os.environ["LEVEL"], x, noise()


def calls(ex):
    import numpy as np
    from lab import post, sim

    simulated = ex.array(sim.simulate, range(4))
    yield "package", [*simulated, ex.submit(sim.simulate, sim.Case(9)), *ex.array(sim.simulate, [sim.Case(5)])]
    yield "dependents", [*ex.array(post.reduce, simulated), ex.submit(noise, simulated), ex.submit(noise, simulated[1])]
    yield "after", list(ex.options(after=simulated).array(noise, ["a", "b"]))
    values = [Point(1.5), np.arange(6).reshape(2, 3), {"k": [1, 2]}, Path("inputs"), farcall.share(np.ones(3)), sim]
    yield "values", [*ex.array(noise, values), *(ex.submit(noise, k=value) for value in values)]
    yield "nested", list(ex.array(noise, [{"k": simulated[0]}, {"k": simulated[1]}]))
    yield "callbacks", [ex.submit(calls_back, reader), *ex.array(calls_back, [reader] * 2, x=1)]
    yield "partial", list(ex.array(functools.partial(calls_back, reader), range(2)))
    yield "twins", [*(ex.submit(noise) for _ in range(3)), *ex.array(noise, [0] * 3)]
    yield "inputs", list(ex.array(scales, [Path("inputs/a.txt"), Path("inputs/b.txt")]))
    yield "outputs", list(ex.array(reads, ex.array(writes, ["first", "second"])))
    yield "large", [ex.submit(noise, ex.submit(bytes, 2 << 20))]
    yield "checkpoints", [ex.submit(goes_on, 0), *ex.array(goes_on, [1, 2])]


def study():
    import joblib

    import farcall.integrations.joblib

    options = {"workers": 1, "journal": "run.farcall", "progress": False}
    with farcall.Executor(initializer=prepare, initargs=("yes",), env={"LEVEL": "3"}, **options) as ex:
        results = {"prepared": [ex.submit(prepared, 0).result(), *ex.map(prepared, [1, 2])]}
    with farcall.Executor(**options) as ex:
        for name, futures in calls(ex):
            results[name] = [str(future.exception()) if future.exception() else future.result() for future in futures]
        with joblib.parallel_config(backend="farcall", executor=ex):
            results["joblib"] = joblib.Parallel(n_jobs=2, batch_size=3)(joblib.delayed(noise)(x) for x in range(6))
    print(results)


def payloads():
    """Each is a function whose result shows whether it arrived whole."""
    import joblib.parallel
    import mpmath
    import wrapt
    from lab.units import registry

    from farcall.packing.copying import call_apart

    @wrapt.decorator
    def doubled(wrapped, instance, args, keywords):
        return 2 * wrapped(*args, **keywords)

    class Counter:
        @doubled
        def count(self):
            return 21

    with mpmath.workdps(40):
        third = mpmath.mpf(1) / 3
    length, proxy, shared = registry.Quantity(3, "kilometer"), wrapt.ObjectProxy([1, 2]), []
    batch = joblib.parallel.BatchedCalls([(lambda xs: xs.append(1) or len(xs), (shared,), {})] * 2, (None, None))
    batch._backend = joblib.parallel.SequentialBackend()
    return {
        "joblib": functools.partial(call_apart, batch),
        "mpmath": lambda: mpmath.nstr(third, 30),
        "pint": lambda: (length + registry.Quantity(5, "meter")).to("meter").magnitude,
        "wrapt": functools.partial(lambda bound, plain: (bound(), plain(), len(proxy)), Counter().count, doubled(int)),
    }


def make():
    with tempfile.TemporaryDirectory() as folder:
        for name, text in PROJECT.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_text(text)
        script = shutil.copy(__file__, folder)
        with open(Path(folder, "printed.txt"), "w") as printed:
            subprocess.run([sys.executable, "-B", script], cwd=folder, stdout=printed, check=True)
        subprocess.run([sys.executable, "-B", script, "--payloads"], cwd=folder, check=True)
        os.remove(script)
        with contextlib.closing(sqlite3.connect(Path(folder, "run.farcall"))) as database:
            database.executescript(
                "UPDATE runs SET host = 'host'; UPDATE batches SET worker = 'host';"
                "UPDATE failures SET worker = 'host'; VACUUM"
            )
        shutil.make_archive(Path(__file__).with_name("second-python{}.{}".format(*sys.version_info)), "zip", folder)


def store_payloads():
    for name, function in payloads().items():
        Path(f"{name}.pickle").write_bytes(farcall.dumps(function))


if __name__ == "__main__":
    {"--make": make, "--payloads": store_payloads, "": study}["".join(sys.argv[1:])]()
