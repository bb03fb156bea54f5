"""What the pool needs of a scheduler. Jobs load their dialect too, so it may use only the standard library."""

import abc
import enum
import importlib
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple

# Amounts of resources, under farcall's names.
Totals = Mapping[str, float]
# Arguments of the command that submits a job.
Words = tuple[str, ...]


class Obstacle(enum.Enum):
    """Why a scheduler does not take a job, or does not start it."""

    # The scheduler is busy, or the nodes are away for a while.
    NOT_NOW = enum.auto()
    # The limit on submitted jobs is reached.
    TOO_MANY = enum.auto()
    TOO_LONG = enum.auto()
    # No job that is asked for in this way will ever run.
    THIS_REQUEST = enum.auto()
    # The account or an option is wrong, whatever the job asks for.
    EVERY_JOB = enum.auto()


class Refused(Exception):
    """A scheduler said no. The text is its own."""

    def __init__(self, words: str, obstacle: Obstacle = Obstacle.NOT_NOW, longest: float | None = None) -> None:
        super().__init__(words)
        self.obstacle = obstacle
        # The limit that a job which is too long has exceeded, in seconds, if that is known.
        self.longest = longest

    @property
    def may_pass(self) -> bool:
        return self.obstacle in (Obstacle.NOT_NOW, Obstacle.TOO_MANY)


class JobState(enum.Enum):
    """The state of a job. Each value completes the sentence "The job ..."."""

    QUEUED = "is pending"
    RUNNING = "is starting"
    SUSPENDED = "is suspended"
    ENDING = "is ending"
    COMPLETED = "was told to end"
    CANCELLED = "was cancelled"
    PREEMPTED = "was pre-empted"
    TIMEOUT = "reached its time limit"
    OUT_OF_MEMORY = "ran out of memory"
    NODE_FAILED = "lost its node"
    WORKER_LOST = "lost its worker"
    FAILED = "failed"

    @property
    def is_over(self) -> bool:
        return self not in (JobState.QUEUED, JobState.RUNNING, JobState.SUSPENDED, JobState.ENDING)


class Listing(NamedTuple):
    """What a scheduler says of one job."""

    state: JobState
    # Why it waits or has ended, in the scheduler's words.
    reason: str = ""
    node: str = ""
    # The time limit that it really has, and what is left of that.
    lifetime: float | None = None
    seconds_left: float | None = None
    # This is set if the job is queued, and will never start.
    refusal: Refused | None = None
    # The last words of a job that has no log.
    output: str = ""


class Way(NamedTuple):
    """One way to ask for a job. Sites refuse different options, so a dialect may offer several."""

    words: Words
    # What such a job is expected to get, which may be a whole node.
    totals: Totals


class JobBrief(NamedTuple):
    """What a job is told when it is submitted."""

    shape: str
    # The totals that its tasks need, and those that the scheduler is expected to give it.
    needed: Totals
    expected: Totals
    lifetime: float
    # The user's `idle=`.
    idle: float | None
    # How long earlier jobs were queued, and when this one was submitted, by the wall clock.
    queue_wait: float
    submitted_at: float

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "JobBrief":
        return cls(*json.loads(text))


class Submission(NamedTuple):
    """A number of equal jobs, to be submitted with one command."""

    way: Way
    size: int
    lifetime: float
    excluded_nodes: Collection[str]
    # The path of each job's log starts with this.
    log: str
    brief: JobBrief
    # Such a job starts only when the dialect's earlier jobs are gone, and starts anew if it loses its node.
    runs_the_script: bool = False


class Allocation(NamedTuple):
    """What a job finds out about itself as it starts."""

    # The id is the one that `JobDialect.submit` gave.
    id: str
    node: str
    # What the scheduler does not tell the job is left out.
    totals: Totals
    seconds_left: float = math.inf


class Tempo(NamedTuple):
    """How freely the pool may use a scheduler. The defaults suit one that a whole site shares."""

    # The least seconds between two looks at the queue, and between two submissions or two cancellations.
    queue_seconds: float = 10
    command_seconds: float = 1
    # What one more job is taken to cost, in seconds of the whole run's time.
    price: float = 0.5
    # How many jobs of one shape may be queued at first, and how many once they have waited for so long.
    first_queued: int = 4
    most_queued: int = 100
    long_wait: float = 15


