"""Annotations arrive, also where Python computes them only when they are read."""

import sys

from support.resuming import Job

SOURCE = """
import abc, dataclasses, functools, inspect, typing

class Plain(abc.ABC):
    size: int
    @functools.cache
    def cached(self, n: float) -> str: return "c"

@dataclasses.dataclass
class Node:
    next: {Node} = None

class Pair(typing.NamedTuple):
    a: int

class Options(typing.TypedDict):
    rate: float

def task(array: {ndarray}):
    ran("task")
    hints = [typing.get_type_hints(each) for each in (Plain, Pair, Options, Plain.cached)]
    return str(hints), task.__annotations__, [field.name for field in dataclasses.fields(Node(Node()))]

with farcall.Executor(workers=1, journal="run.farcall") as ex:
    print(ex.submit(task, 1).result())
"""


def test_they_arrive_and_count_in_keys_wherever_the_source_stands(tmp_path):
    spelled = str if sys.version_info >= (3, 14) else repr
    job, source = Job(tmp_path), SOURCE.format(Node=spelled("Node | None"), ndarray=spelled("numpy.ndarray"))
    hints = str([{"size": int}, {"a": int}, {"rate": float}, {"n": float, "return": str}])
    first = job.run(source)
    assert first == ((hints, {"array": "numpy.ndarray"}, ["next"]), ["task"], "")
    assert job.run("\n\n" + source) == (first.value, [], "")
    assert job.run(source.replace("size: int", "size: bool")).value[0] == hints.replace("int", "bool", 1)
