"""A request in HyperQueue's terms."""

import math
from collections.abc import Mapping

# HyperQueue counts in ten-thousandths, and a request that rounds to none ends its server.
_STEPS = 10_000
_LARGEST_AMOUNT = 2**31
_NAMES = {"CPU": "cpus", "GPU": "gpus/nvidia", "memory": "mem"}


def amounts(resources: Mapping[str, float]) -> dict[str, str]:
    """A request under HyperQueue's names and in its units, rounded up."""
    steps = {"cpus": 1}
    for name, amount in resources.items():
        if amount > 0:
            units = math.ceil(amount / 2**20) if name == "memory" else amount
            steps[_NAMES.get(name, name)] = max(1, math.ceil(round(min(units, _LARGEST_AMOUNT) * _STEPS, 3)))
    return {name: f"{count / _STEPS:.4f}".removesuffix(".0000") for name, count in steps.items()}
