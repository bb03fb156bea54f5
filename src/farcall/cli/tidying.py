"""`farcall forget`, `farcall keep` and `farcall prune`."""

from ..display import text
from ..journal import tidying


def forget(journal: str, stage: str) -> int:
    count = tidying.forget(journal, stage)
    print(f"Forgot {_results(count)} of {stage}. It and its dependents will run again.")
    return 0


def keep(journal: str, stages: list[str]) -> int:
    kept = tidying.keep(journal, stages)
    print(
        f"The next run takes the recorded results of {', '.join(kept.names) or 'all stages'} that have equal arguments."
    )
    if kept.has_earlier_formats:
        print("Those that an earlier version of farcall recorded are taken only if their code is unchanged.")
    return 0


def prune(journal: str) -> int:
    count, size = tidying.prune(journal)
    print(f"Dropped {_results(count)} that the script's latest start did not use, and freed {text.size(size)}.")
    return 0


def _results(count: int) -> str:
    return f"{count:,} result{'s' * (count != 1)}"
