"""Which device each batch gets. Engines only add up the amounts."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator

from ...errors import ResourceError
from ...system.machine import gpu_variable, usable_gpus, visible_gpus

_SLACK = 1e-9
_POLL_SECONDS = 0.1

# The share of each device, by its position.
Shares = dict[int, float]


class Gpus:
    """The devices of one machine, and what is free of each. Safe from any thread."""

    def __init__(self, declared: float) -> None:
        self._declared = declared
        # What may be offered to tasks. A device that this process cannot see may be another job's.
        self.total = usable_gpus(declared)
        count = math.ceil(self.total)
        self._devices = (visible_gpus() or list(map(str, range(count))))[:count]
        # AMD's runtime reads HIP's variable in preference to CUDA's.
        self._variables = {gpu_variable(), *({"HIP_VISIBLE_DEVICES"} & os.environ.keys())}
        self._free = [1.0] * count
        self._changed = threading.Condition()

    def take(self, amount: float) -> Shares | None:
        """None if it does not fit now. Fractions that add up may still not fit on any one device."""
        share, count = min(amount, 1), math.ceil(amount)
        with self._changed:
            # The fullest that fit, which keeps whole devices free.
            fitting = sorted((free, gpu) for gpu, free in enumerate(self._free) if free + _SLACK >= share)
            if len(fitting) < count:
                return None
            for _, gpu in fitting[:count]:
                self._free[gpu] -= share
            return {gpu: share for _, gpu in fitting[:count]}

    def give_back(self, shares: Shares) -> None:
        with self._changed:
            for gpu, share in shares.items():
                self._free[gpu] += share
            self._changed.notify_all()

    def env(self, shares: Shares) -> dict[str, str]:
        """The variables that show a process these devices and no others."""
        if not self._declared:
            return {}
        return dict.fromkeys(self._variables, ",".join(self._devices[gpu] for gpu in sorted(shares)))

    @contextlib.contextmanager
    def holding(self, amount: float, stopped: Callable[[], bool] = bool) -> Iterator[dict[str, str]]:
        """Wait until `amount` fits, and give its `env`. Raise `InterruptedError` if `stopped` says so first."""
        if math.ceil(amount) > len(self._devices):
            raise ResourceError(
                f"a task needs GPU: {amount:g}, but its worker may use only {self.total:g} of the "
                f"{self._declared:g} that it declares. Check the worker's {gpu_variable()}."
            )
        with self._changed:
            while (shares := self.take(amount)) is None:
                if stopped():
                    raise InterruptedError("the batch was stopped while it waited for a GPU")
                self._changed.wait(_POLL_SECONDS)
        try:
            yield self.env(shares)
        finally:
            self.give_back(shares)
