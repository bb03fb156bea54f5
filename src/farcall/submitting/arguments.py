"""This module holds a call's arguments, sorted by how they travel."""

from typing import Any, NamedTuple

from ..protocol.requests import Slot


class Arguments(NamedTuple):
    """These are a call's atoms, the values that it pickles, and the places of its dependencies.

    The order of the fields is part of the journal's keys.
    """

    # Atoms travel as they are. The place of anything else holds None.
    positional: list[Any]
    keywords: dict[str, Any]
    # What is pickled, and where it stands.
    slots: list[Slot]
    values: list[Any]
    # Where the call's inputs stand, each with its position among those.
    direct: list[tuple[Slot, int]]

    def after(self, first: object) -> "Arguments":
        """Return the arguments with one more at the front."""
        slots = [0, *map(_shifted, self.slots)]
        direct = [(_shifted(slot), position) for slot, position in self.direct]
        return Arguments([None, *self.positional], self.keywords, slots, [first, *self.values], direct)

    def as_given(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional arguments and keywords as the user gave them, except for the dependencies."""
        pickled = dict(zip(self.slots, self.values, strict=True))
        positional = [pickled.get(slot, value) for slot, value in enumerate(self.positional)]
        return positional, {slot: pickled.get(slot, value) for slot, value in self.keywords.items()}


def _shifted(slot: Slot) -> Slot:
    return slot + 1 if isinstance(slot, int) else slot
