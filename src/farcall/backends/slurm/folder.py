"""SLURM's own files in the run's shared folder: the jobs' script and their logs."""

import os
import shlex
from pathlib import Path

from ..common.spool.launch import UNFIT_MARK, shell_lines
from .commands import SCRIPT
from .options import SlurmOptions

# `sbatch` reads directives up to the first command, so nothing of the user's comes before one. Bash, because `module`
# and `conda` are its functions, which the client's own shell may not have passed on.
_TEMPLATE = """\
#!/bin/bash
farcall_arguments=("$(date +%s)" "$@")
set --
type module >/dev/null 2>&1 || for file in /etc/profile.d/*mod{{,ules}}.sh; do . "$file" 2>/dev/null; done
cd {cwd} 2>/dev/null
trap 'echo "{mark}setup= failed with status $?" >&2; exit 1' EXIT
set -e
eval {setup}
set +e
trap - EXIT
set -- "${{farcall_arguments[@]}}"
{launch}"""


class JobFiles:
    def __init__(self, path: Path) -> None:
        self.path, self.script = path, str(path / SCRIPT)
        # In a path with a backslash SLURM fills in no pattern, so the jobs of an array could not have a log each.
        self.allows_arrays = "\\" not in str(path)

    def create(self, options: SlurmOptions) -> None:
        launch = shell_lines(self.path, "backends.slurm.worker", options.python, options.file_wait)
        text = _TEMPLATE.format(
            cwd=shlex.quote(os.getcwd()), setup=shlex.quote(options.setup), mark=UNFIT_MARK, launch=launch
        )
        (self.path / "logs").mkdir()
        Path(self.script).write_bytes(os.fsencode(text))

    def arguments(self, array: int, size: int) -> list[str]:
        """For the `array`th submission. They end with the script."""
        if self.allows_arrays:
            log = f"{str(self.path).replace('%', '%%')}/logs/{array}_%a"
        else:
            log = self.log(array, 0).replace("\\", "\\\\")
        own = [
            f"--array=0-{size - 1}",
            "--chdir=/",
            f"--output={log}",
            f"--error={log}",
            "--no-requeue",
            "--ignore-pbs",
        ]
        return [*own, self.script]

    def log(self, array: int, index: int) -> str:
        return f"{self.path}/logs/{array}_{index}"
