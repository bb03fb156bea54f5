"""This module makes the client's scratch folder, which goes away even if the client is killed."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..errors import BackendError
from ..system.children import APART, JANITOR


class Scratch:
    """A scratch folder is new, only this user can open it, and a process waits to remove it.

    It lies in the folder that the environment's `variable` names, else in `default`, else in the temporary folder.
    """

    def __init__(self, variable: str = "FARCALL_SCRATCH", prefix: str = "farcall-", default: str | None = None) -> None:
        parent = os.path.expanduser(os.environ.get(variable, "")) or default
        try:
            self.folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).resolve()
        except OSError as error:
            raise BackendError(f"cannot make a scratch folder ({error}); set {variable} to one") from error
        self._janitor = None
        with contextlib.suppress(OSError):  # Without a process to spare, only a killed client leaves files.
            self._janitor = subprocess.Popen(
                [*JANITOR, self.folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                **APART,
            )

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        if self._janitor:
            self._janitor.kill()  # Asked to end, one that is frozen would be waited for without end.
            self._janitor.communicate()
