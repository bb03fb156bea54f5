"""Small blobs travel within each batch that needs them.

Stored on the engine, a few bytes of settings would keep an idle worker from retiring, or be held up by a frozen one.
"""

from pathlib import Path

_MOST_BYTES = 16 << 10


def content_if_small(path: Path) -> bytes | None:
    return path.read_bytes() if path.stat().st_size <= _MOST_BYTES else None
