"""The ranks of one task, which start, fail and stop together."""

import contextlib
import glob
import itertools
import math
import os
import pickle
import re
import socket
import subprocess
from collections.abc import Callable, Mapping

from ....protocol.batches import Fault, News, Note, Order, Outcome, Saved, UsedSoFar, blob_prefix, decode_news, encode
from ....protocol.pipes import BARS, ROW_MARK
from ....system.children import ending
from ....system.disk import memory_file
from ....system.files import remove
from ..output import Output
from ..process import GRACE_SECONDS, import_path
from .launching import launch
from .line import SECRET, GangMessage, RankSetup
from .roll import Rank, Roll
from .usage import WaitingCheckpoints, joined_usage

# How long ranks may take to start before the progress display says so, and in all.
_SLOW_START_SECONDS, _STARTING_SECONDS = 5, 300
# After a failure: the longest wait to hear from the other ranks, and the time that their handlers of SIGTERM then get.
_HEARING_SECONDS, _GRACE_AFTER_A_FAILURE = 10, 1
_CLOSING_SECONDS, _LAUNCHER_SECONDS = 15, 5
_LOG_TAIL, _MOST_STACKS, _MOST_NAMED = 4000, 8, 8
_ABORT = re.compile(r"application called MPI_Abort\(.*\) - process \d")
_STOPPED = Fault("killed", 0, "it was stopped")


