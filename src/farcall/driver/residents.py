"""Tells workers which `share` and `per_worker` objects they can let go of."""

from collections.abc import Iterable

from ..packing.leases import ResidentKey, is_leased

_MOST_KEYS = 1024


class HeldResidents:
    """No message reaches all workers. So each reply names some that its worker holds, and later batches answer."""

    def __init__(self) -> None:
        # By key: in how many more batches to name it, once it has no lease.
        self._mentions: dict[ResidentKey, int] = {}

    def note(self, keys: Iterable[ResidentKey], slots: int) -> None:
        for key in keys:
            self._mentions[key] = 4 * slots
        while len(self._mentions) > _MOST_KEYS:
            del self._mentions[next(iter(self._mentions))]

    def dropped(self) -> list[ResidentKey]:
        if not self._mentions:
            return []
        keys = [key for key in self._mentions if not is_leased(key)]
        for key in keys:
            self._mentions[key] -= 1
            if self._mentions[key] <= 0:
                del self._mentions[key]
        return keys
