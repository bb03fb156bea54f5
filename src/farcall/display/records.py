"""Gives the log records of tasks to the client's own handlers."""

import contextlib
import json
import logging


def show_records(task: str, lines: str) -> str:
    """Hand on records, which come as a line of JSON each.

    Return, as text, those for which the client has no handler.
    """
    unhandled = []
    for line in lines.splitlines():
        with contextlib.suppress(Exception):  # A flood is cut anywhere; and a handler must not end the run.
            fields, was_handled = json.loads(line)
            record = logging.makeLogRecord({**fields, "taskName": task})
            logger = logging.getLogger(record.name)
            if was_handled:
                logger = logging.root
            if logger.hasHandlers():
                logger.handle(record)
            elif not was_handled:
                unhandled.append(logging.Formatter().format(record) + "\n")
    return "".join(unhandled)
