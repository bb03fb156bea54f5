"""Finds a batch scheduler that only a login shell knows of. `ssh HOST COMMAND` does not read the files for logins."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile

_SCHEDULERS = "sbatch", "qsub"
_SECONDS = 60
_REPORT = "import json, os, sys; open(sys.argv[1], 'w').write(json.dumps(dict(os.environ)))"


def find_scheduler() -> None:
    """If only a login's PATH has a scheduler, add that PATH, and the variables that only a login has.

    A scheduler needs such variables, as `SLURM_CONF` or `SGE_ROOT`. Those for Python are left out: they belong to
    whichever Python a login finds.
    """
    if not _has_scheduler(os.environ.get("PATH", "")) and _has_scheduler((login := _login_variables()).get("PATH", "")):
        os.environ["PATH"] = os.pathsep.join(filter(None, [os.environ.get("PATH"), login["PATH"]]))
        for name, value in login.items():
            if not name.startswith("PYTHON"):
                os.environ.setdefault(name, value)


def _has_scheduler(path: str) -> bool:
    return any(shutil.which(program, path=path) for program in _SCHEDULERS)


def _login_variables() -> dict[str, str]:
    """Return a login shell's variables, or none if it fails. It is one if its name starts with a dash."""
    shell = os.environ.get("SHELL") or "/bin/sh"
    with tempfile.NamedTemporaryFile() as report:
        words = [f"-{os.path.basename(shell)}", "-c", shlex.join([sys.executable, "-I", "-c", _REPORT, report.name])]
        quiet = subprocess.DEVNULL
        try:
            subprocess.run(words, executable=shell, stdin=quiet, stdout=quiet, stderr=quiet, timeout=_SECONDS)
            return dict(json.load(report))
        except (OSError, ValueError, subprocess.TimeoutExpired):
            return {}
