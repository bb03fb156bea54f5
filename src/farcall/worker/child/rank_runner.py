"""What a child does differently when it is one of a task's ranks."""

import contextlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...packing.hooks.on_import import when_imported
from ...protocol.batches import News, Outcome, UsedSoFar, gathered_name
from ...protocol.pipes import FAILED_AT, INPUTS_WANTED, SharedStatus
from ...protocol.requests import Request
from ...protocol.streams import TaskStream
from ...system.call_hooks import call_after, call_before
from ...system.files import read_file
from .. import checkpoints
from .collecting import Collected
from .runner import Runner
from .seeding import NoteUse
from .separate_worlds import check_mpi, check_torch

if TYPE_CHECKING:
    from .watching.watch import TaskWatch

_POLL_SECONDS = 0.05
_TORCH_GROUPS = "torch.distributed.distributed_c10d"


class RankRunner(Runner):
    """Runs one task as a rank. Rank 0 is then given the request once more, and makes the list of all ranks' values."""

    def __init__(self, folder: str, status: SharedStatus, tell: Callable[[News], None]) -> None:
        super().__init__(folder, status, tell)
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._stream_of_the_task: TaskStream | None = None
        when_imported("mpi4py.MPI", lambda: check_mpi(self._size))
        when_imported(_TORCH_GROUPS, self._listen_to_torch)

    def run(self, request: Request) -> Outcome:
        if self._has_run_tasks:
            return self._gather(request)
        if self._rank and request.streams and (stream := request.streams[0]):
            # Each rank draws its own numbers; and after a checkpoint, not those that it drew before.
            seeds, function, arguments, numbers = self._stream_of_the_task = stream
            arguments = arguments, self._rank, request.checkpoints.get(0)
            request = request._replace(streams=[(seeds, function, arguments, numbers)])
        return super().run(request)

    def offer(self, state: object) -> None:
        """This is `farcall.checkpoint` in all ranks but the first, which alone saves its state."""

    def restore(self, default: Any) -> Any:
        """This is their `farcall.restore`. It gives rank 0's state, without the states of its random generators."""
        with self._seeding.own_stream("the checkpoint"):
            return self._saver.restore(default)

    def _get_ready(self, request: Request, collected: Collected) -> Outcome | None:
        collected.note = f"Rank {self._rank} of {self._size} raised this."
        return super()._get_ready(request, collected)

    def _noting_values(self, watch: "TaskWatch") -> NoteUse:
        """The journal knows the task's stream, and not the one that this rank has derived from it."""
        return lambda label, digest, position, stream: watch.used_value(
            label, digest, position, stream and (self._stream_of_the_task or stream)
        )

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        wrapped = super()._wrap(function)

        def as_a_rank(*args: Any, **keywords: Any) -> Any:
            try:
                check_mpi(self._size)
                with self._following() if self._rank else contextlib.nullcontext():
                    value = self._awaited(wrapped(*args, **keywords))
                check_mpi(self._size)  # It may have put off MPI's start until after the import.
                return value
            except BaseException:
                self._note_failure()
                raise

        return as_a_rank

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        """Within this, rank 0's checkpoints are this rank's too, and rest on what it uses."""
        checkpoints.keeper, has_ended = self, threading.Event()
        teller = threading.Thread(target=self._tell_inputs, args=(has_ended,), name="farcall-inputs", daemon=True)
        teller.start()
        try:
            yield
        finally:
            has_ended.set()
            teller.join()

    def _tell_inputs(self, has_ended: threading.Event) -> None:
        told = 0
        while self._watch and not has_ended.wait(_POLL_SECONDS):
            if (serial := int(self._status[INPUTS_WANTED])) > told:
                told = serial
                self._seeding.note_draws(0)
                self._seeding.note_unseeded_draws(range(1))
                self._tell_in_turn(UsedSoFar(serial, self._watch.inputs_so_far()))

    def _listen_to_torch(self) -> None:
        groups = sys.modules[_TORCH_GROUPS]
        call_after(groups, "init_process_group", lambda *_, **__: check_torch(self._size, groups.get_world_size()))
        # A `finally` that ends the group makes the other ranks raise before this one's exception has left its function.
        call_before(groups, "destroy_process_group", self._note_failure)

    def _note_failure(self, *_: object, **__: object) -> None:
        if sys.exception() and not self._status[FAILED_AT]:
            self._status[FAILED_AT] = time.time()

    def _gather(self, request: Request) -> Outcome:
        collected = Collected(self._folder, request, is_first=True)
        cells = pickle.loads(read_file(os.path.join(self._folder, gathered_name(request.attempt, os.getpid()))))
        try:
            values = list(map(self._loader.decode, cells))
        except Exception as error:
            collected.add_failure(error, own=False)
        else:
            collected.add(values)
        return collected.final(0)
