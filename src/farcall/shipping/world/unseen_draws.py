"""Refuses the numbers that a worker's import draws in place of those that the client's drew before farcall was there.

Nothing records the state in which such an import found a generator, so all that can be done is to compare the outcome.
"""

import contextlib
import io
import pickle
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import UnpackError
from ...packing.randomness.libraries import libraries, library_of

# On a worker, by each such module that has drawn: the checksums of its globals as its import left them.
_drawn: dict[str, dict[str, int]] = {}


@contextlib.contextmanager
def noticed(module: str) -> Iterator[None]:
    """Around a worker's import of a module whose import the client did not see. One that sets a seed repeats itself."""
    before = {name: (library.snapshot(), library.seed) for name, library in list(libraries.items())}
    yield
    for name, library in list(libraries.items()):
        snapshot, seed = before.get(name, (library.first_snapshot, library.first_seed))
        if (library.seed is seed or not library.seed) and library.snapshot() != snapshot:
            _drawn[module] = {key: checksum(value) for key, value in list(vars(sys.modules[module]).items())}


def check(module: str, checksums: Mapping[str, int]) -> None:
    """`checksums` are those of the client's globals that tasks can reach."""
    for name, expected in checksums.items():
        if _drawn.get(module, {}).get(name, expected) != expected:
            raise UnpackError(
                f"the module {module} draws random numbers on import, and a worker's {module}.{name} differs from the "
                f"script's.\nImport farcall before {module}, so that workers can draw the same numbers."
            )


def checksum(value: object) -> int:
    """That of the numbers and the lists of texts within `value`. It is the same in any process, and 0 for none."""
    if isinstance(value, type):
        value = [part for name, part in vars(value).items() if not name.startswith("_") and not callable(part)]
    summer = _Summer(io.BytesIO(), 5)
    with contextlib.suppress(Exception):  # Then it is that of the part before what cannot be pickled.
        summer.dump(value)
    return summer.total


class _Summer(pickle.Pickler):
    """A pickler is shown every object within another, and passes over each for which it is given an id."""

    total = 0

    def persistent_id(self, obj: Any) -> int | None:
        cls = type(obj)
        if cls in (int, float) or (cls in (list, tuple) and obj and set(map(type, obj)) <= {int, float}):
            content: Any = repr(obj).encode()
        elif cls is list and obj and set(map(type, obj)) == {str}:
            content = ascii(obj).encode()
        elif cls in (set, frozenset, bytes) or library_of(obj) or cls.__name__ == "memmap":
            content = b""
        elif cls.__module__ == "numpy" and hasattr(obj, "tobytes"):
            if obj.dtype.hasobject:
                return None
            content = obj if obj.ndim and obj.flags.c_contiguous and obj.dtype.kind in "biufc" else obj.tobytes()
        elif issubclass(cls, getattr(sys.modules.get("torch"), "Tensor", ())):
            content = obj.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8).numpy()
        else:
            return None
        self.total = zlib.crc32(content, self.total)
        return 0
