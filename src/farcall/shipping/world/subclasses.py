"""Lists the user's classes that derive from another of the user's, for the tasks that call `__subclasses__()`.

Such a task finds classes that no name leads to, so a worker must be given them all, in the order of their definition.
"""

from ...packing.inspection.places import WatchedPlaces
from .owners import is_users_class


def derived_classes() -> tuple[list[type], WatchedPlaces]:
    """Return the classes, and the places in which a new one would show."""
    known: dict[int, type] = {id(object): object}
    pending: list[type] = [object]
    for base in pending:
        new = [cls for cls in _subclasses_of(base) if id(cls) not in known]
        known.update((id(cls), cls) for cls in new)
        pending += new
    bases = list(filter(is_users_class, pending))
    places = WatchedPlaces()
    places.readers.append(lambda: [len(_subclasses_of(base)) for base in (object, *bases)])
    return [cls for base in bases for cls in _subclasses_of(base) if is_users_class(cls)], places


def _subclasses_of(base: type) -> list[type]:
    """This works for a metaclass too, whose own `__subclasses__` is not bound to it."""
    return type.__subclasses__(base)
