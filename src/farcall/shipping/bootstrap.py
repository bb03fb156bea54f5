"""Makes the client's farcall importable. It travels as source text, so it uses only the standard library."""

import importlib
import importlib.util
import io
import os
import shutil
import stat
import sys
import tempfile
import zipfile


def install(archive: bytes, digest: str) -> None:
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
        files = {name: zipped.read(name) for name in zipped.namelist()}
    own = {name: data for name, data in files.items() if name.startswith("farcall/")}
    if any(_holds(os.path.dirname(folder), own) for folder in _package_folders("farcall")):
        if not _package_folders("cloudpickle"):
            sys.path.append(_unpacked(files, digest))
        return
    sys.path.insert(0, _unpacked(files, digest))
    # A cloudpickle that is already loaded stays: the engine holds on to it.
    for name in list(sys.modules):
        if name.partition(".")[0] == "farcall":
            del sys.modules[name]
    importlib.invalidate_caches()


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


def _private_folder() -> str:
    """A folder that only this user can write. Anyone may have taken the usual name first."""
    folder = os.path.join(tempfile.gettempdir(), f"farcall-runtime-{os.getuid()}")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        found = os.lstat(folder)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022:
            return folder
    except OSError:
        pass
    return tempfile.mkdtemp(prefix="farcall-runtime-")


def _unpacked(files: dict[str, bytes], digest: str) -> str:
    parent = _private_folder()
    folder = os.path.join(parent, digest)
    if _holds(folder, files):
        return folder
    draft = tempfile.mkdtemp(prefix=f"{digest}-", dir=parent)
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
