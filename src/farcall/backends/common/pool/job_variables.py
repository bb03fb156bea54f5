"""This keeps the variables of a script's own job out of the jobs that the script submits.

The job notes all that the scheduler, the node and `setup=` have changed since it was submitted. Its script sees those
changes, and its further jobs do not.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

# This variable names the file with the changes.
_CHANGES = "FARCALL_JOB_CHANGES"


def note_changes(submitted_with: Mapping[str, str], file: Path) -> None:
    """Note how this job's variables differ from those, for this process and all that it starts."""
    pairs = {name: (submitted_with.get(name), os.environ.get(name)) for name in {*submitted_with, *os.environ}}
    file.write_text(json.dumps({name: (before, now) for name, (before, now) in pairs.items() if before != now}))
    os.environ[_CHANGES] = str(file)


def variables_for_jobs() -> dict[str, str]:
    """Return this process's variables without its job's changes. What the script has set since then stays."""
    variables: dict[str, str | None] = dict(os.environ)
    if file := variables.pop(_CHANGES, None):
        with contextlib.suppress(FileNotFoundError):  # A process may outlive the script and its folder.
            for name, (before, in_the_job) in json.loads(Path(file).read_text()).items():
                if variables.get(name) == in_the_job:
                    variables[name] = before
    return {name: value for name, value in variables.items() if value is not None}
