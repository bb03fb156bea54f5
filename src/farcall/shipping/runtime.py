"""Packs the client's farcall, for workers that lack it or have another version. `bootstrap.py` unpacks it."""

import functools
import hashlib
import io
import zipfile
from pathlib import Path
from typing import Any

import cloudpickle

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def archive() -> bytes:
    """A zip of cloudpickle and all of farcall, which the user's modules may import. Equal sources give equal bytes."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as zipped:
        for folder in _PACKAGE, Path(cloudpickle.__file__).parent:
            for path in sorted(folder.rglob("*.py")):
                entry = zipfile.ZipInfo(path.relative_to(folder.parent).as_posix())
                entry.external_attr = 0o644 << 16
                zipped.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, 1)
    return out.getvalue()


@functools.cache
def digest() -> str:
    return hashlib.sha256(archive()).hexdigest()[:32]


@functools.cache
def bootstrap_source() -> str:
    return (_PACKAGE / "shipping" / "bootstrap.py").read_text(encoding="utf-8")


# Run at each unpickling, so it is short, and compiles the bootstrap only once in a process.
_FIND_CALL = (
    "__import__('functools').partial((__import__('sys').modules.get(N)"
    " or exec(S, vars(M := type(__import__('sys'))(N)))"
    " or __import__('sys').modules.setdefault(N, M)).call, *A)"
)


class FarFunction:
    """Unpickles as a function of the client's farcall, with `archive()` or None as an extra first argument.

    It is only source text, so the two sides need not share a version of Python either.
    """

    def __init__(self, module: str, function: str) -> None:
        self.__name__ = function
        names = {"N": f"_farcall_bootstrap_{digest()}", "S": bootstrap_source(), "A": (digest(), module, function)}
        # The arguments of `eval` that give it.
        self.recipe = _FIND_CALL, names

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, self.recipe

    def __call__(self, *args: Any) -> Any:
        return eval(self.recipe[0], dict(self.recipe[1]))(*args)


class _Installer:
    """An object whose unpickling runs the bootstrap, and so installs the client's farcall."""

    def __reduce__(self) -> tuple[Any, ...]:
        source = f"{bootstrap_source()}\ninstall(ARCHIVE, DIGEST)\n"
        return exec, (source, {"__name__": "farcall_bootstrap", "ARCHIVE": archive(), "DIGEST": digest()})


def installer() -> object:
    """An object that unpickles as None, and leaves this farcall importable in the process that did so."""
    return _Installer()