class JobDialect(abc.ABC):
    """The commands of one scheduler, for one run. Any method that runs a command may raise `Refused`."""

    name: ClassVar[str]
    tempo: ClassVar[Tempo] = Tempo()
    # Whether it can keep a job off a node. If not, jobs get past a node on which they cannot start by their number.
    excludes_nodes: ClassVar[bool] = True
    # Whether `jobs` tells when each job is gone. The tasks of one that is cancelled then do not run again before that.
    tells_each_end: ClassVar[bool] = True

    @abc.abstractmethod
    def submit(self, jobs: Submission) -> dict[str, str]:
        """Submit some or all of these jobs, and return the path of each one's log by its id. It is "" for none."""

    @abc.abstractmethod
    def jobs(self) -> dict[str, Listing]:
        """List the jobs of this run, by id. Those that have ended may be left out."""

    def live_jobs(self) -> dict[str, Listing]:
        return {job: listing for job, listing in self.jobs().items() if not listing.state.is_over}

    @abc.abstractmethod
    def cancel(self, jobs: Collection[str]) -> None: ...

    def may_submit_later(self, way: Way, refusal: Refused) -> bool:
        """Return whether there are jobs whose end will lift this refusal for too many."""
        return True

    def ending_in(self, log: str) -> JobState | None:
        """Return how a job has ended or is being ended, if the last lines of its log tell."""
        return None


class SiteDialect(JobDialect):
    """The dialect of a scheduler whose jobs run a script, and get whole CPUs for a limited time."""

    # The programs that it runs. The first submits jobs, and names the option that takes further arguments for it.
    programs: ClassVar[Sequence[str]]
    # Options that only this scheduler has. Their values are names, and are in `self.options`.
    own_options: ClassVar[Sequence[str]] = ()
    # The signals by which it warns a job that it is about to be killed.
    warnings: ClassVar[Sequence[str]] = ("SIGTERM",)

    def __init__(self, folder: str, options: Mapping[str, str] | None = None) -> None:
        # Each job runs the script, with its encoded brief as the one argument.
        self.folder, self.script, self.options = folder, f"{folder}/job.sh", options or {}

    @abc.abstractmethod
    def users_words(self, partition: str | None, account: str | None, time: float | None, more: Sequence[str]) -> Words:
        """Turn the user's options into arguments. Raise `ValueError` for those that are farcall's to give."""

    @abc.abstractmethod
    def stated_time(self, users: Words) -> float | None:
        """Return the time limit that the user has fixed, if any."""

    @abc.abstractmethod
    def ways(self, totals: Totals, users: Words) -> list[Way]:
        """List the ways to ask for a job with at least these totals on one node, the best first."""

    @abc.abstractmethod
    def allocation(self, expected: Totals) -> Allocation:
        """Look around, from inside a job."""

    def ask_time_left(self) -> float:
        """Return the seconds that this job has left, if the scheduler tells a job that only when it is asked."""
        return math.inf

    def check(self, users: Words) -> None:
        """Raise `Refused` if these arguments are wrong, whatever the tasks may ask for."""

    def try_out(self, way: Way, lifetime: float) -> None:
        """Raise `Refused` if such a job would not run. Nothing is submitted."""

    def prepare(self) -> str:
        """Return the shell lines that a job runs before `setup=`, and write the files that they need."""
        return ""

    def most_memory(self, users: Words | None) -> float:
        """Return the bytes of the largest node that a job may get, without running a command."""
        return math.inf

    def facts(self) -> dict[str, str]:
        """Say what is known of the site, for `farcall doctor`."""
        return {}

    @classmethod
    def address(cls) -> str:
        """Return the name by which `load_dialect` finds this class in another process."""
        return f"{cls.__module__.rpartition('.backends.')[2]}:{cls.__name__}"


def load_dialect(address: str, folder: str) -> SiteDialect:
    module, _, name = address.partition(":")
    dialect: SiteDialect = getattr(importlib.import_module(f"...{module}", __package__), name)(folder)
    return dialect
