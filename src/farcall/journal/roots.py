"""This module finds the project's folder. Paths within it are recorded relative to it, so that it may move."""

import os
import sys
from pathlib import Path

from ..packing.inspection.ownership import is_installed


def project_root(journal: Path) -> str:
    """Return the script's folder, unless the journal lies above it, or in a working folder without the script."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    if not script or is_installed(script) or Path(script).is_relative_to(Path(sys.prefix, "bin")):
        return str(journal.parent)
    folder = Path(script).resolve().parent
    if folder.is_relative_to(journal.parent):
        return str(journal.parent)
    here = Path(os.path.realpath(os.curdir))
    is_apart = not folder.is_relative_to(here) and not here.is_relative_to(folder)
    return str(here if is_apart and journal.is_relative_to(here) else folder)
