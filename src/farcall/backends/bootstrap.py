"""Gets the modules of `farcall.worker` running in an engine's process that has no farcall, or another one.

Everything here travels as source text, so the two sides need not share a version of Python either.
"""

import functools
from pathlib import Path
from typing import Any

from ..shipping import runtime
from ..worker.resident import PART_SIZE, read_parts

__all__ = ["PART_SIZE", "FarFunction", "loader_source", "read_parts"]

_LOAD = """

def load(module, archive):
    if PACKAGE not in sys.modules:
        with zipfile.ZipFile(io.BytesIO(archive() if callable(archive) else archive)) as zipped:
            files = {name: zipped.read(name) for name in zipped.namelist()}
        own = {name: data for name, data in files.items() if name.startswith("farcall/")}
        homes = [os.path.dirname(folder) for folder in _package_folders("farcall")]
        same = [home for home in homes if _holds(home, own) and _package_folders("cloudpickle")]
        package = type(sys)(PACKAGE)
        package.__path__ = [os.path.join(same[0] if same else _unpacked(files, DIGEST), "farcall", "worker")]
        sys.modules.setdefault(PACKAGE, package)
    return importlib.import_module(PACKAGE + "." + module)


def call(module, function, archive, /, *args, **kwargs):
    return getattr(load(module, archive), function)(*args, **kwargs)
"""

# Run at each unpickling, so it is short, and compiles the loader only once in a process.
_FIND_CALL = (
    "__import__('functools').partial((__import__('sys').modules.get(N)"
    " or exec(S, vars(M := type(__import__('sys'))(N)))"
    " or __import__('sys').modules.setdefault(N, M)).call, *A)"
)


@functools.cache
def loader_source() -> str:
    """Source that defines `load(module, archive)`, which returns that module of `farcall.worker`.

    `archive` is `runtime.archive()`, or a function that returns it. Only a process's first call uses it.
    """
    unpacking = (Path(runtime.__file__).parent / "bootstrap.py").read_text()
    return f"{unpacking}\nDIGEST = {runtime.digest()!r}\nPACKAGE = '_farcall_worker_' + DIGEST\n{_LOAD}"


class FarFunction:
    """Unpickles as a function of `farcall.worker`, with `load`'s `archive` as an extra first argument."""

    def __init__(self, module: str, function: str) -> None:
        self.__name__ = function
        self._names = {
            "N": f"_farcall_loader_{runtime.digest()}",
            "S": loader_source(),
            "A": (module, function),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (_FIND_CALL, self._names)

    def __call__(self, archive: Any, /, *args: Any, **kwargs: Any) -> Any:
        return eval(_FIND_CALL, dict(self._names))(archive, *args, **kwargs)
