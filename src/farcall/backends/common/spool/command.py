"""The command of a job that serves the spool. It finds a Python, and says why if the worker is unfit."""

import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from .worker import UNFIT, UNFIT_MARK

_SHELL = """\
test -e "$3/claims/$4" && exit
{setup}
{tries}
echo {mark}"the worker $(uname -n) has no "{names}". Pass python= with the workers' interpreter." >&2
exit {unfit}
"""
# Any Python 3 must be able to run this far.
_BOOT = """\
import os, sys, time
folder, key, version, cwd, file_wait, made_at = sys.argv[1:]
def unfit(text):
    sys.stderr.write({mark!r} + "the worker %s %s" % (os.uname()[1], text))
    sys.exit({unfit})
if "%d.%d" % sys.version_info[:2] != version:
    unfit("runs Python %d.%d and the client Python %s. Pass python= with an interpreter of that version."
          % (sys.version_info[:2] + (version,)))
deadline = min(time.time(), float(made_at)) + float(file_wait)
while not os.path.isdir(folder + "/runtime"):
    if time.time() > deadline:
        unfit("cannot see the shared folder %s. Pass shared_folder= with a folder that the client and "
              "all workers have under the same path." % os.path.dirname(folder))
    for known in (os.path.dirname(folder), folder):
        try: os.listdir(known)
        except OSError: pass
    time.sleep(0.1)
sys.path[:] = [entry for entry in sys.path if entry]
import runpy
load = runpy.run_path(folder + "/runtime/farcall/shipping/bootstrap.py")["load"]
main = load(folder + "/runtime", "backends.common.spool.worker").main
try: os.chdir(cwd)
except OSError: pass
main(folder, key, float(file_wait))
os._exit(0)
"""


class Commands:
    def __init__(self, folder: Path, python: Sequence[str] | None, file_wait: float, setup: str) -> None:
        """`setup` is shell lines. They leave it in the folder to work in, should the worker lack the client's."""
        version = "{}.{}".format(*sys.version_info)
        choices = [python] if python else [[sys.executable], [f"python{version}"], ["python3"]]
        tries = [f'command -v {shlex.quote(words[0])} >/dev/null && exec {shlex.join(words)} "$@"' for words in choices]
        names = shlex.quote(" or ".join(words[0] for words in choices))
        shell = _SHELL.format(setup=setup, tries="\n".join(tries), names=names, mark=repr(UNFIT_MARK), unfit=UNFIT)
        boot = _BOOT.format(mark=UNFIT_MARK, unfit=UNFIT)
        self._head = ["/bin/sh", "-c", shell, "farcall", "-c", boot, str(folder)]
        self._tail = [version, os.getcwd(), str(file_wait), str(time.time())]

    def of(self, key: str) -> list[str]:
        return [*self._head, key, *self._tail]


def why_unfit(error: str) -> str | None:
    """From a failed job's error: why its worker can run no batch at all, if that is the case."""
    found = re.search(f"^{UNFIT_MARK}(.*)", error, re.MULTILINE)
    return found[1] if found else None
