"""Keys a data set that xarray reads lazily without the random names of its file manager and its locks."""

from . import KeyForm, is_a, with_state


def form_for(cls: type) -> KeyForm | None:
    if is_a(cls, "CachingFileManager"):
        return lambda manager, reduce: with_state(reduce(manager), lambda state: state[:-1], tuple)
    if is_a(cls, "SerializableLock", "CombinedLock"):
        return lambda lock, reduce: (cls, ())
    return None
