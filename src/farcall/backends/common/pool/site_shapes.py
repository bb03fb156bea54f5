"""From a task's request to the kind of job that runs it, and to the time that such a job may have."""

import collections
import functools
import math
import re
import threading
import time

from ....errors import BackendError, ResourceError
from ....protocol.resources import NODES
from .dialect import Obstacle, Refused, SiteDialect, Totals, Words
from .options import PoolOptions
from .shapes import DEFAULT_TIME, UNLIMITED_TIME, Shape, Shapes

_MEBIBYTE = 1 << 20
# A supervisor and its child need a good part of this themselves.
_LEAST_MEMORY = 256 * _MEBIBYTE
# How much more than it asked for a task may be given, so that it can share a shape.
_NEAR = 1.5
_MOST_PER_GPU = 8
_EXACT = ("CPU", "GPU", NODES)
_BUSY_SECONDS = 60
_YEAR = 365 * 86400


class SiteShapes(Shapes):
    """Near requests share a shape here. The scheduler is asked about each new one."""

    def __init__(self, dialect: SiteDialect, options: PoolOptions) -> None:
        super().__init__()
        self._dialect, self._options = dialect, options
        self._lock = threading.Lock()
        # A scheduler that could not answer a question about time is spared further ones until then.
        self._busy_until = 0.0
        self._remembered = functools.lru_cache(4096)(self._find)

    def of(self, request: Totals, duration: float = 0) -> Shape:
        shape = self._remembered(tuple(sorted(request.items())))
        if shape.refusal:
            raise ResourceError(shape.refusal)
        if duration and duration >= min(self.allowed_time(shape, duration + 60), shape.longest_task):
            raise ResourceError(self._too_long(shape, duration))
        return shape

    def allowed_time(self, shape: Shape, seconds: float) -> float:
        if shape.stated_time:
            return shape.stated_time
        wanted = 60 * math.ceil(min(seconds, shape.longest_time, _YEAR) / 60)
        if wanted > shape.accepted_time and time.monotonic() > self._busy_until:
            with self._lock:
                if self._search_time(shape, wanted):
                    self._busy_until = time.monotonic() + _BUSY_SECONDS
        return UNLIMITED_TIME if seconds == shape.longest_time == math.inf else min(wanted, shape.longest_time)

    def most_memory(self) -> float:
        """Return the bytes of the largest node that a job may get. It does not ask the scheduler."""
        options = self._options
        return self._dialect.most_memory(None if callable(options.further) else options.users_words(self._dialect, {}))

    def _find(self, amounts: tuple[tuple[str, float], ...]) -> Shape:
        request = dict(amounts)
        for name in request.keys() - {"memory", *_EXACT}:
            if not re.fullmatch(r"\w[\w.-]*(:\w[\w.-]*)?", name):
                raise ResourceError(f"{name!r} cannot be the name of a resource in {self._dialect.name}")
        users, exact = self._options.users_words(self._dialect, request), _whole(request)
        # A device that tasks share needs CPUs and memory for them all.
        sharers = min(int(1 / request.get("GPU", 1) + 1e-9), _MOST_PER_GPU) or 1
        shared = _whole({name: amount * sharers for name, amount in request.items()})
        with self._lock:
            alike = [s for s in self.by_name.values() if s.users == users and s.totals.keys() == exact.keys()]
            shape = next((s for s in alike if _covers(s.totals, shared) or _covers(s.totals, exact)), None)
            if not shape:
                choices = [shared, exact]
                # The first request is taken at its word. Once a near one follows, more are likely to.
                if any(_covers(shared, s.totals) for s in alike):
                    choices = [_rounded(shared, steps=2), _rounded(shared, steps=16), *choices]
                shape = self._first_accepted([t for n, t in enumerate(choices) if t not in choices[:n]], users)
                self.by_name[shape.name] = shape
            shape.least = {name: min(amount, shape.least.get(name, amount)) for name, amount in request.items()}
        return shape

    def _first_accepted(self, choices: list[dict[str, float]], users: Words) -> Shape:
        """Try each size in each way. A site's reasons are in its own words, so only trying tells what it takes."""
        stated = self._dialect.stated_time(users)
        for totals in choices:
            ways, refusals = collections.deque(self._dialect.ways(totals, users)), []
            while ways:
                shape = Shape(str(len(self.by_name)), totals, users, ways, stated, longest_time=stated or math.inf)
                refusal = self._refusal_of(shape, stated) if stated else self._search_time(shape, DEFAULT_TIME)
                # The queue gives the last word on a time that the user has stated.
                if not refusal or refusal.may_pass or (stated and refusal.obstacle is Obstacle.TOO_LONG):
                    return shape
                refusals.append(refusal)
                ways.popleft()
        shape.refuse(self._dialect.name, str(refusals[0]))
        raise ResourceError(shape.refusal)

    def _search_time(self, shape: Shape, wanted: float) -> Refused | None:
        """Find by bisection how much of the wanted time a job may have. Return a refusal that is not about time.

        The limits of partitions do not tell, because a site may choose the partition by the time.
        """
        guess = wanted
        while shape.accepted_time < guess <= shape.longest_time:
            refusal = self._refusal_of(shape, guess)
            if not refusal:
                shape.accepted_time = guess
            elif refusal.may_pass or guess == 60:
                return refusal
            else:
                shape.limit_time(min(guess - 60, refusal.longest or math.inf), str(refusal))
            upper = int(min(wanted, shape.longest_time) // 60)
            if refusal and refusal.longest:
                guess = 60 * upper
            elif shape.accepted_time:
                guess = 60 * math.ceil((shape.accepted_time / 60 + upper) / 2)
            else:
                guess = 60  # The shortest job tells at once whether time is the obstacle at all.
        return None

    def _refusal_of(self, shape: Shape, lifetime: float) -> Refused | None:
        try:
            self._dialect.try_out(shape.ways[0], lifetime)
        except Refused as refusal:
            if refusal.obstacle is Obstacle.EVERY_JOB:
                raise BackendError(f"{self._dialect.name} refuses this executor's jobs: {refusal}") from None
            return refusal
        return None

    def _too_long(self, shape: Shape, duration: float) -> str:
        text = f"a task with a duration of {duration:g} s can never fit a job of {shape.longest_time:g} s, which is "
        text += (
            f"the most that {self._dialect.name} allows ({shape.limited_by})"
            if shape.limited_by
            else "the time= of this executor"
        )
        if all(shape.slow_starts):
            text += f", and of which its start takes {min(shape.slow_starts):.0f} s"
        return f"{text}. Allow longer jobs, or leave out duration= and have the task call farcall.checkpoint."


def _whole(request: Totals) -> dict[str, float]:
    """Round a request up to amounts that a scheduler can give."""
    totals: dict[str, float] = {name: max(1, math.ceil(amount - 1e-9)) for name, amount in request.items()}
    if "memory" in totals:
        totals["memory"] = max(_LEAST_MEMORY, math.ceil(totals["memory"] / _MEBIBYTE) * _MEBIBYTE)
    return totals


def _covers(totals: Totals, request: Totals) -> bool:
    return all(need <= totals[name] <= need * (1 if name in _EXACT else _NEAR) for name, need in request.items())


def _rounded(totals: Totals, steps: int) -> dict[str, float]:
    """Round each amount up to the next of `steps` steps between two powers of two."""
    units = {name: max(1, 2 ** (int(amount).bit_length() - 1) // steps) for name, amount in totals.items()}
    units |= dict.fromkeys(_EXACT, 1)
    return {name: math.ceil(amount / units[name]) * units[name] for name, amount in totals.items()}
