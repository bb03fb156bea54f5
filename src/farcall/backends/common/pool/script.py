"""The script that every job of a run starts with."""

import os
import shlex
from pathlib import Path

from ..spool.launch import UNFIT_MARK, shell_lines
from .dialect import SiteDialect
from .options import PoolOptions

# Schedulers read directives up to the first command, so nothing of the user's comes before one. It is Bash, because
# `module` and `conda` are its functions, which the client's own shell may not have passed on.
_TEMPLATE = """\
#!/bin/bash
farcall_arguments=("$(date +%s)" "$@")
set --
{prelude}
type module >/dev/null 2>&1 || for file in /etc/profile.d/*mod{{,ules}}.sh; do . "$file" 2>/dev/null; done
cd {cwd} 2>/dev/null
trap 'echo "{mark}setup= failed with status $?" >&2; exit 1' EXIT
set -e
eval {setup}
set +e
trap - EXIT
set -- {dialect} "${{farcall_arguments[@]}}"
{launch}"""


def write_script(dialect: SiteDialect, options: PoolOptions, launch: str = "") -> None:
    """Write a script that ends in the pool's worker, or else in the shell lines `launch`."""
    folder = Path(dialect.folder)
    text = _TEMPLATE.format(
        prelude=dialect.prepare(),
        cwd=shlex.quote(os.getcwd()),
        setup=shlex.quote(options.setup),
        mark=UNFIT_MARK,
        dialect=dialect.address(),
        launch=launch or shell_lines(folder, "backends.common.pool.worker", options.python, options.file_wait),
    )
    Path(dialect.script).write_bytes(os.fsencode(text))
    (folder / "logs").mkdir()
