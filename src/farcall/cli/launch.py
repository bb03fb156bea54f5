"""`farcall run` with `--detach` or `--on`, which starts the script in another process or on another host."""

import argparse
import os
import sys

from ..backends.connecting import is_batch_scheduler
from ..backends.sites.site import Site, find_site, site_for_backend
from ..errors import FarcallError
from ..remote import launches
from ..remote.addresses import RunAddress


def launch(options: argparse.Namespace) -> int:
    script = options.script
    try:
        open(script, "rb").close()
    except OSError as error:
        raise FarcallError(f"cannot open the script {script}: {error.strerror}") from error
    for path in options.file:
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise FarcallError(f"--file: there is no file or folder {path!r}")
    if options.on is None:
        status, address = _detach(options)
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
    given = {"backend": backend, "journal": journal, "detach": options.detach}
    given |= {"listed": options.file, "packages": options.package}
    scheduler = _scheduler(options, backend, [used, site])
    return run_on(host, options.script, options.arguments, sites=named, scheduler=scheduler, **given)


def _scheduler(options: argparse.Namespace, backend: str | None, sites: list[Site | None]) -> str | None:
    """Return the back end or the site that is to run the script as a job, or None if it runs as a plain process."""
    named = [site for site in sites if site]
    if not (options.detach and (options.as_job or any(site.as_job for site in named))):
        return None
    if backend and not sites[0] and is_batch_scheduler(backend):
        return backend
    for site in named:
        if any(map(is_batch_scheduler, site.backends)):
            return site.name
    raise FarcallError("--as-job needs a scheduler. Give --backend slurm, --backend gridengine, or a site with either.")


def _detach(options: argparse.Namespace) -> tuple[int, RunAddress]:
    """Start the script apart from this terminal.

    Return its exit status if it fails at once, else 0; and its address.
    """
    script, backend = options.script, options.backend or os.environ.get("FARCALL_BACKEND")
    journal = options.journal or os.environ.get("FARCALL_JOURNAL")
    site = site_for_backend(backend or "local", script)
    scheduler = _scheduler(options, backend, [site])
    if site and not journal:
        journal = site.keywords().get("journal")
    journal = os.path.abspath(os.path.expanduser(journal or launches.default_journal(script)))
    words = [*([f"--backend={backend}"] if backend else []), "--", script, *options.arguments]
    with launches.claim(journal, journal) as record:
        keeper = launches.start(record, journal, words, scheduler=scheduler)
    status, output = launches.early_failure(keeper, journal)
    sys.stderr.buffer.write(output)
    return status, RunAddress(None, journal)
