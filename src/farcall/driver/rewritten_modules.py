"""This module fails a task that has changed a module which the executor had read already.

After a plain call, the next import of that module would get the new code. Workers would go on getting the old, and the
journal's keys would stand for that.
"""

import os
import sys
from collections.abc import Iterable

from ..errors import FarcallError
from ..planning.batches import BatchRecord
from ..protocol.batches import Outcome
from ..shipping.sources import Source
from ..system.file_states import digest_of_bytes
from .refusals import with_refusals

_REWRITTEN = (
    "the task has changed {path}, but the executor had read the module {module} before that, and its tasks would "
    "import the old code.\nIf the task writes the same each time, run the script again. Otherwise write generated code "
    "outside your packages, and load it with runpy.run_path."
)


def without_rewritten_modules(batch: BatchRecord, outcome: Outcome) -> Outcome:
    """Return the outcome, with a failure in place of the result of each task that has changed such a module."""
    errors = {}
    for position, path, digest in outcome.written_sources:
        is_new_result = batch.ended <= position < outcome.ended and position not in outcome.failed
        if is_new_result and (environment := batch.span_at(position).node.options.environment):
            for source in _outdated(environment.sources, path, digest):
                errors[position] = FarcallError(_REWRITTEN.format(path=source.path, module=source.module))
    return with_refusals(batch, outcome, errors)


def _outdated(sources: Iterable[Source], path: str, digest: bytes) -> Iterable[Source]:
    """A module that the script has imported stays as it is for a plain call too."""
    name = os.path.basename(path)
    for source in sources:
        is_unimported = source.path.endswith(name) and source.module not in sys.modules
        if (
            is_unimported
            and path in (source.path, os.path.realpath(source.path))
            and digest_of_bytes(source.text) != digest
        ):
            yield source
