"""The command line's grammar and help."""

import argparse
import textwrap
from os.path import expanduser

from .. import __version__

_BACKENDS = "local, slurm, dask, dask://HOST:PORT, ray, ray://HOST:PORT, hq:///SERVER/DIR or dispy://HOST1,HOST2"


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="farcall",
        description="Run any Python function on any cluster, and finish.",
        epilog=_epilog(
            [
                "farcall doctor dask://scheduler:8786",
                "farcall run --journal job.farcall job.py",
                "farcall status job.farcall --watch",
                "farcall report job.farcall -o job.html",
            ],
            "see `farcall COMMAND --help`",
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"farcall {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str, examples: list[str], exits: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            epilog=_epilog([f"farcall {name} {example}".rstrip() for example in examples], exits),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    run = command(
        "run",
        "run a script with farcall.install() applied",
        ["tune.py --trials 100", "--backend dask://scheduler:8786 --journal job.farcall job.py"],
        "the script's own, or 2 if it cannot be opened",
    )
    run.usage = "farcall run [-h] [--backend BACKEND] [--journal JOURNAL] SCRIPT [ARGS ...]"
    run.add_argument("--backend", help=f"for executors that name none: {_BACKENDS}")
    run.add_argument("--journal", type=expanduser, help="for executors that name none; the same command then resumes")
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="as after `python`")

    status = command(
        "status",
        "show the stages and failures of a journal's latest run, live or not",
        ["job.farcall", "job.farcall --watch", "job.farcall --json"],
        "0, or 2 if the journal cannot be read; with --watch, 1 if a task failed or the run stopped short",
    )
    status.add_argument("journal", type=expanduser, metavar="JOURNAL")
    status.add_argument("--watch", action="store_true", help="keep showing it until the run ends")
    status.add_argument("--json", action="store_true", help="print one line of JSON for each reading")

    report = command(
        "report",
        "write a self-contained HTML page about a journal's latest run",
        ["job.farcall -o job.html"],
        "0, or 2 if the journal cannot be read or the page cannot be written",
    )
    report.add_argument("journal", type=expanduser, metavar="JOURNAL")
    report.add_argument(
        "-o", "--output", type=expanduser, metavar="FILE", help="default: JOURNAL.html; - is standard output"
    )

    doctor = command(
        "doctor",
        "connect, list the workers, run a task and compare versions",
        ["", "dask://scheduler:8786", "ray://head:10001 --timeout 120"],
        "0 if tasks run, 1 if not",
    )
    doctor.add_argument(
        "backend", nargs="?", metavar="BACKEND", help=f"{_BACKENDS}; default: $FARCALL_BACKEND, else local"
    )
    doctor.add_argument(
        "--timeout", type=seconds, default=30.0, help="seconds to connect, and again for tasks (default: 30)"
    )

    options = parser.parse_args(argv)
    if options.command == "run":
        words = options.words[options.words[:1] == ["--"] :]
        if not words:
            run.error("name the script to run")
        options.script, *options.arguments = words
    return options


def seconds(word: str) -> float:
    if not 0 < float(word) <= 86400:
        raise argparse.ArgumentTypeError(f"{word} is not between 0 and 86400 seconds")
    return float(word)


def _epilog(examples: list[str], exits: str) -> str:
    return "\n  ".join(["examples:", *examples]) + "\n\n" + textwrap.fill(f"exit status: {exits}", 79)
