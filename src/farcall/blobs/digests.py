"""This module computes the digest by which equal content is sent once. It holds within one run only."""

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Any

import xxhash

from ..system.files import size_of, slices

_SLICE, _WORTH_A_THREAD, _MOST_THREADS = 2 << 20, 8 << 20, 4


def digest_of(parts: Sequence[Any]) -> str:
    size = size_of(parts)
    if size >= 2 * _WORTH_A_THREAD:
        return _on_several_cores(parts, min(size // _WORTH_A_THREAD, _MOST_THREADS, os.cpu_count() or 1))
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def _on_several_cores(parts: Sequence[Any], cores: int) -> str:
    """Hash in threads. Each submit reads all of a large argument, which may have changed, and one core is too slow."""
    views = list(slices(parts, _SLICE))
    digests: dict[int, bytes] = {}
    positions = iter(range(len(views)))

    def work() -> None:
        for position in positions:
            hasher = xxhash.xxh3_128()
            hasher.update(views[position])
            digests[position] = hasher.digest()

    threads = []
    with contextlib.suppress(RuntimeError):  # No more threads are allowed, so this one does the rest.
        for _ in range(cores - 1):
            thread = threading.Thread(target=work, name="farcall-digest", daemon=True)
            thread.start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    # The seed tells this from a small value that consists of these digests.
    return xxhash.xxh3_128_hexdigest(b"".join([digests[position] for position in range(len(views))]), seed=1)
