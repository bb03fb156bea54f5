"""The command line's grammar and help."""

import argparse
import textwrap
from os.path import expanduser
from typing import NoReturn

from .. import __version__
from ..display.text import harmless

_BACKENDS = (
    "local, slurm, gridengine, dask, dask://HOST:PORT, ray, ray://HOST:PORT, hq:///SERVER/DIR, dispy://HOST1,HOST2 "
    "or ssh://HOST1,HOST2"
)


class _Parser(argparse.ArgumentParser):
    """A parser whose complaints, which quote the user's words, are harmless to a terminal."""

    def error(self, message: str) -> NoReturn:
        super().error(harmless(message))


def parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="farcall",
        description="Run any Python function on any cluster, and finish.",
        epilog=_epilog(
            [
                "farcall doctor dask://scheduler:8786",
                "farcall run --journal job.farcall job.py",
                "farcall run --on HOST --detach --backend slurm job.py",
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

    def command_for_a_run(name: str, purpose: str, examples: list[str], exits: str) -> argparse.ArgumentParser:
        made = command(name, purpose, examples, exits)
        made.add_argument("journal", metavar="ADDRESS", help="JOURNAL, or HOST:JOURNAL to reach it over SSH")
        return made

    run = command(
        "run",
        "run a script with farcall.install() applied: here, detached or over SSH",
        [
            "tune.py --trials 100",
            "--backend dask://scheduler:8786 --journal job.farcall job.py",
            "--dry-run --journal job.farcall job.py",
            "--on HOST --detach --backend slurm --file data job.py",
        ],
        "the script's own; 0 once a detached one is under way; 2 if it cannot be started; 255 if the connection drops",
    )
    run.usage = "farcall run [-h] [OPTIONS] SCRIPT [ARGS ...]"
    run.add_argument("--backend", help=f"for executors that name none: a site of farcall.toml, {_BACKENDS}")
    run.add_argument("--journal", help="for executors that name none; the same command then resumes")
    run.add_argument("--dry-run", action="store_true", help="say what would be reused and what would run; run no task")
    run.add_argument("--detach", action="store_true", help="go on after logout, with a journal and a log")
    run.add_argument("--as-job", action="store_true", help="with --detach: run it as a batch job that renews itself")
    run.add_argument(
        "--on", metavar="HOST", help="send the script, its modules and its packages there with ssh; may be a site"
    )
    run.add_argument(
        "--file",
        type=expanduser,
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder that --on sends too, now and whenever it has changed",
    )
    run.add_argument(
        "--package",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="a package that --on sends too, which the script does not import by name",
    )
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="as after `python`")

    status = command_for_a_run(
        "status",
        "show the stages and failures of a journal's latest run, live or not",
        ["job.farcall", "job.farcall --watch", "job.farcall --json"],
        "0, or 2 if the journal cannot be read; with --watch, 1 if a task failed or the run stopped short",
    )
    status.add_argument("--watch", action="store_true", help="keep showing it until the run ends")
    status.add_argument("--json", action="store_true", help="print one line of JSON for each reading")

    report = command_for_a_run(
        "report",
        "write a self-contained HTML page about a journal's latest run",
        ["job.farcall -o job.html"],
        "0, or 2 if the journal cannot be read or the page cannot be written",
    )
    report.add_argument(
        "-o", "--output", type=expanduser, metavar="FILE", help="default: JOURNAL.html; - is standard output"
    )

    export = command_for_a_run(
        "export",
        "write a stage's arguments and results as CSV, JSON Lines or Parquet",
        ["job.farcall fit -o fit.csv", "HOST:job.farcall fit -o fit.parquet --run 2"],
        "0, or 2 if there is no such stage or the file cannot be written",
    )
    export.add_argument("stage", metavar="STAGE", help="a name, for all its stages, or one such as 'fit #2'")
    export.add_argument(
        "-o", "--output", type=expanduser, required=True, metavar="FILE", help="ends in .csv, .jsonl or .parquet"
    )
    export.add_argument("--run", type=int, metavar="N", help="as `farcall runs` numbers them; default: the latest")
    export.add_argument("--for-the-client", action="store_true", help=argparse.SUPPRESS)

    runs = command_for_a_run(
        "runs",
        "list a journal's runs, or say where one came from",
        ["job.farcall", "job.farcall 2", "job.farcall 2 model.py"],
        "0, or 2 if there is no such run or source",
    )
    runs.add_argument("run", nargs="?", type=int, metavar="N", help="show this run's command, commit and packages")
    runs.add_argument("file", nargs="?", metavar="FILE", help="print this source as it was in that run")

    logs = command_for_a_run(
        "logs",
        "print the output of a run, or of one task",
        ["job.farcall --follow", "HOST:job.farcall 'solve[317]'"],
        "0, or 2 if there is no such run or task; with --follow, 1 if the script failed or its client died",
    )
    logs.add_argument("task", nargs="?", metavar="TASK", help="as `farcall status` names it")
    logs.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")

    stack = command_for_a_run(
        "stack",
        "print where the running tasks are now",
        ["job.farcall", "HOST:job.farcall 'solve[317]'"],
        "0, or 2 if the run or the task is not running",
    )
    stack.add_argument("task", nargs="?", metavar="TASK", help="as `farcall status` names it")

    cancel = command_for_a_run(
        "cancel",
        "stop a run, so that it can resume later, or one of its tasks",
        ["job.farcall", "job.farcall 'solve[317]'"],
        "0 once it has stopped, or 2 if it is not running or is another user's",
    )
    cancel.add_argument("task", nargs="?", metavar="TASK", help="as `farcall status` names it")

    debug = command_for_a_run(
        "debug",
        "run a failed task again under pdb",
        ["job.farcall 'solve[317]'"],
        "1 if it failed again, 0 if not, or 2 if the journal does not hold the call",
    )
    debug.add_argument("task", metavar="TASK", help="as `farcall status` names it")

    fetch = command_for_a_run(
        "fetch",
        "merge another host's journal into the one in the working folder, and copy its log",
        ["HOST:job.farcall", "--outputs HOST:job.farcall"],
        "0, or 2 if it cannot be fetched",
    )
    fetch.add_argument("--outputs", action="store_true", help="also bring the files that tasks and the script wrote")

    forget = command_for_a_run(
        "forget",
        "have a stage and its dependents run again",
        ["job.farcall solve", "job.farcall 'score #2'"],
        "0, or 2 if the journal is in use or has no such stage",
    )
    forget.add_argument("stage", metavar="STAGE", help="a name, for all its stages, or one such as 'score #2'")

    keep = command_for_a_run(
        "keep",
        "have the next run take recorded results with equal arguments, whatever else has changed",
        ["job.farcall", "job.farcall solve score"],
        "0, or 2 if the journal is in use or has no such stage",
    )
    keep.add_argument("stages", nargs="*", metavar="STAGE", help="default: all")

    prune = command_for_a_run(
        "prune",
        "drop what the script's latest start did not use",
        ["job.farcall"],
        "0, 1 if you decline, or 2 if the journal is in use or its latest run did not finish",
    )
    prune.add_argument("--for-the-client", action="store_true", help=argparse.SUPPRESS)

    doctor = command(
        "doctor",
        "connect, list the workers, run a task and compare versions",
        ["", "physics", "dask://scheduler:8786", "ray://head:10001 --timeout 120"],
        "0 if tasks run, 1 if not, or 2 for a bad option of the back end",
    )
    doctor.add_argument(
        "backend", nargs="?", metavar="BACKEND", help=f"a site, {_BACKENDS}; default: $FARCALL_BACKEND, else local"
    )
    doctor.add_argument(
        "--timeout", type=seconds, help="seconds to connect, and again for tasks (default: 30, and 600 for a queue)"
    )

    options = parser.parse_args(argv)
    if options.command == "run":
        words = options.words[1:] if options.words[:1] == ["--"] else options.words
        if not words:
            run.error("name the script to run")
        if options.dry_run and (options.detach or options.on is not None):
            run.error(
                "--dry-run runs here and at once. Give it on the machine that has the journal, without --on or --detach"
            )
        if options.as_job and not options.detach:
            run.error("--as-job needs --detach")
        options.script, *options.arguments = words
    return options


def seconds(word: str) -> float:
    if not 0 < float(word) <= 86400:
        raise argparse.ArgumentTypeError(f"{word} is not between 0 and 86400 seconds")
    return float(word)


def _epilog(examples: list[str], exits: str) -> str:
    return "\n  ".join(["examples:", *examples]) + "\n\n" + textwrap.fill(f"exit status: {exits}", 79)
