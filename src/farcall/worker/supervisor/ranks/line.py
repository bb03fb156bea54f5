"""The connection between a gang and the supervisor of one of its ranks."""

import contextlib
import pickle
import socket
from typing import Any, NamedTuple

from ....protocol.batches import encode
from ....protocol.pipes import framed, take_frame

# This variable holds the text with which a rank starts its connection. Nothing is unpickled from one that does not.
SECRET = "FARCALL_GANG_SECRET"

# A word, and then its details. Records go as plain tuples, since the two sides load farcall under different names.
GangMessage = tuple[Any, ...]


class RankSetup(NamedTuple):
    """What the supervisor of a rank is told once all ranks are there."""

    # A name that no other gang has, and that of its batch.
    gang: str
    attempt: str
    timeout: float | None
    saving_pause: float
    is_watched: bool
    # The host's folder, and its `sys.path`.
    folder: str
    path: list[str]
    # The worker's variables, less those that the batch sets. A rank's others are the batch's or the launcher's.
    variables: dict[str, str]
    # How many ranks there are; how many of them are on this node; and the place of this one among those.
    size: int
    local_size: int
    local_rank: int
    # The devices that the ranks of a node have together.
    gpus: float
    # Where rank 0 will listen for `torch.distributed`. No address means the gang's own.
    master_address: str
    master_port: int


class GangLine:
    """One end of such a connection. One thread may send while another receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._received = connection, bytearray()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, *message: object) -> None:
        """Send a message. If the other side is gone, `receive` will say so."""
        with contextlib.suppress(OSError):
            self.connection.sendall(framed(encode(message)))

    def receive(self) -> list[GangMessage] | None:
        """Wait for some bytes, and return the messages that they complete; or None if the other side is gone."""
        try:
            data = self.connection.recv(1 << 20)
        except OSError:
            return None
        self._received += data
        return list(map(pickle.loads, iter(lambda: take_frame(self._received), None))) if data else None
