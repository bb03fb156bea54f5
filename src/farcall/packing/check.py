"""`farcall.check`, which lists everything that would keep an object from travelling, and what makes it large."""

import dataclasses
import io
import os
import signal
import subprocess
import sys
import tempfile
from typing import NamedTuple

from ..errors import PackError
from ..system.validation import wrong_type
from .pickler import Pickler, dumps, explain
from .refusals.advice import fitted
from .refusals.paths import PER_WORKER_ADVICE, describe
from .refusals.tracer import Tracer

TRIAL_SECONDS = 60.0
_MOST_PARTS = 5

_TRIAL = """
import os, sys
sys.path[:] = sys.argv[2:]
from farcall.packing.pickler import loads
try:
    loads(sys.stdin.buffer.read())
    outcome = ""
except Exception as error:
    outcome = str(error)
with open(sys.argv[1], "w", encoding="utf-8", errors="replace") as file:
    file.write(outcome)
os._exit(0)
"""


class Problem(NamedTuple):
    """A part of an object that cannot travel: the path to it, why not, and what to do."""

    path: str
    reason: str
    advice: str


class Part(NamedTuple):
    """One of the largest parts of an object: the path to it, and about how many bytes it packs to."""

    path: str
    size: int


@dataclasses.dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` has found. It is true if the object can travel, and prints as a short report."""

    problems: list[Problem]
    # In bytes. When there are problems, this is about the size of the rest.
    size: int
    largest: list[Part]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        count = len(self.problems)
        verdict = {0: "ok", 1: "1 problem"}.get(count, f"{count} problems")
        lines = [f"{verdict}, {self.size:,} bytes"]
        for problem in self.problems:
            lines += [f"{problem.path}: {problem.reason}", f"    {problem.advice}"]
        if self.largest:
            lines += ["largest parts:", *(f"{part.size:>15,}  {part.path}" for part in self.largest)]
        return "\n".join(lines)


def check(obj: object, trial: bool = False) -> CheckReport:
    """List every part of `obj` that cannot travel. With `trial`, also load it in a fresh process."""
    try:
        trial = bool(trial)
    except (TypeError, ValueError):
        raise wrong_type("trial", "True or False", trial) from None
    try:
        data = dumps(obj)
        size = len(data)
    except PackError:
        data = None
        size = len(_trace(obj, float("inf")).data)
    tracer = _trace(obj, max(size / 50, 256))
    errors = [explain(chain, error) for chain, error in tracer.problems]
    problems = [Problem(error.path, error.reason, error.advice) for error in errors]
    if trial and data is not None and (reason := _try_loading(data)):
        problems.append(Problem(describe([obj]), reason, fitted(PER_WORKER_ADVICE, [obj])))
    sizes: dict[str, int] = {}
    for chain, part_size in tracer.large_parts:
        path = describe(chain)
        sizes[path] = sizes.get(path, 0) + part_size
    # The tracer spells small objects out at greater length than the C pickler does.
    scale = min(1, size / len(tracer.data))
    parts = [Part(path, round(part_size * scale)) for path, part_size in sizes.items()]
    return CheckReport(problems, size, sorted(parts, key=lambda part: -part.size)[:_MOST_PARTS])


def _trace(obj: object, large: float) -> Tracer:
    tracer = Tracer(Pickler(io.BytesIO()).reducer_override, large=large)
    tracer.trace(obj, stop_at_first=False)
    return tracer


def _try_loading(data: bytes) -> str:
    """What went wrong in a fresh process, if anything."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        outcome = os.path.join(folder, "outcome")
        command = [sys.executable, "-c", _TRIAL, outcome, *map(os.path.abspath, sys.path)]
        try:
            done = subprocess.run(command, input=data, stdout=output, stderr=output, timeout=TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            return f"loading it in a fresh process hung: no answer in {TRIAL_SECONDS:g} s"
        if os.path.exists(outcome):
            with open(outcome, encoding="utf-8") as file:
                failure = file.read()
            return failure and f"loading it in a fresh process failed: {failure}"
        output.seek(0)
        last_words = output.read()[-500:].decode(errors="replace").strip()
    how = {-number.value: number.name for number in signal.Signals}.get(done.returncode)
    return f"it crashed a fresh process ({how or f'exit status {done.returncode}'}). {last_words}".strip()
