"""This module makes the one decision about what follows when a batch is lost.

farcall often cannot know whether a task or its worker was at fault, so it keeps a score. Each loss adds some *blame*
to the task that was running, and a task is given up when its blame reaches 1. If nobody knows which task was running,
the batch is sent again in parts, until the suspect is alone.

`decide` is a pure function of the work's history, a typed loss, and which workers there are. The driver turns what
engines and workers report into a `Loss`, and words the messages.
"""

import enum
import math
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from ..protocol.resources import Amounts

# After this many refusals, any worker is better than none.
MOST_DECLINES = 20
# Into how many parts work goes back when it is not known which of its tasks is at fault.
PARTS = 4
# Beyond its usual chances, a task may try workers that have never finished anything, up to this many in all.
_MOST_TRIES = 8
_DISCONNECTS_OF_A_SUSPECT = 3
_FIRST_DELAY, _LONGEST_DELAY = 0.05, 2.0
# A task that had this share of a worker's whole time limit has had its chance.
_MOST_OF_A_LIFE = 0.6


class LossKind(enum.Enum):
    """This says how a batch came to have no outcome. A value is what the journal calls the kind, or `Fault` does."""

    # What a worker says of its child process.
    CRASH = "crash"
    KILLED = "killed"
    FROZEN = "frozen"
    TIMEOUT = "timeout"
    # The child ended before any task, or could not be started at all.
    BROKEN = "broken"
    UNSTARTED = "unstarted"
    # The task was killed for memory, and will have more; or it already had all that there is.
    MEMORY = "memory"
    ALL_MEMORY = "all memory"
    # The worker ended as planned, as at its time limit.
    MOVED = "moved"
    # The watcher of its files stopped the task, which can run again later; or which cannot.
    HALTED = "halted"
    CANNOT_RESTART = "cannot restart"
    # It shared a child that was ended for a neighbour's sake; or one that failed, by the doing of any task in it.
    EVICTED = "evicted"
    SUSPECTED = "suspected"
    # The engine lost the worker; or it lost the batch in a way that the batch cannot have caused.
    LOST = "lost"
    MISHAP = "mishap"
    # The engine has only workers that the batch was to avoid.
    NO_OTHER_WORKER = "no other worker"
    # The client's connection to the engine broke.
    DISCONNECTED = "disconnected"
    # No task began: the worker would not take the batch, or could not load its function.
    DECLINED = "declined"
    UNLOADED = "unloaded"


# A crash is a task's own doing; a kill or a lost worker seldom is. A task that never started is not to blame at all,
# but that counts a little, so that it cannot recur for ever. Another program may have held the memory once.
_BLAME = {
    LossKind.TIMEOUT: 1,
    LossKind.CANNOT_RESTART: 1,
    LossKind.ALL_MEMORY: 1 / 2,
    LossKind.CRASH: 1 / 3,
    **dict.fromkeys([LossKind.KILLED, LossKind.BROKEN, LossKind.LOST, LossKind.DISCONNECTED], 1 / 5),
    **dict.fromkeys([LossKind.FROZEN, LossKind.UNSTARTED, LossKind.MISHAP, LossKind.NO_OTHER_WORKER], 1 / 50),
    **dict.fromkeys([LossKind.MEMORY, LossKind.HALTED, LossKind.EVICTED, LossKind.SUSPECTED], 0),
}
# These count against the worker too.
WORKERS_FAULTS = frozenset(map(LossKind, ["crash", "killed", "frozen", "timeout", "broken", "unstarted", "lost"]))
# These may be all the doing of bad workers, so a task that has met only such workers is given more tries.
_EXCUSABLE = WORKERS_FAULTS - {LossKind.TIMEOUT} | {LossKind.MISHAP, LossKind.NO_OTHER_WORKER}


class Incident(NamedTuple):
    """An incident is a time when some work failed on a worker: in which batch, and with what, in words."""

    when: float
    batch: str
    text: str


