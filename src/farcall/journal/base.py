"""This module defines what the driver asks of a journal."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..blobs.store import Blob
from ..planning.batches import Accepted, BatchRecord
from ..protocol.batches import Fault, Printed
from ..protocol.cells import Cell
from ..protocol.facts import Watching
from ..work.calls import KeptCall
from ..work.failures import Cause, Causes
from ..work.intervals import IndexSet
from ..work.nodes import Node, Span, Stage, Task
from ..work.results import ResultChunk
from ..work.tally import Tally
from .activity import Activity, Adopted
from .draws import RecordedDraws
from .files.evidence import Evidence


class ReusedTasks(NamedTuple):
    """These are consecutive recorded results that neighbouring calls of `submit` take in place of running."""

    tasks: Sequence[Task]
    cells: Sequence[Cell]
    blobs: Sequence[Sequence[Blob]]
    # The first result's id, and whether the journal has them at other places.
    result: int
    moved: bool
    # The id by which dependents know the first.
    identity: int
    # The id of their record, if only `farcall keep` lets them be reused. They are then recorded anew.
    vouched_record: int | None = None
    restated: Evidence | None = None

    def only(self, at: int) -> "ReusedTasks":
        one = slice(at, at + 1)
        own = self._replace(tasks=self.tasks[one], cells=self.cells[one], blobs=self.blobs[one])
        return own._replace(result=self.result + at, identity=self.identity + at)


class ReusedRows(NamedTuple):
    """These are the recorded results that some rows take in place of running. The fields are as in `ReusedTasks`."""

    stage: Stage
    start: int
    stop: int
    chunk: ResultChunk
    row_bytes: float
    moved: bool
    # What to add to a row to get its result's id. The chunk has the same for the id that dependents know.
    result_shift: int
    vouched_record: int | None = None
    restated: Evidence | None = None


class Judged(NamedTuple):
    """This says what the checkpoints of some tasks are worth."""

    # The tasks whose checkpoints no longer hold, each with the reason.
    stale: Sequence[tuple[Span, str]]
    # The files that the others rest on, and the time in nanoseconds after which none of them may change.
    paths: Sequence[str]
    since: int


class Resumed(NamedTuple):
    """This is a task that has no result, but whose state an earlier run has saved."""

    node: Node
    row: int
    checkpoint: Blob


class Writer(NamedTuple):
    """A writer is a call that has ended, and that wrote a file which another call of the script overwrites."""

    node: Node
    row: int
    # Those of such files that it read; and all that it wrote, each with whether it is as this call left it.
    reads: Collection[str]
    writes: Mapping[str, bool]
    # All the paths that it used.
    inputs: Collection[str]
    # Those of the client's paths at which it left nothing, if it is certain to remove what is there now.
    removed: Collection[str] = ()
    # By path: its stage and its number in the run that last changed the file.
    former_places: Mapping[str, tuple[int, int]] = {}
    # Whether it ran beside others in its process, so that any of these files may be their work.
    is_concurrent: bool = False


class Held(NamedTuple):
    """These tasks wait for batches that an earlier run has started, and are looked up again when those have ended."""

    node: Node
    rows: IndexSet
    # `Adoption.changes` at the time.
    changes: int


Reuse = ReusedTasks | ReusedRows
Found = Reuse | Resumed | Writer | Held
# An errand is a task that the journal needs and the user has not asked for. This starts one after some others, and
# calls back with it when it has ended.
StartErrand = Callable[[Sequence[Task], Callable[[Task], object]], Task]
# This keeps the call of a row with its inputs, so that it can be started as an errand. It gives None if they are gone.
KeepErrand = Callable[[Node, int], StartErrand | None]

_NOTHING_ADOPTED = Adopted((), "")


class Journal:
    """This is the interface of a journal, and what a run without one gets: it records nothing, and finds nothing.

    Only the driver calls it, except for `keep_files`, and only `flush` waits for the disk.
    """

    # Whether every result must come to the client.
    keeps_results = False
    draws: RecordedDraws | None = None
    # By name: the fewest seconds that have passed, as the journal opens, since an earlier run started such a task.
    last_started: Mapping[str, float] = {}

    def __init__(self) -> None:
        self._uses_the_kernel = os.environ.get("FARCALL_WATCH", "").strip().lower() != "python"
        # The names of the tasks that cannot run under a tracer.
        self._untraceable: set[str] = set()

    def allow_errands(self, keep: KeepErrand, batches_out: Callable[[], Sequence[BatchRecord]]) -> None:
        """Take the means to have a task run again. The driver gives them before it adds any."""

    def add_task(self, task: Task) -> None: ...

    def add_stage(self, stage: Stage) -> None: ...

    def may_trace(self, node: Node) -> bool:
        """Say whether a worker may trace these tasks. One in a copy of the project does so without a journal too."""
        return self._uses_the_kernel and node.name not in self._untraceable

    def watching(self, node: Node) -> Watching | None:
        """Return how a worker is to watch what these tasks use."""
        return None

    def halted(self, batch: BatchRecord, position: int | None, fault: Fault) -> str:
        """Clear the way for a task that the watcher of its files has stopped. Return why not, if that cannot be."""
        self._untraceable.add(batch.span_at(position or 0).node.name)
        return ""

    def is_restoring(self, paths: Sequence[str]) -> bool:
        """Say whether any of the files that a halted task waits for is still being restored."""
        return False

    def finish_files(self) -> bool:
        """Start the errands that files need once all tasks have ended. Say whether there are any."""
        return False

    def would_disturb(self, errand: Node) -> bool:
        """Say whether an errand would write files that a task which is under way may be reading."""
        return False

    def look_up(self, nodes: Iterable[Node], then: Callable[[list[Found]], object]) -> list[Node]:
        """Look for earlier results of ready tasks, and tell `then`, in any thread, what is found.

        Return the nodes for which there can be none, so that they need not wait. The driver calls this at each turn,
        because one question is asked at a time.
        """
        return list(nodes)

    def take_answer(self, found: list[Found]) -> tuple[list[Reuse], list[Span]]:
        """Return those of `found` whose tasks still wait, for the caller to end; and those that need wait no longer."""
        return [], []

    def commit(self, then: Callable[[], object]) -> None:
        """Write all that is known so far, and call `then` in any thread."""
        then()

    def keep_files(self, blobs: Iterable[Blob]) -> Mapping[str, str | None]:
        """Copy large results, and give their checksums."""
        return {}

    def reserve_ids(self, count: int) -> int:
        return 0

    def describe(self, batch: BatchRecord) -> Callable[[], bytes]:
        """Give a batch the ids of its results, and return what `Handover.manifest` is to be."""
        return bytes

    def adopted(self) -> Adopted:
        return _NOTHING_ADOPTED

    def take_adopted_output(self) -> list[tuple[str, str, str]]:
        """Return what the tasks of earlier runs have printed lately, each piece as its task, stream and text."""
        return []

    def stop_adopted(self, rows: Mapping[Node, IndexSet]) -> None:
        """Stop the attempts of earlier runs that these tasks wait for."""

    def record(self, batch: BatchRecord, accepted: Accepted, then: Callable[[], object]) -> None:
        """Record results, and call `then`, in any thread, once they are committed. Those calls keep their order."""

    def record_loss(
        self, batch: BatchRecord, kind: str, worker: str, started: float, given_up: tuple[Span, Cause] | None
    ) -> None:
        """Record how a batch was lost, and the task that is given up for it, if any."""

    def record_checkpoint(self, span: Span, checkpoint: Blob, attempt: str) -> None:
        """Keep a checkpoint in place of the one in `Node.checkpoints`, which is where a later run puts it."""

    def record_stop(self, batch: BatchRecord) -> None:
        """Note that the open tasks of a batch have stopped, so that no later change to a file is theirs."""

    def judge_checkpoints(self, spans: Sequence[Span], then: Callable[[Callable[[], Judged]], object]) -> bool:
        """Say whether the checkpoints of these tasks must be judged before they are sent.

        If so, `then` is given, in any thread, the function that does that. It may wait, and any thread may call it.
        """
        return False

    def drop_checkpoint(self, span: Span, finding: str) -> None:
        """Have a task start from the beginning, since its checkpoint no longer holds."""

    def record_failed_call(self, node: Node, row: int, call: KeptCall) -> None: ...

    def record_activity(self, activity: Activity) -> None:
        """Record what the workers are doing, with the next `record_status`."""

    def record_unrun(self, span: Span, causes: Causes) -> None:
        """Record that tasks did not run, because what they need has failed."""

    def record_output(self, node: Node, name: str, printed: Printed) -> None: ...

    def record_status(self, tallies: Iterable[Tally], waiting: str, state: str = "running") -> None: ...

    def flush(self) -> None:
        """Wait until all is committed. Raises `JournalError` if something could not be."""
