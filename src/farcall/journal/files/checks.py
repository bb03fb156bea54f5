"""The rule by which a result or a checkpoint is reused.

What a task found must be as it found it, and what it wrote as it left it. A path may also be as the tasks of a run that
used the result last left it: such a run *excuses* the change. Otherwise a pipeline that updates a file in place would
never finish. The same goes for what the task's process had found before, which it may have kept in memory, except for
the paths that only other calls of its function named.
"""

import functools
import itertools
import os
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ...packing.randomness import LIBRARIES
from ...protocol.facts import KINDS_OF_OUTPUT, Fact, Kind, Use
from ...protocol.streams import DRAW_LABEL, call_digest, seed_digest, seed_label
from ...system.file_states import is_file, names_in
from ...work.intervals import IndexSet
from ...work.left_files import note_left
from ...work.nodes import Node, Stage
from ..base import Writer
from ..database import Database
from ..draws import RecordedDraws
from .changes import ChangedFact, Changes
from .checked_log import CheckedLog
from .copied_project import CopiedProject
from .evidence import Evidence
from .leavings import Leavings
from .logs import add_part, load_log
from .places import ON_A_WORKER, Places
from .project_folder import ProjectFolder

# Stands for the id of a result where there is only a checkpoint.
NO_RESULT = -(1 << 62)
_KEPT = ", and an earlier task of its process used that"


class Claim(NamedTuple):
    """A request to reuse results: some neighbouring calls of a node, and the positions in a record that they would
    take.
    """

    node: Node
    positions: range
    # What to add to a position to get the call's row, and the result's id.
    row_shift: int
    id_shift: int


