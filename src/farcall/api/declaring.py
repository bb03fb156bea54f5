"""This module turns the arguments of `array` and `map` into a stage of the graph.

Each positional argument that varies by task becomes a column. All else is packed once, as the call that the rows share.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

from ..packing.randomness.libraries import Seed, current_seeds
from ..submitting.column_views import refuse_shared_views, without_shared_views
from ..submitting.columns import FunctionColumn, NeedsWholeCalls, RowPacker, pack_in_step
from ..submitting.dependencies import require_own
from ..submitting.environments import EnvironmentSource
from ..submitting.generators import SEVERAL
from ..work.expressions import Affine, Index
from ..work.nodes import ArgumentChunk, Barrier, Column, DataColumn, Link, Need, PackedCall, Stage
from ..work.options import TaskOptions
from ..work.results import RowResults
from .arrays import Array, Selection
from .run import Run

if TYPE_CHECKING:
    from ..submitting.seeding import Seeder

# Most columns are one of these. To ask an abstract class about them would take longer than to pack a few rows.
_SEQUENCES = list, tuple, range


def seeder_source(journal: str | None = None, run: str = "") -> Callable[[], "Seeder"]:
    """Return a function that gives an executor's `Seeder`. That is slow to import, and most scripts set no seed."""

    @functools.cache
    def seeder() -> "Seeder":
        from ..submitting.seeding import Seeder

        return Seeder(journal, run)

    return seeder


class SubmitterConfig(NamedTuple):
    """These are all that `Executor.options` has set: the tasks' own options, and how they are submitted."""

    task: TaskOptions = TaskOptions()
    # The same as the user gave them, where `resources` are those of one rank.
    stated: TaskOptions = TaskOptions()
    name: str | None = None
    # The futures, arrays and selections of `after=`.
    after: tuple[Any, ...] = ()
    # If not the executor's own.
    environments: EnvironmentSource | None = None
    seeder: Callable[[], "Seeder"] = seeder_source()
    # This gives the script's seeds from which the tasks get their streams.
    seeds: Callable[[], tuple[Seed, ...]] = current_seeds


