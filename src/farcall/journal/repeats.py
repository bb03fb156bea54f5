"""This module makes running a notebook's cell again like running a script again.

The calls of a cell's new run take the places of its earlier calls, and may have their results. The journal then looks
as if the cell had run once. Calls of different cells stay separate tasks, as identical calls in a script do.
"""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable

from ..system.event_log import log
from ..system.threads import Runnable, Threads
from ..work.cell_runs import CellRun
from ..work.intervals import IndexSet
from ..work.nodes import Node, Stage
from .lookups import Lookups
from .notebook.provenance import ProvenanceWriter

# A `map` may grow.
_ALL_ROWS = 1 << 62
_WAITING = "%s waits for the tasks that this cell submitted before. To stop those too, use farcall.cancel."


@dataclasses.dataclass
class _Calls:
    """These are the calls of one name, or of one family, that one run of a cell has made."""

    run: CellRun
    # By the id of the tally.
    numbers: dict[int, IndexSet] = dataclasses.field(default_factory=lambda: collections.defaultdict(IndexSet))
    nodes: weakref.WeakSet[Node] = dataclasses.field(default_factory=weakref.WeakSet)
    # For a family that the cell has had before: it is set once the earlier calls have given back their results.
    may_look_up: threading.Event | None = None

    def add(self, node: Node) -> None:
        self.numbers[node.tally.id].add(node.serial, _ALL_ROWS if isinstance(node, Stage) else node.serial + 1)

    def spans(self) -> list[tuple[int, int, int]]:
        return [(stage, *some) for stage, numbers in self.numbers.items() for some in numbers]


@dataclasses.dataclass
class _Places:
    """These are the places that a cell has in one family, and how many of them its latest run has taken."""

    run: CellRun
    places: list[int] = dataclasses.field(default_factory=list)
    taken: int = 0


@dataclasses.dataclass
class _Handover:
    """In a handover, earlier calls give back their results once the `unfinished` have ended."""

    name: str
    unfinished: list[Node]
    give_back: Runnable
    is_announced: bool = False


class RepeatedCells:
    """This keeps what each cell has submitted, in the driver's thread. `wake` gives the driver a turn."""

    def __init__(self, lookups: Lookups, looking: Threads, provenance: ProvenanceWriter, wake: Runnable) -> None:
        self._lookups, self._looking, self._provenance, self._wake = lookups, looking, provenance, wake
        # Each is by the cell, and the family or the name.
        self._places: dict[tuple[object, bytes], _Places] = {}
        self._by_family: dict[tuple[object, bytes], _Calls] = {}
        self._by_name: dict[tuple[object, str], _Calls] = {}
        self._first_runs: dict[str, CellRun] = {}
        self._handovers: list[_Handover] = []
        self._held: dict[Node, threading.Event] = {}

    def place(self, run: CellRun, family: bytes, new_place: Callable[[bytes], int]) -> int:
        """Return the place of a cell's next call. It gets a new one only when it has taken all its old ones."""
        known = self._places.get((run.cell, family)) or self._places.setdefault((run.cell, family), _Places(run))
        if known.run is not run:
            known.run, known.taken = run, 0
        if known.taken == len(known.places):
            known.places.append(new_place(family))
        known.taken += 1
        return known.places[known.taken - 1]

    def add(self, node: Node, run: CellRun) -> None:
        """Take note of a call that has got its places."""
        self._first_runs.setdefault(node.name, run)
        named = self._by_name.get((run.cell, node.name))
        if not named or named.run is not run:
            if named:
                self._provenance.supersede(named.spans())
            named = self._by_name[run.cell, node.name] = _Calls(run)
        calls = earlier = self._by_family.get((run.cell, node.family))
        if not calls or calls.run is not run:
            calls = self._by_family[run.cell, node.family] = _Calls(run)
            if earlier:
                calls.may_look_up = self._hand_over(earlier, node, run)
        named.add(node)
        calls.add(node)
        calls.nodes.add(node)
        node.needs_lookup |= bool(calls.may_look_up) and node.options.reuse

    def is_known(self, name: str, run: CellRun) -> bool:
        """Say whether calls of this name were made before this cell began."""
        return self._first_runs.get(name, run) is not run

    def let_through(self, nodes: Iterable[Node], commit: Callable[[Runnable], object]) -> Iterable[Node]:
        """Return those of these nodes, and of earlier ones, that may now be looked up. The others are held."""
        if not self._by_family:
            return nodes
        for handover in self._handovers[:]:
            while handover.unfinished and handover.unfinished[-1].finished:
                handover.unfinished.pop()
            if not handover.unfinished:
                self._handovers.remove(handover)
                commit(functools.partial(self._looking.run, handover.give_back))
            elif not handover.is_announced:
                handover.is_announced = True
                log.warning(_WAITING, handover.name)
        free = [node for node, event in self._held.items() if event.is_set()]
        for node in free:
            del self._held[node]
        for node in nodes:
            calls = self._by_family.get((node.cell_run.cell, node.family)) if node.cell_run else None
            if calls and calls.run is node.cell_run and calls.may_look_up and not calls.may_look_up.is_set():
                self._held[node] = calls.may_look_up
            else:
                free.append(node)
        return free

    def _hand_over(self, earlier: _Calls, node: Node, run: CellRun) -> threading.Event:
        is_done, families, spans = threading.Event(), [known.family for known in node.places], earlier.spans()

        def give_back() -> None:
            self._lookups.give_back(families, spans)
            is_done.set()
            self._wake()

        # An edited cell probably makes other calls, which should not wait. One that is the same just runs twice.
        is_worth_waiting = run.text == earlier.run.text and node.options.reuse
        unfinished = list(earlier.nodes) if is_worth_waiting else []
        self._handovers.append(_Handover(node.name, unfinished, give_back))
        return is_done
