"""A data set that xarray reads lazily holds a file's manager and locks, each with a random name."""

from . import Form, is_a, with_state


def form_for(cls: type) -> Form | None:
    if is_a(cls, "CachingFileManager"):
        return lambda manager, reduce: with_state(reduce(manager), lambda state: state[:-1], tuple)
    if is_a(cls, "SerializableLock", "CombinedLock"):
        return lambda lock, reduce: (cls, ())
    return None
