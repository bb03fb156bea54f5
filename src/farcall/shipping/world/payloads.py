"""Pickles edits in which some objects stand for others, such as for one that a worker's own import has made."""

import importlib
import io
import pickle
from collections.abc import Mapping
from typing import Any

from ...errors import UnpackError
from ...packing.parts import Packed, pack, unpack
from ...packing.pickler import Roots, this_process, unpack_error
from .edits import MODULE, Edit, Path, describe, follow
from .owners import is_own_module

# A substitute is one of these words, followed by what it needs. The calls that a journal keeps hold them.
# The object to use instead.
COPY = "copy"
# A module, the path to the object within, and the modules whose imports put it there.
ORIGINAL = "original"
# The arguments of `make_view`.
VIEW = "view"

# By the id of the object that each stands for.
Substitutes = Mapping[int, tuple[Any, ...]]


def pack_edits(
    edits: list[Edit], substitutes: Substitutes, roots: Roots | None = None
) -> tuple[bytes, Packed, list[Any]]:
    """Returns the payload, what it needs, and all the objects that it holds."""
    met: list[Any] = []

    def substitute(obj: object) -> object:
        met.append(obj)
        return substitutes.get(id(obj))

    ask = substitute if substitutes else met.append
    try:
        # A function of the user's module must find that module's globals as later changes leave them.
        content = list(map(tuple, edits))
        packed = pack(content, in_band=True, roots=roots, for_task=True, substitute=ask, receiver_has=is_own_module)
        held = [obj for obj in met if type(obj) is not pickle.PickleBuffer]
    finally:
        # CPython crashes if a `PickleBuffer` and its memoryview are left to the collector of cycles.
        met.clear()
    payload = b"".join(packed.pieces)
    return pickle.dumps(payload, 5) if substitutes else payload, packed._replace(pieces=[]), held


def load_edits(payload: bytes) -> list[Edit]:
    """The modules must be as their imports left them. Those that the edits name are imported."""
    loaded = unpack(payload)
    if type(loaded) is bytes:
        try:
            loaded = _SubstitutingUnpickler(io.BytesIO(loaded)).load()
        except (UnpackError, MemoryError):
            raise
        except Exception as error:
            raise unpack_error(error) from error
    edits = list(map(Edit._make, loaded))
    for edit in edits:
        if edit.path and edit.path[0][0] == MODULE:
            importlib.import_module(edit.path[0][1])
    return edits


class _SubstitutingUnpickler(pickle.Unpickler):
    """Loads edits, and puts in the place of each substitute the object in this process that it stands for."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._views: dict[int, tuple[object, object]] = {}

    def persistent_load(self, substitute: Any) -> Any:
        kind, *parts = substitute
        if kind == COPY:
            return parts[0]
        if kind == ORIGINAL:
            return _original(*parts)
        from ...packing.views.numpy import make_view

        return self._views.setdefault(id(substitute), (make_view(*parts), substitute))[0]


def _original(module: str, path: Path, plug_ins: list[str]) -> object:
    found: object = importlib.import_module(module)
    for plug_in in plug_ins:
        importlib.import_module(plug_in)
    try:
        for step in path:
            found = follow(found, step)
    except (LookupError, AttributeError, TypeError) as error:
        raise UnpackError(
            f"the script has put {describe(module, path)} in a second place, and {this_process()} lacks it: {error!r}"
        ) from error
    return found