class FileChecks:
    """Applies the rule to recorded evidence, in the thread of lookups.

    Lookups come in rounds, and within one round each path is looked at once. A round also collects the reused calls
    whose outputs a later task has overwritten, since those must run again if another task comes to read them.
    """

    def __init__(
        self, database: Database, changes: Changes, leavings: Leavings, folder: ProjectFolder, *, has_copies: bool
    ) -> None:
        self._database, self._changes, self._leavings, self._folder = database, changes, leavings, folder
        self._places, self._has_copies = Places(database.root), has_copies
        self.copied_project = CopiedProject(database)
        self.draws = RecordedDraws()
        self._logs: dict[tuple[bytes, bool], CheckedLog] = {}
        self._touched: set[CheckedLog] = set()
        self._has_heard = True
        # The calls of this round whose results hold and who wrote files, and the paths that are not as one left them.
        self._writers: list[tuple[Claim, int, Sequence[Use], set[str]]] = []
        self._overwritten: set[str] = set()
        self._has_shared_paths = False
        # The results that this run has had, and that a cell which is run again may have once more.
        self._given_back = IndexSet()
        # For `farcall keep`: by log, the id and the length of its restated copy; and the parts to store.
        self._copies: dict[bytes, tuple[bytes, int]] = {}
        self._unsaved: list[tuple[bytes, int, list[Fact], bytes]] = []

    def look_afresh(self) -> None:
        """Begin a round of lookups."""
        self._changes.look_afresh()
        self.copied_project.look_afresh()
        for log in self._touched:
            log.fresh_from = log.checked
        self._touched.clear()
        self._has_heard = False

    def forget_logs(self, logs: Collection[bytes]) -> None:
        """Note that a task of an earlier run has just added to these logs, and to the results of that run."""
        self._logs = {key: log for key, log in self._logs.items() if key[0] not in logs}
        self._leavings.results_of.cache_clear()

    def give_back(self, results: IndexSet) -> None:
        """Prepare to judge results that this run has had. Anything may have changed since, and the logs have grown."""
        for some in results:
            self._given_back.add(*some)
        self._logs, self._leavings.is_asked = {}, True

    def stale(self, evidence: Evidence, claim: Claim) -> list[tuple[range, str]]:
        """Return the positions whose results no longer hold, each with the end of a sentence that says why."""
        node, positions = claim.node, claim.positions
        if node.options.check_files and not evidence.watched:
            return [(positions, "it was recorded with check_files=False, so its files are not known")]
        self._hear_of_changes(node)
        entries = list(evidence.within(positions.start, positions.stop))
        every_use = [use for _, uses in entries for use in uses]
        for log, length in {use.log: use.length for use in sorted(every_use, key=lambda use: use.length)}.items():
            self._log(log, node).check_up_to(length, node)
        if node.options.check_files:
            self._changes.prefetch((fact for use in every_use for fact in use.own), node)
        found = []
        for alike, uses in entries:
            outputs = (name for use in uses for kind, name, _, _ in use.own if kind in KINDS_OF_OUTPUT)
            leading_back = self.copied_project.leading_back(evidence.root, outputs)
            found += self._judge(claim._replace(positions=alike), uses, leading_back)
        return found

    def writers(self) -> list[Writer]:
        """End a round, and return its calls that wrote a file which a later task overwrites, or which overwrite one."""
        writers, self._writers = self._writers, []
        if writers and not self._has_shared_paths:  # The writer whose file is there may now come first.
            self._has_shared_paths = True
            self._overwritten |= self._leavings.shared_paths()
        if not self._overwritten:
            return []
        found, actual = [], self._places.actual
        for (node, _, row_shift, id_shift), position, uses, overwritten in writers:
            outputs = [(kind, name) for use in uses for kind, name, _, _ in use.own if kind in KINDS_OF_OUTPUT]
            if any(name in self._overwritten for _, name in outputs):
                writes = {actual(name): name not in overwritten for _, name in outputs}
                reads = {name for kind, name in outputs if kind == Kind.UPDATED}
                reads.update(self._log(use.log, node).facts[at][1] for use in uses for at in use.found)
                shared_reads = set(map(actual, reads & self._overwritten))
                is_concurrent = any(fact[0] == Kind.CONCURRENT for use in uses for fact in use.own)
                names = self._overwritten.intersection(name for _, name in outputs)
                writer = Writer(
                    node,
                    position + row_shift,
                    shared_reads,
                    writes,
                    inputs=set(map(actual, reads)),
                    removed=set() if is_concurrent else self._would_remove(uses, node),
                    former_places=self._former_places(names, position + id_shift),
                    is_concurrent=is_concurrent,
                )
                found.append(writer)
        # These calls do not depend on each other, so the one whose files are there counts as the last.
        shared = set(map(actual, self._overwritten))
        return sorted(found, key=lambda writer: any(writer.writes[path] for path in shared.intersection(writer.writes)))

    def changes(self, evidence: Evidence, claim: Claim, *, with_seeds: bool) -> set[Hashable]:
        """Return all that keeps any of these results from holding. `stale` finds only the first for each."""
        node, found = claim.node, set[Hashable]()
        if node.options.check_files and not evidence.watched:
            found.add("unwatched")
        self._hear_of_changes(node)
        for positions, uses in evidence.within(claim.positions.start, claim.positions.stop):
            alike = claim._replace(positions=positions)
            for use in uses:
                log = self._log(use.log, node)
                log.check_up_to(use.length, node)
                own = [fact for fact in use.own if fact[0] != Kind.VALUE and node.options.check_files]
                for fact in (*log.doubtful_for(use), *own):
                    if (change := self._changes.of(fact, node)) and any(self._unexcused(change, use, alike)):
                        kind, name, state, _ = fact
                        found.add((kind, name, repr(state[:3] if _has_stamp(fact) else state)))
                seeds = [fact for fact in use.own if with_seeds and fact[0] == Kind.VALUE and fact[1] != DRAW_LABEL]
                found.update(fact for fact in seeds if any(_with_another_value(fact, alike)))
                is_blind = log.blind_from < use.length or any(fact[0] == Kind.BLIND for fact in own)
                result, run = positions.start + claim.id_shift, max(use.runs, default=0)
                if use.length > len(log.facts) or (is_blind and self._folder.surprise(result, run, node.family)):
                    found.add(use.log)  # Nobody knows what it was, but it was the same for the whole process.
        return found

    def restated(self, evidence: Evidence, claim: Claim) -> Evidence:
        """Return evidence by which these results hold as things are now, since the user has vouched for them."""
        node, entries = claim.node, []
        for positions, uses in evidence.within(claim.positions.start, claim.positions.stop):
            # The value that a call depends on may differ from row to row.
            has_values = any(fact[0] == Kind.VALUE for use in uses for fact in use.own)
            for position in positions if has_values else positions[:1]:
                entries.append((position, [self._restated(use, node, position + claim.row_shift) for use in uses]))
        return Evidence(evidence.root, evidence.watched, entries, evidence.with_paths)

    def save(self) -> None:
        """Store the logs that `restated` has made. Only the writer's thread may call this."""
        while self._unsaved:
            add_part(self._database, *self._unsaved.pop())

    def _would_remove(self, uses: Sequence[Use], node: Node) -> set[str]:
        """Return the paths that a call has removed, if it would find all that it went by as it did then."""
        use, *earlier_attempts = uses
        if earlier_attempts or not any(fact[0] == Kind.HEEDLESS for fact in use.own):
            return set()
        log = self._log(use.log, node)
        if log.blind_from < use.length or any(log.found_by(use, node)) or any(log.kept_for(use)):
            return set()
        names = [name for kind, name, state, _ in use.own if kind in KINDS_OF_OUTPUT and state is None]
        removed = {self._places.actual(name) for name in names if not name.startswith(ON_A_WORKER)}
        # No fact has the listing of a folder that was removed. It held what was removed from it.
        were_inside = {path for path in removed if os.path.dirname(path) in removed}
        are_inside = {os.path.join(folder, name) for folder in removed for name in names_in(folder)}
        return removed if are_inside == were_inside else set()

    def _former_places(self, names: Iterable[str], result: int) -> dict[str, tuple[int, int]]:
        places = {self._places.actual(name): self._leavings.place_in_last_change(name, result) for name in names}
        return {path: place for path, place in places.items() if place}

    def _log(self, log: bytes, node: Node) -> CheckedLog:
        key = log, node.options.check_files
        if key not in self._logs:
            self._logs[key] = CheckedLog(load_log(self._database, log), self._changes, with_files=key[1])
        self._touched.add(self._logs[key])
        return self._logs[key]

    def _hear_of_changes(self, node: Node) -> None:
        if not self._has_heard:
            self._has_heard, news = True, self._leavings.news
            for name in {news.popleft() for _ in range(len(news))}:
                for log in self._logs.values():
                    log.look_again_at(name, node)

    def _judge(self, claim: Claim, uses: Sequence[Use], overwritten: set[str]) -> list[tuple[range, str]]:
        """Judge calls that have all used the same. Their `overwritten` outputs must be made again for a reader."""
        positions = claim.positions
        holding, stale = IndexSet(positions.start, positions.stop), []
        for use in uses:
            for fact, change, some in self._changes_for(use, claim):
                for start, stop in self._unexcused(change, use, claim._replace(positions=some)):
                    for run in holding.within(start, stop):
                        stale.append((range(*run), change.finding))
                        holding.remove(*run)
                if not holding:
                    return stale
                if fact and fact[0] in KINDS_OF_OUTPUT:
                    overwritten.add(fact[1])
        if claim.id_shift != NO_RESULT and any(use.own for use in uses):
            self._overwritten |= overwritten
            self._writers += [(claim, position, uses, overwritten) for run in holding for position in range(*run)]
            if self._has_copies:
                self._note_left(claim, holding, uses)
        return stale

    def _note_left(self, claim: Claim, positions: IndexSet, uses: Sequence[Use]) -> None:
        """Note the outputs of reused calls, which a host must be sent for the tasks that depend on them."""
        outputs = [name for use in uses for kind, name, _, _ in use.own if kind in (*KINDS_OF_OUTPUT, Kind.GROWING)]
        if paths := [self._places.actual(name) for name in outputs if not name.startswith(ON_A_WORKER)]:
            for start, stop in positions:
                note_left(claim.node, start + claim.row_shift, stop + claim.row_shift, paths)

    def _changes_for(self, use: Use, claim: Claim) -> Iterator[tuple[Fact | None, ChangedFact, range]]:
        """Yield each change that may concern the calls, with its fact if that is their own, and their positions."""
        node, positions = claim.node, claim.positions
        log = self._log(use.log, node)
        if use.length > len(log.facts):
            yield None, ChangedFact("the list of what its process had read was lost"), positions
        for change in log.found_by(use, node):
            yield None, change, positions
        is_blind = log.blind_from < use.length
        for fact in use.own:
            if fact[:2] == (Kind.VALUE, DRAW_LABEL):
                for at in positions:
                    if not self.draws.may_reuse(fact[2], node, at + claim.row_shift):
                        yield fact, ChangedFact("another task has drawn the same random numbers"), range(at, at + 1)
            elif fact[0] == Kind.VALUE:
                yield from (
                    (fact, ChangedFact(f"{fact[1]} has changed"), one) for one in _with_another_value(fact, claim)
                )
            elif node.options.check_files:
                is_blind |= fact[0] == Kind.BLIND
                if own_change := self._changes.of(fact, node):
                    yield fact, own_change, positions
        if log.changed:
            for change in log.kept_for(use):
                yield None, change._replace(finding=change.finding + _KEPT), positions
        # What cannot be compared is judged by the runs that have come since. Within a run, nothing tells.
        if self._given_back.meets(positions.start + claim.id_shift, positions.stop + claim.id_shift) and (
            is_blind or any(fact[0] in (Kind.MADE, Kind.GROWING) for fact in use.own)
        ):
            yield None, ChangedFact("not all its files can be compared while its executor is open"), positions
        if is_blind:
            result, run = positions.start + claim.id_shift, max(use.runs, default=0)
            if surprise := self._folder.surprise(result, run, node.family):
                reason = log.facts[log.blind_from][1] if log.blind_from < use.length else "an earlier release ran it"
                yield None, ChangedFact(f"{surprise}, and it may have read that: {reason}"), positions

    def _unexcused(self, change: ChangedFact, use: Use, claim: Claim) -> Iterable[tuple[int, int]]:
        """Return the runs of positions whose results no run that made the change has used."""
        start, stop, shift = claim.positions.start, claim.positions.stop, claim.id_shift
        unexcused = IndexSet()
        for runs in change.excuses:
            if runs.isdisjoint(use.runs):
                unused = IndexSet(start, stop)
                for run in sorted(runs, reverse=True):
                    for low, high in self._leavings.results_of(run).within(start + shift, stop + shift):
                        unused.remove(low - shift, high - shift)
                    if not unused:
                        break
                for low, high in unused:
                    unexcused.add(low, high)
        return unexcused

    def _restated(self, use: Use, node: Node, row: int) -> Use:
        """What a task of some run has changed stays as it was, so that it is still known to be overwritten."""
        log, runs = self._log(use.log, node), set(use.runs)
        log.check_up_to(use.length, node)
        copy, length = self._copies.get(use.log) or (os.urandom(8), 0)
        restate = functools.partial(self._restated_fact, node)
        if new := log.facts[length : use.length]:
            self._unsaved.append((copy, length, list(map(restate, new)), node.family))
        self._copies[use.log] = copy, max(length, length + len(new))
        own = [_restated_value(fact, node, row) if fact[0] == Kind.VALUE else restate(fact) for fact in use.own]
        changes = [*log.kept_for(use), *log.found_by(use, node), *(self._changes.of(fact, node) for fact in use.own)]
        runs.update(*itertools.chain.from_iterable(change.excuses for change in changes if change))
        whole = min(use.length, len(log.facts))
        found = [position for position in use.found if position < whole]
        return use._replace(log=copy, length=whole, found=found, own=own, runs=sorted(runs))

    def _restated_fact(self, node: Node, fact: Fact) -> Fact:
        change = self._changes.of(fact, node)
        return self._changes.restated(fact, node) if change and not change.can_be_excused else fact


