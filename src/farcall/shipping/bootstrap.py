"""The one way in which the client's farcall gets into another process.

It travels as source text, so it uses only the standard library. A "home" is a folder that holds the package.
"""

import importlib
import importlib.util
import io
import os
import shutil
import stat
import sys
import tempfile
import zipfile
from typing import Any


def unpack(archive: bytes, home: str) -> str:
    """Make a home at a place of the caller's choosing, and return it."""
    return _write(_files(archive), home)


def find_home(archive: bytes, digest: str) -> str:
    """Return the home of an installed farcall if it equals the client's, or else of a copy among temporary files."""
    files = _files(archive)
    own = {name: data for name, data in files.items() if name.startswith("farcall/")}
    for home in map(os.path.dirname, _package_folders("farcall")):
        if _holds(home, own) and _package_folders("cloudpickle"):
            return str(home)
    return _write(files, os.path.join(private_folder(), digest))


def load(home: str, module: str, package: str = "_farcall") -> Any:
    """Import a module under another package name, so that the process's own farcall, if any, is left alone."""
    if package not in sys.modules:
        root = type(sys)(package)
        root.__path__ = [os.path.join(home, "farcall")]
        sys.modules.setdefault(package, root)
    return importlib.import_module(f"{package}.{module}")


def call(digest: str, module: str, function: str, archive: bytes | None, /, *args: Any) -> Any:
    """Call a function of the client's farcall. Only a process's first call needs `archive`."""
    package = f"_farcall_{digest}"
    home = find_home(archive, digest) if archive and package not in sys.modules else ""
    return getattr(load(home, module, package), function)(*args)


def install(archive: bytes, digest: str) -> None:
    """Make the client's farcall the one that `import farcall` gives."""
    home = find_home(archive, digest)
    if os.path.join(home, "farcall") in _package_folders("farcall"):
        return
    sys.path.insert(0, home)
    # A cloudpickle that is already loaded stays: the engine holds on to it.
    for name in list(sys.modules):
        if name.partition(".")[0] == "farcall":
            del sys.modules[name]
    importlib.invalidate_caches()


def _files(archive: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def _package_folders(name: str) -> list[str]:
    if name in sys.modules:
        return list(getattr(sys.modules[name], "__path__", ()))
    spec = importlib.util.find_spec(name)
    return list(spec.submodule_search_locations or ()) if spec else []


def _holds(folder: str, files: dict[str, bytes]) -> bool:
    try:
        for name, data in files.items():
            with open(os.path.join(folder, name), "rb") as file:
                if file.read() != data:
                    return False
    except OSError:
        return False
    return True


def private_folder() -> str:
    """Return a temporary folder that only this user can write. Anyone may have taken the usual name first."""
    folder = os.path.join(tempfile.gettempdir(), f"farcall-runtime-{os.getuid()}")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022:
            return folder
    except OSError:
        pass
    return tempfile.mkdtemp(prefix="farcall-runtime-")


def _write(files: dict[str, bytes], folder: str) -> str:
    if _holds(folder, files):
        return folder
    draft = tempfile.mkdtemp(prefix=f"{os.path.basename(folder)}-", dir=os.path.dirname(folder))
    for name, data in files.items():
        os.makedirs(os.path.dirname(os.path.join(draft, name)), exist_ok=True)
        with open(os.path.join(draft, name), "wb") as file:
            file.write(data)
    try:
        os.rename(draft, folder)
    except OSError:
        if not _holds(folder, files):  # Not a lost race, but a folder that a temp cleaner has half emptied.
            return draft
        shutil.rmtree(draft)
    return folder


if __name__ == "__main__":
    # From a home: `python -P bootstrap.py MODULE FUNCTION ARGUMENT...`
    getattr(load(os.path.abspath(os.path.join(__file__, *[os.pardir] * 3)), sys.argv[1]), sys.argv[2])(*sys.argv[3:])
