"""The roster is a file in the spool that lists a pool's jobs and their shapes, so that a later run can use them."""

import collections
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..spool.client import Spool
from ..spool.file_calls import write_whole
from .dialect import Listing, Way
from .fleet import PoolJob
from .shapes import Shape


class Roster(NamedTuple):
    """This is a roster as it is read."""

    shapes: dict[str, Shape]
    jobs: list[PoolJob]


def save_roster(spool: Spool, shapes: Sequence[Shape], jobs: Sequence[PoolJob]) -> None:
    content = {
        "shapes": [(shape.name, shape.totals, shape.users, list(shape.ways), shape.stated_time) for shape in shapes],
        "jobs": {job.id: (job.shape.name, job.lifetime, job.log) for job in jobs},
    }
    with contextlib.suppress(OSError):  # A later run then has jobs of its own.
        write_whole(f"{spool.path}/roster", json.dumps(content).encode())


def load_roster(spool: Spool, live: Mapping[str, Listing]) -> Roster | None:
    """Return the roster of the jobs that are `live`, or None if it lacks any of them."""
    try:
        content = json.loads((spool.path / "roster").read_bytes())
    except (OSError, ValueError):
        return None
    if not live.keys() <= content["jobs"].keys():
        return None
    shapes = {}
    for name, totals, users, ways, stated in content["shapes"]:
        ways = collections.deque(Way(tuple(words), given) for words, given in ways)
        shapes[name] = Shape(name, totals, tuple(users), ways, stated, longest_time=stated or float("inf"))
    jobs = []
    for job, listing in live.items():
        shape, lifetime, log = content["jobs"][job]
        jobs.append(PoolJob(job, shapes[shape], 0, lifetime, log, listing=listing, is_inherited=True))
    return Roster(shapes, jobs)
