"""The part of farcall that a worker needs, for workers that lack it or have another version."""

import functools
import hashlib
import io
import zipfile
from pathlib import Path
from typing import Any

import cloudpickle

_PACKAGE = Path(__file__).parents[1]
_WORKER_SIDE = (
    "__init__.py",
    "errors.py",
    "packing/**/*.py",
    "shipping/**/*.py",
    "worker/**/*.py",
    "integrations/__init__.py",
    "integrations/install*.py",
)


@functools.cache
def archive() -> bytes:
    """A zip of the worker's side of farcall and of cloudpickle. Equal sources give equal bytes."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as zipped:
        for folder, patterns in (_PACKAGE, _WORKER_SIDE), (Path(cloudpickle.__file__).parent, ("*.py",)):
            for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
                entry = zipfile.ZipInfo(path.relative_to(folder.parent).as_posix())
                entry.external_attr = 0o644 << 16
                zipped.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return out.getvalue()


@functools.cache
def digest() -> str:
    return hashlib.sha256(archive()).hexdigest()[:32]


class _Installer:
    def __reduce__(self) -> tuple[Any, ...]:
        source = (_PACKAGE / "shipping" / "bootstrap.py").read_text() + "\ninstall(ARCHIVE, DIGEST)\n"
        return exec, (source, {"__name__": "farcall_bootstrap", "ARCHIVE": archive(), "DIGEST": digest()})


def installer() -> object:
    """An object that unpickles as None, and leaves this farcall importable in the process that did so."""
    return _Installer()
