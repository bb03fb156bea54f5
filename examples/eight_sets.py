"""Eight sets of dependent tasks, each task with a record of its own.

    python examples/eight_sets.py [TASKS]

S2[i] needs S1[i]; S4[i] needs S3[i]; S5[i] and S7[i] need S4[i]; S6[i] needs S5[i]; S8[i] needs S7[i].
FARCALL_BACKEND chooses the engine, and FARCALL_JOURNAL makes the run resumable.
"""

import dataclasses
import sys

import farcall


@dataclasses.dataclass
class Record:
    key: int
    weight: int


def query(table, count):
    """Stands in for a database."""
    return [Record(key, weight=table) for key in range(count)]


def start(record):
    return record.key * record.weight


def step(record, previous):
    return previous + record.weight


total = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
short, long = total // 20, total * 3 // 20

with farcall.Executor() as ex:
    s1 = ex.options(name="S1").array(start, query(1, short))
    s2 = ex.options(name="S2").array(step, query(2, short), s1)
    s3 = ex.options(name="S3").array(start, query(3, long))
    s4 = ex.options(name="S4").array(step, query(4, long), s3)
    s5 = ex.options(name="S5").array(step, query(5, long), s4)
    s6 = ex.options(name="S6").array(step, query(6, long), s5)
    s7 = ex.options(name="S7").array(step, query(7, long), s4)
    s8 = ex.options(name="S8").array(step, query(8, long), s7)
    # The job is open: this task joins it while it runs.
    checksum = ex.submit(lambda *sets: sum(map(sum, sets)), s2[:], s6[:], s8[:])

    assert list(s2.results()) == [key + 2 for key in range(short)]
    assert list(s6.results()) == [3 * key + 4 + 5 + 6 for key in range(long)]
    assert list(s8.results()) == [3 * key + 4 + 7 + 8 for key in range(long)]
    print(f"{2 * short + 6 * long} tasks, checksum {checksum.result()}")
