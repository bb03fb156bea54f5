"""The Python API cannot list workers, so they are known by the tasks that have lately run on them."""

import collections
import time
from collections.abc import Iterable, Mapping

from ..base import Worker

_MEMORY_SECONDS = 30
_FEWEST_SLOTS, _GROWTH = 2, 3


class Census:
    """Each worker has at least the slots and resources that its tasks have held at once."""

    def __init__(self) -> None:
        # The most of each that was held, and when; under None, the number of tasks.
        self._peaks: dict[str, dict[str | None, tuple[float, float]]] = {}
        self.seen: list[Worker] = []

    def note(self, running: Iterable[tuple[str, Mapping[str, float]]]) -> None:
        """`running` has a worker's name and a request for each task. An idle spell says nothing of the cluster."""
        held: dict[str, dict[str | None, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
        for name, request in running:
            for resource, amount in (None, 1), *request.items():
                held[name][resource] += amount
        if not held:
            return
        now = time.monotonic()
        for name, peaks in list(self._peaks.items()):
            self._peaks[name] = {kind: peak for kind, peak in peaks.items() if now < peak[1] + _MEMORY_SECONDS}
        for name, amounts in held.items():
            peaks = self._peaks.setdefault(name, {})
            peaks.update({kind: (amount, now) for kind, amount in amounts.items() if amount >= peaks.get(kind, [0])[0]})
        self._peaks = {name: peaks for name, peaks in self._peaks.items() if None in peaks}
        self.seen = [
            Worker(name, int(peaks[None][0]), {kind: peak[0] for kind, peak in peaks.items() if kind})
            for name, peaks in self._peaks.items()
        ]

    def forget(self, name: str) -> None:
        self._peaks.pop(name, None)
        self.seen = [worker for worker in self.seen if worker.name != name]

    def workers(self, taken: int, waiting: int) -> list[Worker]:
        """Those that were seen, and one that stands for the rest: more slots while no batch has to wait."""
        seen = self.seen
        slots = sum(worker.slots for worker in seen)
        unseen = _GROWTH * taken if not waiting and taken >= max(slots, _FEWEST_SLOTS) else _FEWEST_SLOTS - slots
        return [*seen, Worker("HyperQueue", unseen, {})] if unseen > 0 else seen
