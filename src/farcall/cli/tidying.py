"""`farcall forget` and `farcall prune`."""

from ..display import text
from ..journal import tidying


def forget(journal: str, stage: str) -> int:
    count = tidying.forget(journal, stage)
    print(f"Forgot {_results(count)} of {stage}. It and its dependents will run again.")
    return 0


def prune(journal: str) -> int:
    count, size = tidying.prune(journal)
    print(f"Dropped {_results(count)} that the latest run did not use, and freed {text.size(size)}.")
    return 0


def _results(count: int) -> str:
    return f"{count:,} result{'s' * (count != 1)}"
