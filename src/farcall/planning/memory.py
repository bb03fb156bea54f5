"""This module decides what a task asks for after it was killed for memory."""

import math
from collections.abc import Iterable, Mapping

from ..work.resources import Amounts


def larger_request(
    request: Amounts, peak: float, offers: Iterable[Mapping[str, float]], obtainable: float
) -> Amounts | None:
    """Return a request with twice the memory or more, up to the largest worker's; or None if it has all that there is.

    Once it has all of a worker's memory it also gets all its CPUs, which keeps neighbours off.

    `offers` are the totals of the workers that meet the request, and `obtainable` is what a new one could have.
    """
    amounts = dict(request)
    asked = amounts.get("memory", 0)
    largest = max(offers, key=lambda offer: (offer.get("memory", 0), offer.get("CPU", 0)), default={})
    ceiling, cpus = max(obtainable, largest.get("memory", 0)), largest.get("CPU", 0)
    # To a power of two, so that tasks which were killed at about the same size share a request.
    above_peak = 2 ** math.ceil(math.log2(1.5 * peak)) if peak > asked else 0
    if memory := max(asked, min(max(2 * asked, above_peak), ceiling)):
        amounts["memory"] = memory
    if not obtainable and (memory >= ceiling or not memory):
        amounts["CPU"] = max(amounts["CPU"], cpus if ceiling else min(cpus, 2 * max(1, amounts["CPU"])))
    larger = tuple(sorted(amounts.items()))
    return None if larger == request else larger
