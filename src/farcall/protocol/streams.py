"""What the client and a child tell each other about random numbers.

In a seeded script each task gets a stream of its own, which follows from the seed and the call. The child says which
tasks have drawn from copies of one generator, since those would get the same numbers.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..packing.randomness.copies import is_from_a_task

# The name and the seed's digest of each seeded library.
Seeds = tuple[tuple[str, bytes], ...]
# The stream of one task: the seeds; a digest of the function; what stands for the arguments; and for each seeded
# library, the task's number among the identical calls since it was seeded.
# It is a plain tuple because a batch has one for each task.
TaskStream = tuple[Seeds, bytes, object, tuple[int, ...]]

# The calls of each journal have a series of numbers, and those without a journal have another.
NUMBERS_IN_A_SERIES = 1 << 48
# The label under which the journal knows that a task has drawn from a copy of one of the user's generators.
DRAW_LABEL = "the use of its random generator"


class Draw(NamedTuple):
    """The task at `position` has drawn from a copy of one of the user's generators."""

    position: int
    # The token of the generator's `SentGenerator`, or its name if a module made it on the worker.
    origin: bytes | str
    # A digest of the state in which the copy arrived.
    state: bytes
    # Tells this copy from all others.
    copy: bytes

    @property
    def key(self) -> bytes:
        """What the journal records under `DRAW_LABEL`. The token of a script's generator is new in each run."""
        if isinstance(self.origin, str):
            return self.state + self.origin.encode(errors="backslashreplace")
        return self.state + self.origin if is_from_a_task(self.origin) else self.state


def entropies(stream: TaskStream) -> Iterator[tuple[str, bytes]]:
    """Yield each seeded library's name, with the 32 bytes from which its stream starts."""
    import hashlib  # Slow to import, and most scripts have no seed.

    seeds, family, arguments, numbers = stream
    for (library, seed), number in zip(seeds, numbers, strict=True):
        call = repr((arguments, number)).encode(errors="backslashreplace")
        yield library, hashlib.sha256(seed + family + call).digest()


def seed_label(library: str) -> str:
    """Return the name under which the journal knows that a task has drawn from a library's process-wide generator."""
    return f"the seed of {library}"


def call_digest(stream: TaskStream) -> bytes:
    """Return what the value under a seed's label ends in, where a call's key does not say which stream it has."""
    import hashlib

    _, family, arguments, _ = stream
    return hashlib.sha256(family + repr(arguments).encode(errors="backslashreplace")).digest()[:8]


def seed_digest(seed: bytes, number: int) -> bytes:
    """Return the value under a seed's label. The number keeps a call from taking the result of an identical one."""
    return seed + (number % NUMBERS_IN_A_SERIES).to_bytes(6)
