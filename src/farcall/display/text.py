"""Formats numbers for people to read, and makes a task's text harmless for a terminal."""

import re

_SEQUENCE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)")
# All controls but tab and newline, line separators, overrides of the writing direction, and lone surrogates.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Return the text without a terminal's escape sequences, and with other control characters spelled out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _SEQUENCE.sub("", text))


def one_line(text: str, most: int) -> str:
    """Return the start of a text as one harmless line, of at most `most` characters."""
    line = " ".join(harmless(text[: 4 * most]).split())
    return line if len(line) <= most else line[: most - 3] + "..."


def printed_lines(text: str) -> list[str]:
    """Return what a terminal would be left showing: of a line that is redrawn, only its last form."""
    return [harmless(line.rstrip("\r").rpartition("\r")[2]) for line in text.removesuffix("\n").split("\n")]


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds <= 0:
        return "0 s"
    for limit, scale, unit in (0.0009995, 1e6, "us"), (0.9995, 1e3, "ms"), (59.95, 1, "s"):
        if seconds < limit:
            return f"{seconds * scale:.3g} {unit}"
    whole = round(seconds)
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s"
    if whole < 86400:
        return f"{whole // 3600} h {whole // 60 % 60} min"
    return f"{whole // 86400:,} d {whole // 3600 % 24} h"


def rate(per_second: float) -> str:
    if per_second >= 100:
        return f"{per_second:,.0f}/s"
    if per_second >= 1:
        return f"{per_second:.1f}/s"
    return f"{per_second * 60:.1f}/min" if per_second >= 1 / 60 else f"{per_second * 3600:.1f}/h"


def size(count: float) -> str:
    for unit in "B", "kB", "MB", "GB", "TB":
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"


def table(rows: list[list[str]], left: int = 1) -> list[str]:
    """Return lines with aligned columns, of which the first `left` are flush left. Empty columns take no room."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if position < left else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        ).rstrip()
        for row in rows
    ]
