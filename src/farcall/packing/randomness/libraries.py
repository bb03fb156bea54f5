"""Defines what farcall needs of a library of random numbers, and knows the seeds that are in force in this process."""

import abc
import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

# How many saved states of a process-wide generator are known again when they are restored.
_STATES_REMEMBERED = 1024


class Seed:
    """One seeding of a library's process-wide generator. To set the same value again makes a new one.

    `find_start` gives the state in which that left the generator, or None if it was a random seed after all.
    It is called only if a task needs the seed.
    """

    def __init__(self, library: str, find_start: Callable[[], bytes | None]) -> None:
        self.library, self._find_start = library, find_start
        # For whoever hands out streams: how many the calls of each function have had under this seed.
        self.counts: dict[bytes, Any] = {}

    @functools.cached_property
    def digest(self) -> bytes | None:
        import hashlib  # Slow to import, and most processes set no seed.

        start = self._find_start()
        return start and hashlib.blake2b(self.library.encode() + start, digest_size=16).digest()


class RandomLibrary(abc.ABC):
    """Stands for a library of random numbers, which has one process-wide generator and classes for users' own.

    A subclass notices when the script seeds that generator, and lets a worker start, save and compare its state.
    """

    # That of the module to import.
    name: str
    generator_types: tuple[type, ...]

    def __init__(self) -> None:
        self._seed: Seed | None = None
        self._seeds_of_saved_states: dict[Hashable, Seed | None] = {}
        # Set whenever the state of the process-wide generator is read, since numbers can be drawn from that too.
        self.was_read = False
        # The process-wide generator as it was before anyone could draw from it.
        self.position_at_import: object = None
        self.first_snapshot = b""
        self.first_seed: Seed | None = None

    def note_first_state(self) -> None:
        was_read = self.was_read
        self.position_at_import, self.first_snapshot = self.position(), self.snapshot()
        self.was_read = was_read

    @property
    def seed(self) -> Seed | None:
        return self._seed

    def seeded(self, seed: Seed | None) -> None:
        """The process-wide generator has been given this seed, or with None a random one."""
        self._seed = seed
        _in_force.seeds = None
        if seed:
            self._tell_of_a_seed()

    def _tell_of_a_seed(self) -> None:
        if self.name in libraries:  # Or else its import has only just found how it was seeded.
            on_seed(self)

    def saved(self, state: Hashable) -> None:
        """Code that saves the state, sets a seed of its own and restores the state leaves the seed as it was."""
        self.was_read = True
        self._remember(state, self._seed)

    def restored(self, state: Hashable, find_start: Callable[[], bytes]) -> None:
        """A state that this process has not saved counts as a seed."""
        self.seeded(self._seeds_of_saved_states.get(state, Seed(self.name, find_start)))

    def _remember(self, state: Hashable, seed: Seed | None) -> None:
        known = self._seeds_of_saved_states
        known.pop(state, None)
        known[state] = seed
        if len(known) > _STATES_REMEMBERED:
            known.pop(next(iter(known)), None)

    def poll(self) -> Callable[[], object] | None:
        """Where a seed can be set unnoticed: a quick function whose answer changes when that happens."""
        return None

    @abc.abstractmethod
    def start_stream(self, entropy: bytes | None) -> None:
        """Seed the process-wide generator with these 32 bytes, or at random."""

    @abc.abstractmethod
    def get_state(self) -> Any:
        """The state of the process-wide generator, for `set_state`."""

    @abc.abstractmethod
    def set_state(self, state: Any) -> None: ...

    @abc.abstractmethod
    def snapshot(self) -> bytes:
        """The state of the process-wide generator, for `resume` in any process. Equal states give equal bytes."""

    @abc.abstractmethod
    def resume(self, snapshot: bytes) -> None: ...

    @abc.abstractmethod
    def position(self) -> object:
        """Something that changes when numbers are drawn from the process-wide generator."""

    @abc.abstractmethod
    def is_process_wide(self, generator: Any) -> bool: ...

    def seed_anew(self, entropies: Collection[int]) -> None:  # noqa: B027 (torch does not show its entropy.)
        """Give a random seed to every generator that comes from one of these answers of `entropy_for_a_generator`."""

    def seed_of(self, generator: Any) -> object:
        """Return what one of the user's generators was seeded with, if it keeps a record of that."""
        return None

    def identity_of(self, generator: Any) -> object:
        """An object that lives as long as the generator's state does, and is the same for all that draw from it."""
        return generator

    def holder_of_state(self, generator: Any) -> Any:
        """The generator, or that part of it which has all its state."""
        return generator

    @abc.abstractmethod
    def state_of(self, generator: Any) -> Any:
        """The state of one of the user's generators, as plain values that can be compared."""

    @abc.abstractmethod
    def was_seeded_between(self, before: Any, after: Any) -> bool:
        """Whether a generator got from one `state_of` to the other by way of a new seed, and not only by draws."""


class _InForce:
    """Caches the answer of `current_seeds`, with the polls that show whether it still holds."""

    seeds: tuple[Seed, ...] | None = None
    polls: tuple[tuple[Callable[[], object], object], ...] = ()


_in_force = _InForce()
# Those that this process has imported, by name.
libraries: dict[str, RandomLibrary] = {}


def _just_build(name: str, build: Callable[[], Any]) -> Any:
    return build()


# Makes the object of a `per_worker` handle with that name. A worker replaces this, as it is no task's doing.
build_once: Callable[[str, Callable[[], Any]], Any] = _just_build

# Is told of a library whose process-wide generator is being seeded. A child with concurrent tasks replaces this.
on_seed: Callable[[RandomLibrary], object] = id

_entropy_filters: list[Callable[[int], int]] = []


@contextlib.contextmanager
def entropy_passed_through(function: Callable[[int], int]) -> Iterator[None]:
    """Within, `function` gets the entropy of each generator that is made without a seed, and returns what to use."""
    _entropy_filters.append(function)
    try:
        yield
    finally:
        _entropy_filters.remove(function)


def is_entropy_wanted() -> bool:
    return bool(_entropy_filters)


def entropy_for_a_generator(fresh: int) -> int:
    for function in list(_entropy_filters):
        fresh = function(fresh)
    return fresh


def add_library(library: RandomLibrary) -> None:
    library.note_first_state()
    libraries[library.name] = library
    _in_force.seeds = None


def library_of(value: object) -> RandomLibrary | None:
    """The library of which `value` is a generator, if it is one."""
    for library in list(libraries.values()):
        if issubclass(type(value), library.generator_types):
            return library
    return None


def current_seeds() -> tuple[Seed, ...]:
    """The seed of each library that has one. This is asked for every call, so it is quick while nothing changes."""
    seeds = _in_force.seeds
    for poll, answer in _in_force.polls:
        if poll() != answer:
            seeds = None
    if seeds is None:
        known = [libraries[name] for name in sorted(libraries)]
        _in_force.polls = tuple((ask, ask()) for library in known if (ask := library.poll()))
        seeds = _in_force.seeds = tuple(seed for library in known if (seed := library.seed) and seed.digest)
    return seeds
