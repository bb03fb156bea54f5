"""This module writes a table as CSV, JSON Lines or Parquet.

CSV and Parquet must name all columns before the first row, and rows may differ in theirs. So the rows go to a temporary
file first, a block to a line, and are read twice from there. That is also the form in which they cross SSH.
"""

import csv
import datetime
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ..errors import FarcallError
from ..journal.notebook.blocks import RowBlock, load_block, stored_column
from ..journal.notebook.spreading import Field

_NUMBERS = {type(None), bool, int, float}
# A spreadsheet takes a cell for a formula if it starts with one of these.
_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_FIELDS_IN_A_ROW_GROUP = 1 << 20


class TableLayout:
    """This is what must be known of a whole table before any of it is written."""

    def __init__(self, blocks: Iterable[RowBlock]) -> None:
        self.size, self.is_ascii = 0, True
        self.names: list[str] = []
        # By column: the types of its fields, other than None.
        self.types: dict[str, set[type]] = {}
        for block in blocks:
            self.size += block.size
            before = None
            for name, fields in block.columns.items():
                if name not in self.types:  # A column that comes late stands beside its neighbour.
                    self.names.insert(self.names.index(before) + 1 if before else 0, name)
                    self.types[name], self.is_ascii = set(), self.is_ascii and name.isascii()
                self._note(name, fields)
                before = name

    def _note(self, name: str, fields: Sequence[Field]) -> None:
        types = set(map(type, fields))
        self.types[name] |= types - {type(None)}
        if not types <= _NUMBERS:
            self.is_ascii = self.is_ascii and "".join(map(str, fields)).isascii()
        if int in types and any(type(field) is int and not -(1 << 63) <= field < 1 << 63 for field in fields):
            self.types[name].add(str)
        if datetime.datetime in types and any(getattr(field, "tzinfo", None) for field in fields):
            self.types[name].add(datetime.tzinfo)

    def columns(self, block: RowBlock) -> list[Sequence[Field]]:
        """Return a block's fields for each of the table's columns."""
        nothing = [None] * block.size
        return [block.columns.get(name, nothing) for name in self.names]


TableWriter = Callable[[Path, TableLayout, Iterable[RowBlock]], None]


def dump_blocks(blocks: Iterable[RowBlock], file: IO[bytes]) -> None:
    for block in blocks:
        stored = {name: stored_column(fields) for name, fields in block.columns.items()}
        file.write(json.dumps([block.size, stored]).encode() + b"\n")


def dumped_blocks(file: IO[bytes]) -> Iterator[RowBlock]:
    file.seek(0)
    for size, stored in map(json.loads, file):
        yield load_block(stored, 0, size)


def writer_for(path: Path) -> TableWriter:
    """Return what writes the format that a file's ending names."""
    match path.suffix.lower():
        case ".csv":
            return _write_csv
        case ".jsonl" | ".ndjson":
            return _write_json_lines
        case ".parquet":
            try:
                import pyarrow.parquet  # noqa: F401
            except ImportError as error:
                raise FarcallError(f"Parquet needs pyarrow ({error}). Install it, or write a .csv file.") from error
            return _write_parquet
    raise FarcallError(f"the name of the file must end in .csv, .jsonl or .parquet, and {path.name!r} does not")


def _as_text(field: Field) -> str:
    return field.isoformat() if isinstance(field, datetime.date | datetime.time) else str(field)


def _write_csv(path: Path, layout: TableLayout, blocks: Iterable[RowBlock]) -> None:
    # Without the byte order mark, Excel takes UTF-8 for the system's own encoding.
    encoding = "ascii" if layout.is_ascii else "utf-8-sig"
    with open(path, "w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_for_a_spreadsheet(layout.names))
        for block in blocks:
            writer.writerows(zip(*map(_for_a_spreadsheet, layout.columns(block)), strict=True))


def _for_a_spreadsheet(fields: Sequence[Field]) -> Sequence[Field]:
    """Put an apostrophe before each text or path that would be taken for a formula."""
    if set(map(type, fields)) <= _NUMBERS:
        return fields
    texts = (str(field) if isinstance(field, Path) else field for field in fields)
    return [f"'{text}" if type(text) is str and text.startswith(_FORMULA) else text for text in texts]


def _write_json_lines(path: Path, layout: TableLayout, blocks: Iterable[RowBlock]) -> None:
    encode = json.JSONEncoder(default=_as_text, check_circular=False).encode
    with open(path, "w", encoding="ascii", newline="\n") as file:
        for block in blocks:
            columns = dict(zip(layout.names, map(_finite, layout.columns(block)), strict=True))
            file.writelines(f"{encode(row)}\n" for row in RowBlock(block.size, columns).rows())


def _finite(fields: Sequence[Field]) -> Sequence[Field]:
    """Replace NaN and the infinities, which JSON lacks, by None."""
    if float not in set(map(type, fields)):
        return fields
    return [None if type(field) is float and not math.isfinite(field) else field for field in fields]


def _write_parquet(path: Path, layout: TableLayout, blocks: Iterable[RowBlock]) -> None:
    import pyarrow.parquet

    schema = pyarrow.schema([(_encodable(name), _arrow_type(layout.types[name])) for name in layout.names])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for columns in _row_groups(layout, blocks):
            arrays = [_arrow_array(fields, kind) for fields, kind in zip(columns, schema.types, strict=True)]
            writer.write_table(pyarrow.Table.from_arrays(arrays, schema=schema))


def _row_groups(layout: TableLayout, blocks: Iterable[RowBlock]) -> Iterator[list[list[Field]]]:
    group: list[list[Field]] = [[] for _ in layout.names]
    for block in blocks:
        for column, fields in zip(group, layout.columns(block), strict=True):
            column += fields
        if len(group) * len(group[0]) >= _FIELDS_IN_A_ROW_GROUP:
            yield group
            group = [[] for _ in layout.names]
    if group and group[0]:
        yield group


def _arrow_type(types: set[type]) -> Any:
    """Return the type of a column. One whose fields have no type in common holds their text."""
    import pyarrow

    known = [
        ({bool}, pyarrow.bool_()),
        ({int}, pyarrow.int64()),
        ({float}, pyarrow.float64()),
        ({int, float}, pyarrow.float64()),
        ({datetime.date}, pyarrow.date32()),
        ({datetime.datetime}, pyarrow.timestamp("us")),
        ({datetime.datetime, datetime.tzinfo}, pyarrow.timestamp("us", "UTC")),
        ({datetime.timedelta}, pyarrow.duration("us")),
    ]
    return next((kind for own, kind in known if own == types), pyarrow.string())


def _arrow_array(fields: list[Field], kind: Any) -> Any:
    import pyarrow

    if kind == pyarrow.string():
        fields = [
            field if field is None or (type(field) is str and field.isascii()) else _encodable(_as_text(field))
            for field in fields
        ]
    elif kind == pyarrow.float64():
        fields = [float(field) if type(field) is int else field for field in fields]
    return pyarrow.array(fields, kind)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
