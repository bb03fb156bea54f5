"""Gives the tasks of a seeded script their random streams, in the thread that submits them."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from ..keys.calls import digest
from ..packing.randomness.libraries import Seed
from ..protocol.requests import Function
from ..work.calls import LazyColumn
from ..work.expressions import Affine, Index
from ..work.nodes import Column, DataColumn, Link, PackedCall
from ..work.streams import RandomStreams
from .columns import RowPacker
from .counting import CallStream, Numbering
from .identities import Identities, TaggingRowPacker, of_results, take_tags
from .streams import ListedStreams, RangeStreams, SymbolicStreams

_FUNCTIONS_KEPT = 256


class Seeder:
    """Works out the stream of each call from the seeds, the function, the arguments and the count of identical calls.

    An executor makes one when it first finds a seed in force. Any thread may use it.
    """

    def __init__(self, journal: str | None, run: str) -> None:
        self._journal, self._run = journal, run
        self._identities = Identities()
        # Takes the arguments of `RowPacker`, and makes one whose rows `ArraySeeder` can tell apart.
        self.row_packer: Callable[..., RowPacker] = functools.partial(TaggingRowPacker, self._identities)
        self._functions: dict[Function, bytes] = {}
        # The last function that was called without keywords, and its family.
        self._latest: tuple[Function | None, bytes] = None, b""
        self._numberings: dict[bool, Numbering] = {}

    def for_call(
        self,
        seeds: Sequence[Seed],
        fn: Callable[..., Any],
        args: Sequence[Any],
        keywords: Mapping[str, Any],
        call: PackedCall,
        *,
        reuse: bool,
    ) -> RandomStreams:
        # Where the function has become an argument, `call.function` says nothing about it.
        form = call.function.function if len(call.args) == len(args) else None
        latest_form, family = self._latest
        if keywords or form is None or form is not latest_form:
            family = self._family(fn, keywords, form)
            self._latest = None if keywords else form, family
        numbering, tag = self._numbering(seeds, reuse), self._identities.of_arguments
        if call.groups or call.direct:  # Anything but an atom may change, or be freed.
            return CallStream(numbering, family, tag(args), _itself)
        return CallStream(numbering, family, args, tag)

    def for_array(
        self, seeds: Sequence[Seed], fn: Callable[..., Any], common: Mapping[Any, Any], *, reuse: bool
    ) -> "ArraySeeder":
        """`common` has the arguments that are the same for all rows, by keyword or position."""
        return ArraySeeder(self._numbering(seeds, reuse), self._family(fn, common, None), self._identities)

    def _numbering(self, seeds: Sequence[Seed], reuse: bool) -> Numbering:
        """Calls that may not reuse a journal's results are never the calls of an earlier run."""
        known = self._numberings.get(reuse)
        if known is None or known.seeds is not seeds:
            known = self._numberings[reuse] = Numbering(seeds, self._journal if reuse else None, self._run)
        return known

    def _family(self, fn: Callable[..., Any], common: Mapping[Any, Any], form: Function | None) -> bytes:
        """A digest of the function and the arguments that do not vary. `form` is how the function was packed."""
        known = self._functions.get(form) if form else None
        if known is None:
            known = digest(self._identities.of_function(fn))
            if len(self._functions) >= _FUNCTIONS_KEPT:
                self._functions.clear()
            if form:
                self._functions[form] = known
        if not common:
            return known
        return digest(known, sorted([(str(name), self._identities.of(value)) for name, value in common.items()]))


class ArraySeeder:
    """Makes the streams of one array, in the form that suits its columns."""

    def __init__(self, numbering: Numbering, family: bytes, identities: Identities) -> None:
        self._numbering, self._family, self._identities = numbering, family, identities

    def listed(self) -> ListedStreams:
        """Streams to which rows are yet to be added."""
        return ListedStreams(self._numbering, self._family)

    def of_values(self, columns: Sequence[Iterable[Any]]) -> RandomStreams:
        streams = self.listed()
        streams.extend(zip(*(map(self._identities.of, values) for values in columns), strict=False))
        return streams

    def of_columns(self, columns: Sequence[tuple[Column, Any, RowPacker]], size: int) -> RandomStreams:
        """Each column comes with the argument that it was made from, and with its packer."""
        indices = [column for column, _, _ in columns if isinstance(column, Index)]
        has_distinct_rows = any(isinstance(index, Affine) and index.slope for index in indices)
        if len(columns) == 1 and has_distinct_rows and isinstance(values := indices[0].values(0, size), range):
            return RangeStreams(self._numbering, self._family, values)
        descriptions = [self._description(column, given) for column, given, _ in columns]
        if None not in descriptions:
            are_enough = has_distinct_rows and len(indices) == len(columns)
            return SymbolicStreams(self._numbering, self._family, digest(descriptions), indices if are_enough else ())
        streams = self.listed()
        tags = [_tags_of(column, packer, size) for column, _, packer in columns]
        streams.extend(itertools.islice(zip(*tags, strict=False), size))
        return streams

    def _description(self, column: Column, given: Any) -> object:
        """What says, with a row's number, which value the column has there. None if the values were listed."""
        if isinstance(column, Index):
            return repr(column)
        if isinstance(column, LazyColumn):
            return self._identities.of(given)
        if not isinstance(column, Link) or isinstance(column.upstream.streams, ListedStreams):
            return None
        upstream = column.upstream
        source = upstream.streams.description if isinstance(upstream.streams, RangeStreams | SymbolicStreams) else None
        return source or upstream.name, repr(column.start), repr(column.stop), column.step


def _itself(tag: Hashable) -> Hashable:
    return tag


def _tags_of(column: Column, packer: RowPacker, size: int) -> Iterable[Hashable]:
    if isinstance(column, DataColumn):
        return take_tags(packer)
    if isinstance(column, Index):
        return column.values(0, size)
    if isinstance(column, LazyColumn):
        return range(size)
    if column.stop is None:
        return [of_results(column.upstream, [row]) for row in column.start.values(0, size)]
    return [of_results(column.upstream, rows) for rows in column.windows(0, size)]
