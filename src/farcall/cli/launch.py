"""`farcall run` with `--detach` or `--on`, which starts the script in another process or on another host."""

import argparse
import os
import sys

from ..errors import FarcallError
from ..remote import launches
from ..remote.addresses import RunAddress


def launch(options: argparse.Namespace) -> int:
    script, backend = options.script, options.backend
    try:
        open(script, "rb").close()
    except OSError as error:
        raise FarcallError(f"cannot open the script {script}: {error.strerror}") from error
    for path in options.file:
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise FarcallError(f"--file: there is no file or folder {path!r}")
    if options.on is None:
        status, address = _detach(script, options.arguments, backend, options.journal)
    else:
        from ..remote.client import run_on

        given = {"backend": backend, "journal": options.journal, "listed": options.file, "detach": options.detach}
        status, address = run_on(options.on, script, options.arguments, **given)
    if options.detach and not status:
        print("Started. `farcall status`, `logs` and `cancel` take its address:", file=sys.stderr, flush=True)
        sys.stdout.buffer.write(os.fsencode(f"{address}\n"))
    return status


def _detach(script: str, arguments: list[str], backend: str | None, journal: str | None) -> tuple[int, RunAddress]:
    """Start the script apart from this terminal.

    Return its exit status if it fails at once, else 0; and its address.
    """
    journal = journal or os.environ.get("FARCALL_JOURNAL") or launches.default_journal(script)
    journal = os.path.abspath(os.path.expanduser(journal))
    words = [*([f"--backend={backend}"] if backend else []), "--", script, *arguments]
    with launches.claim(journal, journal) as record:
        keeper = launches.start(record, journal, words)
    status, output = launches.early_failure(keeper, journal)
    sys.stderr.buffer.write(output)
    return status, RunAddress(None, journal)
