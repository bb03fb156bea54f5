"""The socket over which a process on a host of `ssh://` asks the agent that keeps its copy of the project."""

import os
import pickle
import socket
import threading
import time
from typing import Any

from ...protocol.pipes import CALLED_AT, INSTALLING, PHASE, SharedStatus


class AgentLine:
    """A line about the copy with this root or name, or about a new one. Making it changes the working folder."""

    def __init__(self, address: str, status: SharedStatus, root: str = "") -> None:
        self.address, self.status, self._lock = address, status, threading.RLock()
        os.chdir(os.path.dirname(address))  # The whole path may be too long for a socket's.
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(os.path.basename(address))
            # Not by `makefile`, whose files `flush_files` would close.
            self._requests, self._answers = open(os.dup(line.fileno()), "wb"), open(line.detach(), "rb")  # noqa: SIM115
        self._requests.write(pickle.dumps(root))

    def ask(self, *request: object) -> Any:
        """Call a method of the copy, by its name and arguments."""
        with self._lock:
            self._requests.write(pickle.dumps(request))
            self._requests.flush()
            answer, error = pickle.load(self._answers)
        if error:
            raise error
        return answer

    def transfer(self, *request: object) -> Any:
        """Ask for something that may take long, and stop the clock of the task's timeout meanwhile."""
        status, began = self.status, time.monotonic()
        phase, status[PHASE] = status[PHASE], INSTALLING
        try:
            return self.ask(*request)
        finally:
            if status[CALLED_AT]:
                status[CALLED_AT] += time.monotonic() - began
            if phase != INSTALLING:  # The child and its watcher may both be asking.
                status[PHASE] = phase
