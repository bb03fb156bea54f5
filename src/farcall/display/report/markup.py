"""Escapes a journal's text for the page. No text gets there in any other way."""

import html

from .. import text

# style.css defines this many stage colours, as the classes c0, c1 and so on.
COLOURS = 8


def line(value: str, most: int = 120) -> str:
    return html.escape(text.one_line(value, most))


def block(value: str) -> str:
    return html.escape(text.harmless(value))
