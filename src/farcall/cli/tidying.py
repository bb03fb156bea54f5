"""`farcall forget`, `keep` and `prune`. The journal does the work, and these say what came of it."""

import sys

from ..display import text
from ..journal import tidying
from ..remote.addresses import RunAddress

_WORTH_ASKING = 3


def forget(journal: str, stage: str) -> int:
    count = tidying.forget(journal, stage)
    print(f"Forgot {text.counted(count, 'result')} of {text.harmless(stage)}. It and its dependents will run again.")
    return 0


def keep(journal: str, stages: list[str]) -> int:
    kept = tidying.keep(journal, stages)
    names = text.harmless(", ".join(kept.names)) or "all stages"
    print(f"The next run takes the recorded results of {names} that have equal arguments.")
    if not kept.names:
        print("That covers what has changed since they last ran. If a run has already met the change, name the stage.")
    if kept.has_earlier_formats:
        print("Those that an earlier version of farcall recorded are taken only if their code is unchanged.")
    return 0


def prune(journal: str, *, only_count: bool) -> int:
    """Say what would be dropped, and drop it. With `only_count`, the exit status says whether there is anything."""
    doomed, runs = tidying.count_prunable(journal)
    if doomed or runs:
        earlier = text.counted(runs, "earlier run")
        print(f"This drops {text.counted(doomed, 'result')}, and the tables and output of {earlier}.", flush=True)
    if only_count:
        return _WORTH_ASKING if doomed or runs else 0
    if (doomed or runs) and _can_ask() and not _agrees():
        return 1
    count, size = tidying.prune(journal)
    results = text.counted(count, "result")
    print(f"Dropped {results} that the script's latest start did not use, and freed {text.size(size)}.")
    return 0


def prune_on(address: RunAddress) -> int:
    """Prune a journal on another host. The terminal is on this side, and so is the question."""
    from ..remote import client

    if _can_ask():
        status = client.command_on(address, ["prune", "--for-the-client", "--", None])
        if status not in (0, _WORTH_ASKING):
            return status
        if status == _WORTH_ASKING and not _agrees():
            return 1
    return client.command_on(address, ["prune", "--", None])


def _can_ask() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


def _agrees() -> bool:
    print("Go on? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() in ("y", "yes"):
        return True
    print("Nothing was dropped.")
    return False
