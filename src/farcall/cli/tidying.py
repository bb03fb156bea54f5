"""`farcall forget`, `keep` and `prune`. The journal does the work, and these say what came of it."""

from ..display import text
from ..journal import tidying


def forget(journal: str, stage: str) -> int:
    count = tidying.forget(journal, stage)
    print(f"Forgot {text.counted(count, 'result')} of {text.harmless(stage)}. It and its dependents will run again.")
    return 0


def keep(journal: str, stages: list[str]) -> int:
    kept = tidying.keep(journal, stages)
    names = text.harmless(", ".join(kept.names)) or "all stages"
    print(f"The next run takes the recorded results of {names} that have equal arguments.")
    if kept.has_earlier_formats:
        print("Those that an earlier version of farcall recorded are taken only if their code is unchanged.")
    return 0


def prune(journal: str) -> int:
    count, size = tidying.prune(journal)
    results = text.counted(count, "result")
    print(f"Dropped {results} that the script's latest start did not use, and freed {text.size(size)}.")
    return 0
