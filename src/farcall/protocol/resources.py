"""This module reads resource requests, and matches them against what workers offer."""

import collections
import math
import numbers
import re
from collections.abc import Iterable, Mapping

from ..errors import ResourceError

# A request has amounts by name, in order of the names, so that it can be a key.
Amounts = tuple[tuple[str, float], ...]

# A request with this amount is for so many nodes, each of which has the other amounts.
NODES = "node count"

_SLACK = 1e-9


def parse(resources: Mapping[str, object]) -> dict[str, float]:
    if not isinstance(resources, Mapping):
        raise ResourceError(f'resources must be a mapping such as {{"GPU": 1}}, not {resources!r}')
    amounts = {}
    for name, given in resources.items():
        if not isinstance(name, str) or not name.strip():
            raise ResourceError(f"a resource's name must be a non-empty string, not {name!r}")
        amount = parse_bytes(given) if name == "memory" and isinstance(given, str) else given
        if isinstance(amount, bool) or not isinstance(amount, numbers.Real) or not 0 <= float(amount) < math.inf:
            raise ResourceError(f"the amount of {name} must be a finite number, zero or more, not {given!r}")
        if name == "memory" and not isinstance(given, str) and 0 < float(amount) < 1024:
            raise ResourceError(f'memory={given} would be that many bytes. Give it a unit, as in "{given} GB".')
        amounts[name] = float(amount)
    return amounts


def parse_request(resources: Mapping[str, object]) -> Amounts:
    amounts = {"CPU": 1.0, **parse(resources)}
    if amounts.get("GPU", 0) > 1 and amounts["GPU"] % 1:
        raise ResourceError(f"ask for a fraction of one GPU or for whole GPUs, not {amounts['GPU']:g}")
    return tuple(sorted((name, amount) for name, amount in amounts.items() if amount or name == "CPU"))


def stated_threads(resources: Mapping[str, object]) -> int:
    """Return how many threads the `CPU` of a request stands for, or 0 if it states none."""
    return max(1, math.floor(parse(resources)["CPU"])) if "CPU" in resources else 0


def parse_bytes(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", text, re.IGNORECASE)
    if not match:
        raise ResourceError(f'cannot read {text!r} as a size; write it like "4 GB" or "512 MiB"')
    power = " kmgtp".index((match[2] or " ").lower())
    return float(match[1]) * int((1024 if match[3] else 1000) ** power)


def describe(resources: Iterable[tuple[str, float]]) -> str:
    return ", ".join(f"{name}: {describe_bytes(n) if name == 'memory' else f'{n:g}'}" for name, n in resources)


def describe_bytes(amount: float) -> str:
    return f"{amount / 1e9:.3g} GB" if amount < 999e9 else f"{amount / 1e12:.3g} TB"


def meets(totals: Mapping[str, float], request: Amounts) -> bool:
    return all(totals.get(name, 0) / amount + _SLACK >= 1 for name, amount in request if amount)


class Capacity:
    """A capacity is what the workers offer at one moment: for each, its slots and its totals.

    Some engines cannot list their workers. The capacity is then not known, and any request is taken to fit every slot.
    """

    def __init__(self, offers: Iterable[tuple[int, Mapping[str, float]]], *, is_known: bool = True) -> None:
        self.is_known = is_known
        alike = collections.Counter((slots, tuple(totals.items())) for slots, totals in offers)
        self._kinds = [(count, slots, dict(totals)) for (slots, totals), count in alike.items()]

    def slots_for(self, request: Amounts) -> int:
        """Return how many tasks of this request the workers can run at once."""
        asked = [(name, amount) for name, amount in request if amount and self.is_known]
        return sum(
            count * min([slots, *(int(totals.get(name, 0) / amount + _SLACK) for name, amount in asked)])
            for count, slots, totals in self._kinds
        )

    def most_of(self, name: str, *, beside: Amounts) -> float:
        """Return the most of a resource that a worker has which also meets a request."""
        return max((totals.get(name, 0) for _, _, totals in self._kinds if meets(totals, beside)), default=0)

    def explain_shortfall(self, request: Amounts) -> str:
        import difflib

        offered = [totals for _, _, totals in self._kinds]
        if not offered:
            return f"the cluster has no workers yet; the tasks need {{{describe(request)}}}"
        kinds = sorted({f"{{{describe(sorted(offer.items()))}}}" for offer in offered})
        text = f"no worker offers {{{describe(request)}}}. The workers offer {' or '.join(kinds[:8])}"
        known = {name for offer in offered for name in offer}
        folded = {name.lower(): name for name in known}
        for name, _ in request:
            if name not in known and (near := difflib.get_close_matches(name.lower(), folded, 1, 0.7)):
                text += f". Did you mean {folded[near[0]]!r} for {name!r}?"
        return text