class History(NamedTuple):
    """A history says what has happened to some work so far. It goes from a batch to those that take over its tasks."""

    # How often it was lost; and, if it is a single task, how much of that counts against it.
    losses: int = 0
    blame: float = 0
    # By worker, the first time that it failed there.
    failed_on: Mapping[str, Incident] = {}
    # The workers that would not start it since it last ran, and how often that happened.
    declined_by: frozenset[str] = frozenset()
    declines: int = 0
    # The longest time limit that has cut it short since it last made progress, and how long it had then run.
    lifetime: float = 0
    cut_after: float = 0
    # How often the connection broke while it was out, and how many batches may be out beside it once it is a suspect.
    disconnects: int = 0
    most_beside: int = 0
    # The files that must be restored before it is sent again.
    awaited_files: tuple[str, ...] = ()
    # Whether a child has failed that it shared with others.
    is_suspected: bool = False

    @property
    def must_run_alone(self) -> bool:
        """This says whether a concurrent task needs a child of its own, so that no neighbour shares in its blame."""
        return self.is_suspected or self.blame > _BLAME[LossKind.LOST]

    @property
    def may_have_run(self) -> bool:
        return bool(self.losses or self.disconnects)

    @property
    def may_break_connection(self) -> bool:
        """This says whether the work was out so often when the connection broke that it may be what breaks it."""
        return self.disconnects >= _DISCONNECTS_OF_A_SUSPECT

    def with_failure(self, worker: str, incident: Incident) -> "History":
        return self._replace(failed_on={worker: incident, **self.failed_on})


class Loss(NamedTuple):
    """A loss is all that is known of how one batch was lost."""

    kind: LossKind
    incident: Incident
    # The worker, if one had the batch; for how long the batch had run there; and the worker's whole time limit.
    worker: str = ""
    seconds: float = 0
    lifetime: float = math.inf
    # The position of the task that was running, if the worker has said; and whether the batch had only one.
    culprit: int | None = None
    is_alone: bool = False
    # Whether a checkpoint shows that it has made progress.
    has_checkpoint: bool = False
    # What `duration=` asks for.
    duration: float = 0
    # How many batches were lost at this moment, this one among them.
    batches: int = 1


class Prospects(NamedTuple):
    """These are the workers that could run some work, and all on which anything has ever succeeded."""

    eligible: Set[str]
    proven: Set[str]

    def may_be_innocent(self, history: History) -> bool:
        """Say whether the work has failed only on workers where nothing succeeds, and there is another to try."""
        tried = history.failed_on.keys()
        return bool(self.eligible & tried and self.eligible - tried) and self.proven.isdisjoint(tried)


class Decision(NamedTuple):
    """A decision says what becomes of the culprit, or of the whole batch if that has none."""

    history: History
    gives_up: bool = False
    # If not: after how many seconds it is sent again, and in how many parts at most.
    delay: float = 0
    parts: int = 1


