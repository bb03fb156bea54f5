"""`farcall run` with `--detach` or `--on`, which starts the script in another process or on another host."""

import argparse
import os
import sys

from ..backends.sites.site import find_site, site_for_backend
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
        status, address = _send(options)
    if options.detach and not status:
        print("Started. `farcall status`, `logs` and `cancel` take its address:", file=sys.stderr, flush=True)
        sys.stdout.buffer.write(os.fsencode(f"{address}\n"))
    return status


def _send(options: argparse.Namespace) -> tuple[int, RunAddress]:
    """`--on` names a host, or a site, which then also is the default of `--backend`."""
    from ..remote.client import run_on

    host, backend, journal = options.on, options.backend, options.journal
    if site := find_site(host, options.script):
        host, backend = site.host or host, backend or site.name
    used = find_site(backend, options.script) if backend else None
    if used and not journal and "$" in (journal := used.options.get("journal", "")):
        raise FarcallError(f"{used}: with --on, journal cannot use a variable. Write its path, from your home there.")
    named = [each for each in (site, used) if each]
    given = {"backend": backend, "journal": journal, "listed": options.file, "detach": options.detach}
    return run_on(host, options.script, options.arguments, sites=named, **given)


def _detach(script: str, arguments: list[str], backend: str | None, journal: str | None) -> tuple[int, RunAddress]:
    """Start the script apart from this terminal.

    Return its exit status if it fails at once, else 0; and its address.
    """
    journal = journal or os.environ.get("FARCALL_JOURNAL")
    if not journal and (site := site_for_backend(backend or os.environ.get("FARCALL_BACKEND") or "local", script)):
        journal = site.keywords().get("journal")
    journal = os.path.abspath(os.path.expanduser(journal or launches.default_journal(script)))
    words = [*([f"--backend={backend}"] if backend else []), "--", script, *arguments]
    with launches.claim(journal, journal) as record:
        keeper = launches.start(record, journal, words)
    status, output = launches.early_failure(keeper, journal)
    sys.stderr.buffer.write(output)
    return status, RunAddress(None, journal)