def may_have_needs(node: Node) -> bool:
    """Say whether a node's batches may hold tasks that depend on others. Those of `submit` mix all kinds."""
    return not isinstance(node, Stage) or bool(node.tally.upstream)


def every_seed(node: Node, row: int) -> list[Fact]:
    """Return the facts of a call that may have drawn from any library."""
    return [_restated_value((Kind.VALUE, seed_label(library), b"", 0), node, row) for library in LIBRARIES]


def _has_stamp(fact: Fact) -> bool:
    """Say whether a fact knows a file by its size and times. It then has a digest only if the file was new."""
    kind, _, state, _ = fact
    return kind in (Kind.READ, Kind.ASKED, *KINDS_OF_OUTPUT) and is_file(state) and bool(state[1] and state[2])


def _restated_value(fact: Fact, node: Node, row: int) -> Fact:
    label = fact[1]
    return fact if label == DRAW_LABEL else (Kind.VALUE, label, _values_of(node, label, range(row, row + 1))[0], 0)


def _values_of(node: Node, label: str, rows: range) -> list[bytes]:
    if streams := node.streams:
        for at, (library, seed) in enumerate(streams.seeds):
            if seed_label(library) == label:
                if may_have_needs(node):
                    return [seed_digest(seed, each[3][at]) + call_digest(each) for each in streams.of_rows(rows)]
                return [seed_digest(seed, numbers[at]) for _, _, _, numbers in streams.of_rows(rows)]
    return [b""] * len(rows)


def _with_another_value(fact: Fact, claim: Claim) -> Iterator[range]:
    """Yield the runs of positions whose calls do not come with the value that was used."""
    _, label, digest, _ = fact
    start = claim.positions.start
    rows = range(start + claim.row_shift, claim.positions.stop + claim.row_shift)
    for differs, values in itertools.groupby(_values_of(claim.node, label, rows), lambda value: value != digest):
        stop = start + len(list(values))
        if differs:
            yield range(start, stop)
        start = stop
