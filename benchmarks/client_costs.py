"""What the client itself costs: packing, starting, memory, and feeding a very large cluster."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle
import tasks
from timing import Contender

import farcall

PEAK = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1000"
STREAM = f"""
import farcall, sys, time, tasks
count, form = int(sys.argv[1]), sys.argv[2]
with farcall.Executor("local", workers=2, progress=False) as ex:
    ex.submit(tasks.trivial, 0).result()
    start = time.perf_counter()
    if form == "array":
        results = ex.array(tasks.trivial, ex.array(tasks.trivial, range(-1, count // 2 - 1))).results()
        count //= 2
    else:
        results = ex.map(tasks.trivial, iter(range(count)), buffersize=50_000)
    assert sum(results) == count * (count + 1) // 2
    print(time.perf_counter() - start, {PEAK})
"""
COPIES = f"""
import farcall, numpy, sys, tasks
with farcall.Executor("local", workers=2, progress=False) as ex:
    ex.submit(tasks.trivial, 0).result()
    before = {PEAK}
    data = numpy.ones(int(sys.argv[1]))
    futures = [ex.submit(tasks.sample, n, data) for n in range(20)]
    assert [future.result() for future in futures] == [tasks.sample(n, data) for n in range(20)]
    print(({PEAK} - before) * 1e6 / data.nbytes)
"""
DECLARE = """
import farcall, tasks, time, tracemalloc
with farcall.Executor("local", workers=2, progress=False) as ex:
    list(ex.map(time.sleep, [0.2, 0.2]))
    held = ex.options(after=ex.submit(time.sleep, 0.5))
    for measure_memory in False, True:
        if measure_memory:
            tracemalloc.start()
        start = time.perf_counter()
        first = held.array(tasks.trivial, range(10**9))
        second = ex.array(tasks.trivial, first)
        print(tracemalloc.get_traced_memory()[1] if measure_memory else time.perf_counter() - start)
        first.cancel()
"""


def python(source, *args):
    command = [sys.executable, "-c", source, *map(str, args)]
    return subprocess.run(command, cwd=Path(__file__).parent, check=True, stdout=subprocess.PIPE, text=True).stdout


def packing(table):
    def closure(n):
        return lambda x: x + n

    count = table.size(10**5)
    samples = {
        "ordinary data": (
            [{"id": n, "name": str(n), "xy": (n / 2, n / 3)} for n in range(count)],
            lambda rows: rows[-1],
        ),
        "closures": ([closure(n) for n in range(count // 20)], lambda functions: functions[-1](1)),
        "10^5 small instances": ([tasks.Record(n, n) for n in range(count)], lambda rows: rows[-1]),
    }
    for name, (value, probe) in samples.items():

        def forms(library, value=value, probe=probe):
            data = library.dumps(value)
            dumps = Contender(lambda: len(library.dumps(value)), len(data))
            return dumps, Contender(lambda: probe(library.loads(data)), probe(value))

        for verb, ours, theirs in zip(("dumps", "loads"), forms(farcall), forms(cloudpickle), strict=True):
            table.compare(f"`{verb}`, {name}", ours, {"cloudpickle": theirs}, rates=False)


def starting(table):
    def import_seconds(statement):
        source = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
        return float(python(source))

    for statement in "import farcall", "from farcall import Executor":
        rounds = [(import_seconds(statement), import_seconds("import cloudpickle")) for _ in range(2 * table.runs + 1)]
        ours, theirs = (sorted(column)[len(column) // 2] for column in zip(*rounds, strict=True))
        table.show(f"`{statement}`", "`import cloudpickle`", ours, theirs, rates=False)
    ours = "import farcall\nwith farcall.Executor('local', workers=2) as ex: print(ex.submit(abs, -1).result())"
    theirs = "import joblib\nprint(*joblib.Parallel(2)([joblib.delayed(abs)(-1)]))"
    peers = {"joblib": Contender(lambda: python(theirs), "1\n")}
    table.compare("A whole script with one local task", Contender(lambda: python(ours), "1\n"), peers, rates=False)


def growth(table):
    seconds, size = map(float, python(DECLARE).split())
    table.row("Declaring two dependent arrays of 10^9", "", f"{seconds * 1e3:.2g} ms, {size / 1e3:.0f} kB")
    copies = float(python(COPIES, table.size(10**7)))
    table.row("Client memory, 20 submits of one 80 MB array", "", f"{copies:.1f} copies")
    for form, name in ("stream", "`map` with `buffersize`"), ("array", "two dependent arrays"):
        for power in 5, 6, 7:
            seconds, megabytes = map(float, python(STREAM, table.size(10**power), form).split())
            table.row(f"10^{power} tasks, {name}", "", f"{seconds:.2f} s, {megabytes:.0f} MB")


def feeding(table):
    """The real driver and planner, on a back end whose workers answer at once."""
    import simulated

    with tempfile.TemporaryDirectory() as folder:
        info = Path(folder, "simulated-0.dist-info")
        info.mkdir()
        (info / "METADATA").write_text("Name: simulated\nVersion: 0\n")
        (info / "entry_points.txt").write_text("[farcall.backends]\nsimulated = simulated:Simulated\n")
        sys.path.append(folder)
        for workers, task_seconds, count in (100_000, 10, 10**6), (10_000, 0.001, 10**8):
            count = table.size(count)
            with farcall.Executor("simulated", progress=False, count=workers, task_seconds=task_seconds) as ex:
                simulated.Simulated.batches, start = 0, time.perf_counter()
                if sum(ex.array(abs, range(count)).results()) != 1000 * count:
                    raise SystemExit("wrong result from the simulated cluster")
                seconds = time.perf_counter() - start
            figures = f"{simulated.Simulated.batches / seconds:,.0f} batches/s"
            workload = f"Feeding {workers:,} simulated workers with tasks of {task_seconds:g} s"
            table.row(workload, "", f"{figures}: enough for {count / seconds * task_seconds:,.0f}")
