"""The `farcall` command: it parses the words, runs one command here or over SSH, and reports any error.

A command's module is imported only when it is needed, so that each starts quickly. Commands raise their errors, and
`main` prints them as one plain message, without a traceback or a terminal's escape sequences.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from ..display.text import harmless
from ..errors import FarcallError
from ..remote.addresses import RunAddress, checked_host
from .arguments import parse

# The commands that run the user's code, and so need the run's own packages and the terminal's input.
_AS_THE_RUN = ("debug",)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    words = sys.argv[1:] if argv is None else list(argv)
    options = parse(words)
    if options.command == "run" and not options.detach and options.on is None:
        # The script's exceptions, Ctrl-C included, are Python's to report.
        from .run import run

        return run(options.script, options.arguments, options.backend, options.journal, is_dry=options.dry_run)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        return _dispatch(options, words)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Otherwise Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        print(f"farcall: {harmless(_explained(error))}", file=sys.stderr)
        return 2


def _explained(error: Exception) -> str:
    """Return the message of an error. The library refuses bad input with these kinds, and any other is named."""
    if isinstance(error, FarcallError | OSError | ValueError | TypeError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _dispatch(options: argparse.Namespace, words: list[str]) -> int:
    if options.command == "run":
        from .launch import launch

        return launch(options)
    if options.command == "doctor":
        from .doctor import doctor

        return doctor(options.backend, options.timeout)
    address = RunAddress.parse(options.journal)
    return _elsewhere(address, options, words) if address.host else _here(address.journal, options)


def _elsewhere(address: RunAddress, options: argparse.Namespace, words: list[str]) -> int:
    """Run a command for a journal on another host. Most run there just as they were typed."""
    from ..backends.sites.site import find_site
    from ..remote import client
    from .journals import write_page

    if (site := find_site(str(address.host), None)) and site.host:
        address = RunAddress(checked_host(site.host), address.journal)
    if options.command == "fetch":
        return client.fetch(address, outputs=options.outputs)
    if options.command == "report":
        page = io.BytesIO()
        status = client.command_on(address, ["report", "-o", "-", None], output=page)
        return status or write_page(page.getvalue(), options.output or f"{os.path.basename(address.journal)}.html")
    if options.command == "export":
        from .export import export_from

        return export_from(address, options)
    if options.command == "prune":
        from .tidying import prune_on

        return prune_on(address)
    at = words.index(options.journal)
    return client.command_on(address, [*words[:at], None, *words[at + 1 :]], as_the_run=options.command in _AS_THE_RUN)


def _here(journal: str, options: argparse.Namespace) -> int:
    """Run a command for a journal on this machine."""
    from ..remote.launches import await_journal, read_launch

    match options.command:
        case "fetch":
            raise FarcallError(f"{journal} is on this machine. fetch takes HOST:JOURNAL.")
        case "logs":
            from .logs import logs

            return logs(journal, options.task, follow=options.follow)
        case "cancel" if options.task is None:
            from .cancel import cancel

            return cancel(journal)
    # A script that is a job has a status before it has a journal.
    if not (options.command == "status" and (launch := read_launch(journal)) and launch.as_job):
        await_journal(journal, patiently=getattr(options, "watch", False))
    match options.command:
        case "status":
            from .journals import status

            return status(journal, watch=options.watch, as_json=options.json)
        case "report":
            from .journals import report

            return report(journal, options.output)
        case "export":
            from .export import export

            return export(journal, options)
        case "runs":
            from .runs import runs

            return runs(journal, options.run, options.file)
        case "cancel":
            from .cancel import cancel_task

            return cancel_task(journal, options.task)
        case "stack" | "debug":
            from .inside import debug, stack

            return (stack if options.command == "stack" else debug)(journal, options.task)
        case "forget":
            from .tidying import forget

            return forget(journal, options.stage)
        case "keep":
            from .tidying import keep

            return keep(journal, options.stages)
        case "prune":
            from .tidying import prune

            return prune(journal, only_count=options.for_the_client)
    raise AssertionError(options.command)
