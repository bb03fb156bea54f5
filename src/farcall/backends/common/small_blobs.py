"""Sends small blobs within each batch that needs them, for engines that have a store of their own.

Stored on the engine, a few bytes of settings would keep an idle worker from retiring, or be held up by a frozen one.
The client's half is `StoringBackend`, and the worker's is `split_payload`, which `hosts.run_batch` calls.
"""

import abc
import dataclasses
import pickle
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ...protocol.batches import encode
from ..base import Backend, Batch, Reply

_MOST_BYTES = 16 << 10
# The start of a payload that holds small blobs too. No pickle starts like this.
_JOINED = b"blobs:"


class StoringBackend(Backend):
    """A back end that keeps large blobs in its engine's store. A subclass never sees the small ones.

    The reference to a small blob is its content.
    """

    def put(self, name: str, path: Path) -> Any:
        return path.read_bytes() if path.stat().st_size <= _MOST_BYTES else self._store(name, path)

    def release(self, reference: Any) -> None:
        if not isinstance(reference, bytes):
            self._free(reference)

    def submit(self, batch: Batch) -> "Future[Reply]":
        small = {name: reference for name, reference in batch.blobs.items() if isinstance(reference, bytes)}
        if small:
            large = {name: reference for name, reference in batch.blobs.items() if name not in small}
            batch = dataclasses.replace(batch, payload=_JOINED + encode((batch.payload, small)), blobs=large)
        return self._send(batch)

    @abc.abstractmethod
    def _store(self, name: str, path: Path) -> Any:
        """Do what `put` does, for a large blob."""

    @abc.abstractmethod
    def _free(self, reference: Any) -> None:
        """Do what `release` does, for a blob in the store."""

    @abc.abstractmethod
    def _send(self, batch: Batch) -> "Future[Reply]":
        """Do what `submit` does, for a batch whose blobs are all in the store. Its payload is for `hosts.run_batch`."""


def split_payload(payload: bytes) -> tuple[bytes, Mapping[str, bytes]]:
    """Return the payload for `Host.run`, and the small blobs that came with it."""
    if not payload.startswith(_JOINED):
        return payload, {}
    order, small = pickle.loads(memoryview(payload)[len(_JOINED) :])
    return order, small
