"""What the driver asks of a journal."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..blobs.store import Blob
from ..planning.causes import Cause, Causes
from ..protocol.batches import Printed
from ..protocol.cells import Cell
from ..protocol.facts import Watching
from ..work.draws import RecordedDraws
from ..work.flights import Ending, Flight
from ..work.nodes import CallNode, KeptCall, Node, StageNode, Work, WorkGraph, WorkSpan
from ..work.results import Chunk
from ..work.tally import Activity, Tally
from .files.evidence import Evidence


class ReusedTask(NamedTuple):
    task: CallNode
    cell: Cell
    blobs: Sequence[Blob]
    # The result's id, and whether the journal has it at another place.
    result: int
    moved: bool
    # The id by which its dependents know it.
    identity: int
    # The id of its record, if only `farcall keep` lets it be reused. It is then recorded anew.
    vouched_record: int | None = None
    restated: Evidence | None = None


class ReusedRows(NamedTuple):
    stage: StageNode
    start: int
    stop: int
    chunk: Chunk
    row_bytes: float
    moved: bool
    # What to add to a row to get its result's id. The chunk has the same for the id that dependents know.
    result_shift: int
    vouched_record: int | None = None
    restated: Evidence | None = None


class Resumed(NamedTuple):
    """It has no result, but an earlier run saved its state."""

    work: Work
    row: int
    checkpoint: Blob


class Writer(NamedTuple):
    """A call that has ended, and that wrote a file which another call of the script overwrites."""

    node: Node
    row: int
    # Among such files: those that it read, and those that it wrote, each with whether it is as this call left it.
    reads: Collection[str]
    writes: Mapping[str, bool]


Reuse = ReusedTask | ReusedRows
Found = Reuse | Resumed | Writer


class Journal:
    """The form for a run without one: it records nothing, and finds nothing.

    Only the driver calls it, except for `keep_files`, and only `flush` waits for the disk.
    """

    # Whether every result must come to the client.
    keeps_results = False
    draws: RecordedDraws | None = None

    def add_task(self, task: CallNode) -> None: ...

    def add_stage(self, stage: StageNode) -> None: ...

    def watching(self, node: Node) -> Watching | None:
        """Return how a worker is to watch what these tasks use."""
        return None

    def stop_tracing(self, name: str) -> None:
        """Watch the tasks of this name without the kernel's help from now on."""

    def screen(self, graph: WorkGraph, then: Callable[[list[Found]], object]) -> None:
        """Hold back the ready work that an earlier run may have done. `then` is told, in any thread, what it did."""

    def release(self, graph: WorkGraph, found: list[Found]) -> list[Reuse]:
        """Let go of what was held back. Returns those of `found` that the caller must now end."""
        return []

    def keep_files(self, blobs: Iterable[Blob]) -> Mapping[str, str | None]:
        """Copy large results, and give their checksums."""
        return {}

    def reserve_ids(self, count: int) -> int:
        return 0

    def record(self, ending: Ending, then: Callable[[], object]) -> None:
        """`then` is called, in any thread, once it is committed. Those calls keep their order."""

    def record_loss(
        self, flight: Flight, kind: str, worker: str, started: float, given_up: tuple[WorkSpan, Cause] | None
    ) -> None: ...

    def record_checkpoint(self, span: WorkSpan, checkpoint: Blob, attempt: str) -> None:
        """Keep this in place of the one in `Work.checkpoints`, where a later run's `release` puts it."""

    def record_failed_call(self, work: Work, row: int, call: KeptCall) -> None: ...

    def record_activity(self, activity: Activity) -> None:
        """It goes with the next `record_status`."""

    def record_unrun(self, span: WorkSpan, causes: Causes) -> None:
        """These did not run, because what they need has failed."""

    def record_output(self, work: Work, name: str, printed: Printed) -> None: ...

    def record_status(self, tallies: Iterable[Tally], waiting: str, state: str = "running") -> None: ...

    def flush(self) -> None:
        """Wait until all is committed. Raises `JournalError` if something could not be."""
