"""The work that every contender does. A module of its own, so that the standard pool can pickle it."""

import copy
import dataclasses
import pickle
import time

# Stage -> its upstream stage, and its share of twenty tasks.
EIGHT_SETS = {1: (None, 1), 2: (1, 1), 3: (None, 3), 4: (3, 3), 5: (4, 3), 6: (5, 3), 7: (4, 3), 8: (7, 3)}


@dataclasses.dataclass
class Record:
    key: int
    weight: int

    def add(self, n):
        return n + self.weight


def trivial(n):
    return n + 1


def spin(n, seconds=0.001):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
    return n + 1


def slow_tail(n, quick, seconds):
    if n >= quick:
        time.sleep(seconds)
    return n + 1


def configured(config):
    return config["n"] + 1


def copy_deeply(n):
    return copy.deepcopy([{"n": [n + 1, k]} for k in range(200)])[0]["n"][0]


def read_all(n, paths):
    for path in paths:
        with open(path) as file:
            last = file.read()
    return n + int(last)


def read_number(path):
    return int(path.read_text())


def read_folder(folder):
    return sum(map(read_number, folder.glob("*.txt")))


def time_imports():
    start = time.perf_counter()
    import numpy  # noqa: F401
    import pandas  # noqa: F401
    import scipy.stats  # noqa: F401

    return time.perf_counter() - start


def step(record, previous=0):
    return previous + record.key * record.weight


def sample(n, data):
    return float(data[n::1000].sum())


def by_hand(start, stop):
    """A hand-made batch that returns bytes, which engines move without looking inside."""
    return pickle.dumps([trivial(n) for n in range(start, stop)])


def map_packed(data):
    """A hand-made batch whose function and rows come as bytes too."""
    task, rows = pickle.loads(data)
    return pickle.dumps([task(row) for row in rows])


def small_dicts(count):
    return [{"id": n, "name": f"n{n}", "scores": [n, 1.5, 2.5]} for n in range(count)]


def rescore(row):
    return {"id": row["id"], "name": row["name"].upper(), "scores": [score + 1 for score in row["scores"]]}


def filled(n, length):
    import numpy

    return numpy.full(length, n, float)


def data_frames(count, length):
    import numpy
    import pandas

    steps = numpy.arange(length)
    return [pandas.DataFrame({"x": steps + float(n), "y": steps, "s": "abc"}) for n in range(count)]


def with_a_column(frame):
    return frame.assign(z=frame.x * 2)


def eight_sets(total):
    """The records of each stage, and the values that the last stages must give."""
    records = {s: [Record(key, s) for key in range(total * share // 20)] for s, (_, share) in EIGHT_SETS.items()}
    return records, run_eight_sets(records, lambda *columns: list(map(step, *columns)))


def run_eight_sets(records, stage, collect=list):
    made = {}
    for number, (upstream, _) in EIGHT_SETS.items():
        made[number] = stage(records[number], *([made[upstream]] if upstream else []))
    return [collect(made[number]) for number in (2, 6, 8)]