def declare(
    run: Run,
    options: SubmitterConfig,
    fn: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    *,
    shortest: bool = False,
) -> Array[Any]:
    """Make an array. With `shortest`, as for `map`, columns may differ in length."""
    common: dict[int, Any] = {}
    varying: dict[int, Any] = {}
    for position, value in enumerate(arguments):
        (common if _is_shared(value) else varying)[position] = value
    size = _size(arguments, varying, shortest)
    environment = (options.environments or run.environments).current()
    shared = list(map(common.get, range(len(arguments))))
    call = run.packer.call(fn, tuple(shared), keywords, environment, SEVERAL if size is None else size)
    name = options.name or call.function.name
    function_column = FunctionColumn(function_is_argument=len(call.args) > len(shared))
    columns: dict[int, Column] = {}
    former_calls, are_whole_calls = None, False
    seeds = options.seeds()
    make_packer = options.seeder().row_packer if seeds else RowPacker
    described = run.notebook.describe_array(fn, len(arguments), common, keywords) if run.notebook else None

    def as_whole_calls(tasks: int) -> DataColumn:
        sources = [varying.get(position, itertools.repeat(value)) for position, value in enumerate(arguments)]
        whole = RowPacker(run.packer, fn, 0, name, environment, function_column)
        whole.holds_calls, whole.tasks = True, tasks
        return DataColumn(
            whole.chunks([functools.partial(fn, *row, **keywords) for row in zip(*sources, strict=False)])
        )

    try:
        # One more than is needed shows that an iterator is too long, even if it is endless.
        most = size if size is None or shortest else size + 1
        can_start_again = all(map(_can_be_read_again, varying.values()))
        packers: dict[int, RowPacker] = {}
        read: dict[int, list[ArgumentChunk]] = {}
        collections = []
        for position, value in varying.items():
            packer = packers[position] = make_packer(run.packer, fn, position, name, environment, function_column)
            packer.can_start_again, packer.on_rows = can_start_again, described.add_rows if described else None
            if type(value) is itertools.repeat and size is not None:  # As a list it can be read again.
                value = varying[position] = list(itertools.islice(value, most))
            if can_start_again or _can_be_read_again(value):
                collections.append(value)
            elif issubclass(type(value), Iterator):
                read[position] = []
        refuse_shared_views(collections, name)
        if read:  # In step, as `zip` would: any iterator may be endless, and they may draw on one source.
            rows = itertools.islice(_zip([varying[position] for position in read], shortest), most)
            checked = without_shared_views(rows, collections, name)
            pack_in_step(checked, [packers[position] for position in read], list(read.values()))
            if size is None:
                size = most = DataColumn(next(iter(read.values()))).size
                most += not shortest
        for position, value in varying.items():
            column = columns[position] = (
                DataColumn(read[position]) if position in read else _column(run, packers[position], value, most)
            )
            if size is not None and column.size != size and not shortest:
                found = f"more than {size}" if column.size > size else column.size
                raise ValueError(f"columns of unequal length: column {position + 1} has {found} items, not {size}")
            size = column.size if size is None else min(size, column.size)
        if call.former_keys and any(packer.has_shared_state and packer.can_start_again for packer in packers.values()):
            former_calls = as_whole_calls(0)
    except NeedsWholeCalls:
        if not all(map(_can_be_read_again, varying.values())):
            raise
        shared, columns, are_whole_calls = [None], {0: as_whole_calls(1)}, True
        size = columns[0].size
        call = run.packer.call(operator.call, (None,), {}, environment)
    stage = make_stage(run, options, call, len(call.args) - len(shared), columns, size or 0)
    stage.name = stage.tally.name = name  # The call may be that of whole calls.
    if run.has_orphans:
        run.check_spelling(stage, fn, len(arguments), keywords)
    if described:
        for position, value in varying.items():
            if are_whole_calls:
                described.replace_rows(position, list(itertools.islice(value, size)))
            else:
                described.add_column(position, columns[position], value)
        stage.arguments = described.shared, described.take()
    if seeds:
        array = options.seeder().for_array(seeds, fn, {**common, **keywords}, reuse=options.task.reuse)
        if are_whole_calls:
            stage.streams = array.of_values(list(varying.values()))
        else:
            made = [(columns[position], value, packers[position]) for position, value in varying.items()]
            stage.streams = array.of_columns(made, stage.size)
    if former_calls:
        stage.former_calls = run.packer.call(operator.call, (None,), {}, environment).former_keys[0], former_calls
    chunks = [chunk for column in columns.values() if isinstance(column, DataColumn) for _, _, chunk in column.chunks]
    run.mailbox.offer(run.driver.admission.add_stage, stage, row_barriers(stage, chunks, stage.size))
    return Array(run, stage)


def make_stage(
    run: Run,
    options: SubmitterConfig,
    call: PackedCall,
    shift: int,
    columns: dict[int, Column],
    size: int,
    *,
    keep_order: bool = True,
) -> Stage:
    """Make a stage of a packed call and its columns. `shift` is 1 if the function has become the first argument."""
    links = [column for column in columns.values() if isinstance(column, Link)]
    needs = [need for need, _ in call.inputs]
    for item in options.after:
        if isinstance(item, Selection) and item._rows is None:
            links.append(_link(run, item))
            if links[-1].start.size != size:
                raise ValueError(f"after={item!r} uses an index of size {links[-1].start.size}, not {size}")
        else:
            needs.append(run.packer.input(item).need)
    task_options = options.task._replace(environment=call.function.environment)
    stage = Stage(call, options.name or call.function.name, task_options, size, RowResults(keep_order=keep_order))
    stage.pace = call.function.pace.for_a_new_stage()
    stage.columns, stage.links = [(position + shift, column) for position, column in columns.items()], links
    if needs:
        stage.barrier = Barrier(needs, stage, None)
    stage.cell_run = run.cells.current() if run.cells else None
    return stage


