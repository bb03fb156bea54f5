"""The variables that tell numerical libraries how many threads to start.

Left alone, each library in each child would start a thread for every core of the machine. They read these variables
when they are loaded, so a child gets them at its start.
"""

import functools
import os
from collections.abc import Mapping

from ..checkpoints import IN_A_TASK

_OPENMP = "OMP_NUM_THREADS"
# Where one of these is not set, its library takes OpenMP's count.
_FOLLOW_OPENMP = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
# Rayon is the pool of most libraries that are written in Rust.
_OTHERS = ("VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS")
THREAD_VARIABLES = (_OPENMP, *_FOLLOW_OPENMP, *_OTHERS)


@functools.cache
def thread_limits(threads: int) -> Mapping[str, str]:
    """Return the variables that give every library this many threads."""
    return dict.fromkeys(THREAD_VARIABLES, str(threads))


def exported_counts() -> dict[str, str]:
    """Return the counts that the user has set for this process. Within a task there are none: farcall set those."""
    if IN_A_TASK in os.environ:
        return {}
    counts = {name: os.environ[name] for name in THREAD_VARIABLES if os.environ.get(name)}
    if _OPENMP in counts:
        outermost = counts[_OPENMP].partition(",")[0]  # OpenMP takes a count for each level of nesting.
        return dict.fromkeys(_FOLLOW_OPENMP, outermost) | counts
    return counts
