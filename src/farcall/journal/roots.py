"""This module finds the project's folder. Paths within it are recorded relative to it, so that it may move."""

import os
import sys
from pathlib import Path

from ..packing.inspection.ownership import is_installed


def copied_folder() -> str:
    """Return the folder of which hosts get a copy: the script's if it holds the working folder, and else that."""
    return project_root(Path.cwd() / "journal")


def project_root(journal: Path) -> str:
    """Return the project's folder of the script that this process runs."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if not script or is_installed(script) or Path(script).is_relative_to(Path(sys.prefix, "bin")):
        return str(journal.parent)
    return root_for(journal, script, os.curdir)


def root_for(journal: Path, script: str, working_folder: str) -> str:
    """Return the script's folder, unless the journal lies above it, or in a working folder without the script."""
    folder = Path(script).resolve().parent
    if folder.is_relative_to(journal.parent):
        return str(journal.parent)
    here = Path(os.path.realpath(working_folder))
    is_apart = not folder.is_relative_to(here) and not here.is_relative_to(folder)
    return str(here if is_apart and journal.is_relative_to(here) else folder)