def decide(history: History, loss: Loss, prospects: Prospects) -> Decision:
    if loss.kind is LossKind.DECLINED:
        return _after_decline(history, loss, prospects)
    if loss.kind is LossKind.UNLOADED:
        return _after_failure_to_load(history, prospects)
    if loss.kind is LossKind.DISCONNECTED:
        # Suspects are sent with ever fewer batches beside them, until one breaks the connection alone.
        is_caught = history.may_break_connection and loss.is_alone and loss.batches == 1
        history = history._replace(disconnects=history.disconnects + 1, most_beside=loss.batches // PARTS)
        if not is_caught:
            return Decision(history, parts=PARTS if history.disconnects > 1 else 1)
    return _after_loss(history, loss, prospects)


def _after_decline(history: History, loss: Loss, prospects: Prospects) -> Decision:
    """Give up only on work that is longer than the whole life of every worker."""
    declined_by, declines = history.declined_by | {loss.worker}, history.declines + 1
    is_hopeless = loss.duration > loss.lifetime and declines >= 3 and declined_by >= prospects.eligible
    # Sent again at once, it finds the declining slot still taken. Every other time, a pause gives busy workers time.
    delay = min(0.1 * history.declines, _LONGEST_DELAY) if history.declines % 2 else 0
    return Decision(history._replace(declined_by=declined_by, declines=declines), is_hopeless, delay)


def _after_failure_to_load(history: History, prospects: Prospects) -> Decision:
    """Try another worker, which may have what this one lacks. No task has begun, so that needs no `retries`."""
    is_first_try = len(history.failed_on) == 1 and bool(prospects.eligible - history.failed_on.keys())
    has_tries_left = history.losses < _MOST_TRIES and history.declines < MOST_DECLINES
    tries_again = has_tries_left and (is_first_try or prospects.may_be_innocent(history))
    return Decision(history._replace(losses=history.losses + 1), gives_up=not tries_again)


def _after_loss(history: History, loss: Loss, prospects: Prospects) -> Decision:
    declines = {LossKind.MISHAP: history.declines, LossKind.NO_OTHER_WORKER: MOST_DECLINES}.get(loss.kind, 0)
    history = history._replace(declined_by=frozenset(), declines=declines)
    if loss.kind is LossKind.SUSPECTED:
        history = history._replace(is_suspected=True)
    if loss.has_checkpoint:
        history = history._replace(losses=0, blame=0, lifetime=0, cut_after=0)
    has_suspect = loss.culprit is not None or loss.is_alone
    # A crash among many tasks is most likely one task's. That the others succeed elsewhere says nothing of the worker.
    if loss.worker and loss.kind in WORKERS_FAULTS and (has_suspect or loss.kind is not LossKind.CRASH):
        history = history.with_failure(loss.worker, loss.incident)
    history, blame = _after_departure(history, loss) if loss.kind is LossKind.MOVED else (history, _BLAME[loss.kind])
    history = history._replace(losses=history.losses + 1)
    delay = min(_FIRST_DELAY * 2 ** min(history.losses, 20), _LONGEST_DELAY) if loss.culprit is None else 0
    if not has_suspect:
        return Decision(history, delay=delay, parts=PARTS)
    history = history._replace(blame=history.blame + blame)
    is_spared = loss.kind in _EXCUSABLE and history.losses <= _MOST_TRIES and prospects.may_be_innocent(history)
    return Decision(history, gives_up=blame > 0 and history.blame > 0.999 and not is_spared, delay=delay)


def _after_departure(history: History, loss: Loss) -> tuple[History, float]:
    """Blame nobody for a worker's planned end, unless it is the second time that all of its life was too short."""
    if loss.has_checkpoint or not loss.seconds:
        return history, 0
    if loss.lifetime == math.inf:
        return history, _BLAME[LossKind.MISHAP]
    history = history._replace(cut_after=max(history.cut_after, loss.seconds))
    if loss.seconds < _MOST_OF_A_LIFE * loss.lifetime:
        return history, _BLAME[LossKind.MISHAP]
    if loss.lifetime > history.lifetime:
        return history._replace(lifetime=loss.lifetime), _BLAME[LossKind.MISHAP]
    return history, 1


def larger_request(
    request: Amounts, peak: float, offers: Iterable[Mapping[str, float]], obtainable: float
) -> Amounts | None:
    """Return a request with twice the memory or more, up to the largest worker's; or None if it has all that there is.

    Once it has all of a worker's memory it also gets all its CPUs, which keeps neighbours off.

    `offers` are the totals of the workers that meet the request, and `obtainable` is what a new one could have.
    """
    amounts = dict(request)
    asked = amounts.get("memory", 0)
    largest = max(offers, key=lambda offer: (offer.get("memory", 0), offer.get("CPU", 0)), default={})
    ceiling, cpus = max(obtainable, largest.get("memory", 0)), largest.get("CPU", 0)
    # To a power of two, so that tasks which were killed at about the same size share a request.
    above_peak = 2 ** math.ceil(math.log2(1.5 * peak)) if peak > asked else 0
    if memory := max(asked, min(max(2 * asked, above_peak), ceiling)):
        amounts["memory"] = memory
    if not obtainable and (memory >= ceiling or not memory):
        amounts["CPU"] = max(amounts["CPU"], cpus if ceiling else min(cpus, 2 * max(1, amounts["CPU"])))
    larger = tuple(sorted(amounts.items()))
    return None if larger == request else larger
