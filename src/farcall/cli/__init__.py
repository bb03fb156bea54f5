"""The `farcall` command."""

import io
import os
import sys
from collections.abc import Sequence

from ..errors import FarcallError
from .arguments import parse


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(sys.argv[1:] if argv is None else list(argv))
    if options.command == "run":
        # The script's exceptions, Ctrl-C included, are Python's to report.
        from .run import run

        return run(options.script, options.arguments, options.backend, options.journal)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        if options.command == "doctor":
            from .doctor import doctor

            return doctor(options.backend, options.timeout)
        from .journals import report, status

        if options.command == "status":
            return status(options.journal, watch=options.watch, as_json=options.json)
        return report(options.journal, options.output)
    except FarcallError as error:
        print(f"farcall: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Otherwise Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
