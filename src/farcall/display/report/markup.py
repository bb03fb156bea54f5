"""Escapes a journal's text for the page. No text gets there in any other way."""

import html

from .. import text

# style.css defines this many stage colours, as the classes c0, c1 and so on.
COLOURS = 8


def line(value: str, most: int = 120) -> str:
    return html.escape(text.one_line(value, most))


def block(value: str) -> str:
    return html.escape(text.harmless(value))


def table(headings: list[str], rows: list[list[str]], kind: str) -> str:
    """Return a table of cells that are markup already, or nothing if there are no rows."""
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    return f'<table class="{kind}"><tr>{head}</tr>{body}</table>' if rows else ""
