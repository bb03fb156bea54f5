"""This is how a job that serves the spool starts: it finds a Python, and says why if the worker is unfit."""

import os
import re
import shlex
import sys
import time
from collections.abc import Sequence
from typing import Any

from .messages import FOLDERS

# The exit status of a job whose worker cannot serve this run. Its stderr says why, after the mark.
UNFIT, UNFIT_MARK = 78, "farcall: "

# Any Python 3 must be able to run this far.
_BOOT = f"""\
import os, sys, time
folder, module, version, cwd, file_wait, made_at, client_uid = sys.argv[1:8]
def unfit(text):
    sys.stderr.write({UNFIT_MARK!r} + "the worker %s %s\\n" % (os.uname()[1], text))
    sys.exit({UNFIT})
if "%d.%d" % sys.version_info[:2] != version:
    unfit("runs Python %d.%d and the client Python %s. Pass python= with an interpreter of that version."
          % (sys.version_info[:2] + (version,)))
deadline = min(time.time(), float(made_at)) + float(file_wait)
while not all(os.path.isdir(folder + "/" + name) for name in {("runtime", *FOLDERS)!r}):
    if time.time() > deadline:
        unfit("cannot see the shared folder %s. Pass shared_folder= with a folder that the client and "
              "all workers have under the same path." % os.path.dirname(folder))
    for known in (os.path.dirname(folder), folder):
        try: os.listdir(known)
        except OSError: pass
    time.sleep(0.1)
status = os.lstat(folder)
if status.st_uid not in (os.geteuid(), int(client_uid)) or status.st_mode & 0o077:
    unfit("runs no code from %s, which is not private to its user. Pass shared_folder= with a folder in which "
          "only you can write." % folder)
sys.path[:] = [entry for entry in sys.path if entry]
import runpy
main = runpy.run_path(folder + "/runtime/farcall/shipping/bootstrap.py")["load"](folder + "/runtime", module).main
try: os.chdir(cwd)
except OSError: pass
main(folder, float(file_wait), *sys.argv[8:])
os._exit(0)
"""


def shell_lines(folder: os.PathLike[str], module: str, python: Sequence[str] | None, file_wait: float) -> str:
    """Return lines for any POSIX shell, which end in `main(folder, file_wait, *"$@")` of a module of farcall's."""
    version = "{}.{}".format(*sys.version_info)
    choices = [python] if python else [[sys.executable], [f"python{version}"], ["python3"]]
    given = ["-c", _BOOT, os.fspath(folder), module, version, os.getcwd(), str(file_wait), str(time.time())]
    given.append(str(os.geteuid()))
    names = shlex.quote(" or ".join(words[0] for words in choices))
    lines = [
        f'set -- {shlex.join(given)} "$@"',
        *(f'command -v {shlex.quote(words[0])} >/dev/null && exec {shlex.join(words)} "$@"' for words in choices),
        f'echo "{UNFIT_MARK}the worker $(uname -n) has no "{names}". Pass python= with the workers\' interpreter." >&2',
        f"exit {UNFIT}",
    ]
    return "\n".join(lines) + "\n"


def python_command(python: Any) -> list[str] | None:
    """Check the option `python=`, and return it as a command."""
    if python is None:
        return None
    words = python if isinstance(python, list | tuple) else [python]
    if not words or not all(word and isinstance(word, str | os.PathLike) for word in words):
        raise TypeError(f"python must be a path, or a command as a list of words, not {python!r}")
    return [os.fspath(word) for word in words]


def why_unfit(stderr: str) -> str | None:
    """Return why a failed job's worker can run no batch at all, if that is the case."""
    found = re.search(f"^{UNFIT_MARK}(.*)", stderr, re.MULTILINE)
    return found[1] if found else None