def row_barriers(stage: Stage, chunks: Iterable[ArgumentChunk], size: int) -> list[Barrier]:
    needs: dict[int, list[Need]] = {}
    for chunk in chunks:
        if chunk.inputs and chunk.first < size:
            needs.setdefault(chunk.first, []).extend(need for need, _ in chunk.inputs)
    return [Barrier(own, stage, row) for row, own in needs.items()]


def _zip(iterators: list[Iterator[Any]], shortest: bool) -> Iterator[tuple[Any, ...]]:
    if shortest or len(iterators) < 2:
        yield from zip(*iterators, strict=False)
        return
    end = object()
    for count, row in enumerate(itertools.zip_longest(*iterators, fillvalue=end)):
        if any(value is end for value in row):
            raise ValueError(f"columns of unequal length: one iterator ends after {count} items, and another does not")
        yield row


def _is_shared(value: object) -> bool:
    """Say whether an argument is the same for every task, as a future or a slice with fixed bounds is."""
    return issubclass(type(value), Future) or (type(value) is Selection and value._link is None)


def _size(arguments: Sequence[Any], varying: dict[int, Any], shortest: bool) -> int | None:
    """Return the length of the columns, if any of them tells."""
    if not varying and any(isinstance(value, Future) for value in arguments):
        raise TypeError(
            "no positional argument varies by task. A future goes whole to each task; for one task per item of its "
            "value, wait for that first, as in ex.map(fn, future.result())"
        )
    if not varying:
        raise TypeError(
            "no positional argument varies by task. A slice with fixed bounds goes whole to each task; "
            "for one task per item, use a symbolic index: a[farcall.index(n) + start]"
        )
    sizes = {}
    for position, value in varying.items():
        if type(value) in _SEQUENCES:
            sizes[position] = len(value)
        elif type(value) is Selection:
            assert value._link
            sizes[position] = value._link.start.size
        elif isinstance(value, Index):
            sizes[position] = value.size
        elif not isinstance(value, Iterable) and not hasattr(type(value), "__getitem__"):
            raise TypeError(
                f"column {position + 1} is a {type(value).__name__}, not a sequence. Positional arguments vary by "
                "task; pass a value that is the same for all as a keyword."
            )
        elif isinstance(value, Sized) and getattr(value, "columns", None) is None:
            sizes[position] = len(value)
    if len(set(sizes.values())) > 1 and not shortest:
        what = (
            "indices of different sizes"
            if all(_is_symbolic(varying[at]) for at in sizes)
            else "columns of unequal length"
        )
        raise ValueError(f"{what}: " + ", ".join(f"column {at + 1} has {size}" for at, size in sizes.items()))
    return min(sizes.values(), default=None)


def _can_be_read_again(value: object) -> bool:
    if type(value) in _SEQUENCES:
        return True
    return isinstance(value, Collection) and not isinstance(value, Iterator | Array | Index | Selection)


def _is_symbolic(value: object) -> bool:
    return isinstance(value, Index | Selection)


def _link(run: Run, value: Selection[Any] | Array[Any]) -> Link:
    array = value if isinstance(value, Array) else value._array
    require_own(array, run.id)
    link = Link(array._stage, Affine(len(array), 1, 0)) if isinstance(value, Array) else value._link
    assert link
    return link


def _column(run: Run, packer: RowPacker, value: Any, most: int | None) -> Column:
    if type(value) in (Array, Selection):
        return _link(run, value)
    if type(value) is range:
        value = value[:most]
        return Affine(len(value), value.step, value.start)
    return value if isinstance(value, Index) else packer.column(value, most)
