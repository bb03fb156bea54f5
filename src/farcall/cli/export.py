"""`farcall export`, which writes the records of a stage to a file."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ..display import text
from ..display.table_files import TableLayout, dump_blocks, dumped_blocks, writer_for
from ..errors import FarcallError
from ..journal.notebook.table import StageTable
from ..remote.addresses import RunAddress
from ..system.files import atomic_write
from .journals import refuse_to_replace_a_database


def export(journal: str, options: argparse.Namespace) -> int:
    def dump(file: IO[bytes]) -> int:
        dump_blocks(StageTable(journal, options.stage, options.run).blocks(), file)
        file.flush()
        return 0

    return dump(sys.stdout.buffer) if options.for_the_client else _write(dump, options.output)


def export_from(address: RunAddress, options: argparse.Namespace) -> int:
    """Have another host send the rows. The file is made here, so only this machine needs pyarrow."""
    from ..remote import client

    run = [] if options.run is None else [f"--run={options.run}"]
    words = ["export", "--for-the-client", "--output=-", *run, "--", None, options.stage]
    return _write(lambda file: client.command_on(address, words, output=file), options.output)


def _write(dump: Callable[[IO[bytes]], int], output: str) -> int:
    """Write the rows that `dump` gives, unless it returns an exit status other than 0."""
    target = Path(output)
    write = writer_for(target)
    try:
        refuse_to_replace_a_database(target)
        # Beside the target, since the system's temporary folder may be small, or lie in memory.
        with tempfile.TemporaryFile(dir=target.parent) as rows:
            if status := dump(rows):
                return status
            layout = TableLayout(dumped_blocks(rows))
            with atomic_write(target.resolve()) as draft:
                write(draft, layout, dumped_blocks(rows))
    except OSError as error:
        raise FarcallError(f"cannot write {target}: {error.strerror or error}") from error
    size = text.size(target.stat().st_size)
    print(f"Wrote {text.counted(layout.size, 'row')} to {text.harmless(output)} ({size})", file=sys.stderr)
    return 0