class Gang:
    """Runs a batch of one task on its ranks. A `Host` and a `Reporter` use it as they use a `Process`."""

    row: int = 0
    idle_since: float = 0

    def __init__(self, folder: str, env: Mapping[str, str], order: Order) -> None:
        self._folder, self._env, self._order = folder, env, order
        self.kind: tuple[str, str] | None = None
        self.was_terminated = False
        self._roll, self._log = Roll(self._hear), memory_file(folder)
        self._ranks, self._launchers = self._roll.ranks, list[subprocess.Popen[bytes]]()
        self._checkpoints = WaitingCheckpoints(folder, order.ranks)
        # `run` is given these two.
        self._output = Output()
        self._tick: Callable[[News | None], None] = lambda news: None
        self._saving_pause, self._is_moving = 0.0, False
        # This is set once the task is cancelled.
        self._grace: float | None = None
        # The blobs that the host has been told of. All others of the ranks' are removed.
        self._handed_on: set[str] = set()

    @property
    def pid(self) -> int:
        """The process id of rank 0's child."""
        return self._ranks[0].pid if self._ranks else 0

    @property
    def peak(self) -> int:
        return self._roll.peak

    def run(
        self, request: bytes, timeout: float | None, output: Output, tick: Callable[[News | None], None]
    ) -> Outcome | Fault:
        """Run the task, and return the list of its values or its first failure. After a failure no rank is left."""
        self._output, self._tick = output, tick
        end = self._start(timeout) or self._run_task(request)
        if isinstance(end, Outcome):
            self._handed_on.update(itertools.chain.from_iterable(end.blobs.values()))
        else:  # The end of a job may show first as any fault of a rank or of the launcher.
            self.was_terminated = self._grace is None
        if self._roll.failed or isinstance(end, Fault):
            self._dismiss("stop", _GRACE_AFTER_A_FAILURE if self._grace is None else self._grace)
        return end

    def sample_stack(self, now: float) -> str:
        """Return where the ranks were a moment ago."""
        return _joined_stacks({rank.number: rank.stack for rank in self._ranks})

    def called_at(self, *, has_ended: bool) -> float:
        """Return a time by which all ranks had been called, or 0 if none is known."""
        times = [rank.called_by for rank in self._ranks]
        return max(times) if times and all(times) else 0

    def space_checkpoints(self, seconds: float) -> None:
        self._saving_pause = seconds

    def ask_to_move(self) -> None:
        if self.pid and not self._is_moving:
            self._is_moving = True
            self._ranks[0].line.send("move")

    def cancel(self, grace: float = GRACE_SECONDS) -> None:
        """Make `run` stop all ranks. Safe from any thread."""
        self._grace = grace

    def close(self, output: Output | None = None) -> None:
        """End the ranks and remove what they have left. With `output`, they first get time to close what they hold."""
        if output is not None:
            self._dismiss("finish")
        self._roll.hang_up()
        for launcher in self._launchers:
            _see_off(launcher)
        self._log.close()
        prefixes = tuple(blob_prefix(self._order.attempt, rank.pid) for rank in self._ranks)
        for name in glob.glob("*", root_dir=self._folder):
            if name.startswith(prefixes) and name not in self._handed_on:
                remove(os.path.join(self._folder, name))

    # Starting

    def _start(self, timeout: float | None) -> Fault | None:
        """Have the ranks started, wait until all have called, and tell each its place."""
        order = self._order
        with self._roll.letting_in("" if order.nodes else "127.0.0.1", order.ranks) as port:
            try:
                self._launchers = launch(order, {**os.environ, **self._env, SECRET: self._roll.secret}, port, self._log)
            except OSError as error:
                return Fault("crash", 0, f"its ranks could not be started: {error}")
            if not self._wait_until(self._is_launch_over, _SLOW_START_SECONDS):
                self._tick(Note("starting its ranks"))
                self._wait_until(self._is_launch_over, _STARTING_SECONDS)
                self._tick(Note(""))
        if not self._have_all_called():
            return self._why_not_started()
        first, variables = self._ranks[0], {name: os.environ[name] for name in os.environ.keys() - self._env.keys()}
        name = f"gang-{os.urandom(8).hex()}"
        for rank in self._ranks:
            neighbours = [other for other in self._ranks if other.node == rank.node]
            setup = RankSetup(
                gang=name,
                attempt=order.attempt,
                timeout=timeout,
                saving_pause=self._saving_pause,
                is_watched=bool(order.watched),
                folder=self._folder,
                path=import_path(),
                variables=variables,
                size=order.ranks,
                local_size=len(neighbours),
                local_rank=neighbours.index(rank),
                gpus=order.gpus,
                master_address="" if first.machine == socket.gethostname() else first.address,
                master_port=first.port,
            )
            rank.line.send("setup", tuple(setup))
        return None

    def _have_all_called(self) -> bool:
        return [rank.number for rank in self._ranks] == list(range(self._order.ranks))

    def _is_launch_over(self) -> bool:
        return self._have_all_called() or any(launcher.poll() is not None for launcher in self._launchers)

    def _why_not_started(self) -> Fault:
        if self._grace is not None:
            return _STOPPED
        statuses = [launcher.returncode for launcher in self._launchers if launcher.returncode is not None]
        what = ending(statuses[0]) if statuses else f"had taken {_STARTING_SECONDS} s"
        text = f"the launcher {what} when {len(self._ranks)} of its {self._order.ranks} ranks had started"
        return Fault("crash", 0, text, stderr=self._launchers_words())

    # Running

    def _run_task(self, request: bytes) -> Outcome | Fault:
        for rank in self._ranks:
            self._roll.give(rank, "run", request)
        if failure := self._wait_for_ends():
            return failure
        first, outcomes = self._ranks[0], [rank.end for rank in self._ranks if isinstance(rank.end, Outcome)]
        self._roll.give(first, "gather", request, encode([pickle.loads(outcome.cells)[0] for outcome in outcomes]))
        if failure := self._wait_for_ends():
            return failure
        assert isinstance(first.end, Outcome)
        # All ranks have copies of the same generators. Only another task's draws from those are a mistake.
        draws = {draw[1:3]: draw for outcome in outcomes for draw in outcome.draws}
        return first.end._replace(
            seconds=max(outcome.seconds for outcome in outcomes),
            durations=max(list(outcome.durations) for outcome in outcomes),
            differences=outcomes[0].differences,
            files=joined_usage([outcome.files for outcome in outcomes]),
            draws=list(draws.values()),
            left_files=sorted({path for outcome in outcomes for path in outcome.left_files}),
            written_sources=[written for outcome in outcomes for written in outcome.written_sources],
        )

    def _wait_for_ends(self) -> Outcome | Fault | None:
        """Wait until all ranks have returned. If they do not, return why."""
        if not self._wait_until(lambda: self._roll.failed or all(rank.end for rank in self._ranks)):
            return _STOPPED
        if not self._roll.failed:
            return None
        # When a rank dies its peers raise at once, and may be heard first. So each must end or show that it lives.
        fresh = {rank: rank.pulses + 2 for rank in self._ranks}  # One pulse may have been on its way.
        self._wait_until(lambda: all(rank.end or rank.pulses >= fresh[rank] for rank in self._ranks), _HEARING_SECONDS)
        if any(map(_has_timed_out, self._ranks)):  # The others are about to, and their stacks show a deadlock.
            self._wait_until(lambda: all(rank.end for rank in self._ranks), _HEARING_SECONDS)
        # The last checkpoint gets through if the ranks that it waits for can still answer.
        self._wait_until(lambda: all(self._ranks[number].end for number in self._checkpoints.awaited), _HEARING_SECONDS)
        return self._first_failure()

    def _first_failure(self) -> Outcome | Fault:
        """Return the failure that the others follow from: the first fault, or else the earliest exception."""
        rank = min(self._roll.failed, key=lambda rank: (isinstance(rank.end, Outcome), rank.failed_at))
        assert rank.end
        if isinstance(rank.end, Outcome):
            return rank.end
        name = f"rank {rank.number} on {rank.node}" if self._order.nodes else f"rank {rank.number}"
        if _has_timed_out(rank):
            stacks = {each.number: each.end.stack for each in self._ranks if isinstance(each.end, Fault)}
            return rank.end._replace(text=f"{name}: {rank.end.text}", stack=_joined_stacks(stacks))
        if not rank.is_lost:
            return rank.end._replace(text=f"{name}: {rank.end.text}")
        words = f"{self._output.last_stderr()}\n{self._launchers_words()}".strip()
        is_alone = sum(rank.is_lost for rank in self._ranks) == 1 and "mpi_abort" not in words.lower()
        text = f"{name} was lost" if is_alone else "its ranks were killed together, as they are by MPI_Abort"
        # A rank may be killed before its last words are heard. On one node, little else would kill them all.
        has_aborted = "mpi_abort" in words.lower() or not (is_alone or self._order.nodes)
        return Fault("crash" if has_aborted else "killed", 0, text, stderr=words)

    def _dismiss(self, *message: object) -> None:
        """Tell all ranks to end their children in this way, and wait until they have."""
        for rank in self._ranks:
            rank.line.send(*message)
        deadline = self._roll.clock() + _CLOSING_SECONDS
        while self._roll.clock() < deadline and not all(rank.is_closed for rank in self._ranks):
            self._roll.look()

    # Listening

    def _wait_until(self, condition: Callable[[], object], seconds: float = math.inf) -> bool:
        """Listen to the ranks until something holds. Return False if the time is up first, or the task is cancelled."""
        deadline = self._roll.clock() + seconds
        while self._grace is None and self._roll.clock() < deadline:
            if condition():
                return True
            self._roll.look()
            for saved in self._checkpoints.take_whole():
                self._hand_on(saved)
            self._tick(None)
        return False

    def _hear(self, rank: Rank, message: GangMessage) -> None:
        match message:
            case "printed", stream, text if stream == BARS:
                self._output.show_bars_of(rank.number, text)
            case "printed", stream, text:
                self._output.add(stream, (ROW_MARK.format(0) + text).encode(errors="surrogateescape"))
                # Under srun, MPICH's returns, and the task may even finish before SLURM has killed it.
                if self._order.nodes and stream == "stderr" and _ABORT.search(text):
                    self._roll.note_end(rank, Fault("crash", 0, "it called MPI_Abort", stderr=text.strip()))
            case "news", news:
                self._take_news(rank, decode_news(news))

    def _take_news(self, rank: Rank, news: News) -> None:
        if isinstance(news, UsedSoFar):
            self._checkpoints.answers[rank.number] = news
        elif isinstance(news, Saved) and self._order.watched:
            self._checkpoints.add(news)
            for other in self._ranks[1:]:
                other.line.send("inputs", news.serial)
        elif rank.number == 0:
            self._hand_on(news)

    def _hand_on(self, news: News) -> None:
        if isinstance(news, Saved):
            self._handed_on.add(news.blob)
        self._tick(news)

    def _launchers_words(self) -> str:
        self._log.seek(0)
        return self._log.read()[-_LOG_TAIL:].decode(errors="replace").strip()


def _has_timed_out(rank: Rank) -> bool:
    return isinstance(rank.end, Fault) and rank.end.kind == "timeout"


def _joined_stacks(stacks: Mapping[int, str]) -> str:
    """Return each distinct stack under the numbers of its ranks. The rarest come first: the rest wait for those."""
    alike: dict[str, list[int]] = {}
    for number, stack in stacks.items():
        if stack:
            alike.setdefault(stack, []).append(number)
    parts = []
    for stack, numbers in sorted(alike.items(), key=lambda entry: len(entry[1]))[:_MOST_STACKS]:
        named = ", ".join(map(str, numbers[:_MOST_NAMED]))
        others = f" and {len(numbers) - _MOST_NAMED} more" if numbers[_MOST_NAMED:] else ""
        parts.append(f" {'Ranks' if numbers[1:] else 'Rank'} {named}{others}:\n{stack}")
    return "\n".join(parts)


def _see_off(launcher: "subprocess.Popen[bytes]") -> None:
    """Wait for a launcher, which ends with its ranks. One that does not is asked to end, and then killed."""
    for step in launcher.terminate, launcher.kill:
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(_LAUNCHER_SECONDS)
        step()
    launcher.wait()
