"""Writes where the task is when the supervisor asks, without disturbing it."""

import faulthandler
import threading
import time
from typing import Any

from ...protocol.pipes import LOOK, LOOKOUT
from ...system.children import LOOKOUT_SIGNAL

_POLL_SECONDS = 0.2


def post_lookout(board: Any, fd: int) -> None:
    def watch() -> None:
        if LOOKOUT_SIGNAL:
            faulthandler.register(LOOKOUT_SIGNAL, fd)
            board[LOOKOUT] = threading.get_native_id()
        while True:
            time.sleep(_POLL_SECONDS)
            if board[LOOK]:
                faulthandler.dump_traceback(fd)
                board[LOOK] = 0

    threading.Thread(target=watch, name="farcall-lookout", daemon=True).start()
