"""This module keeps credentials out of tables and command lines, which people pass on to others."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ...system.variables import is_credential

HIDDEN = "<hidden>"
_SHORTEST_SECRET = 8
_PASSWORD_IN_A_URL = re.compile(r"(:/+[^\s/:@]*:)[^\s/]+(?=@)")
_USER_IN_A_URL = re.compile(r"(https?:/+)[^\s/:@]+(?=@)")
# A name, with what parts it from its value in a command, a query, a header, JSON or YAML.
_SETTING = re.compile(r"""(?<![\w.-])(?:[\w.-]+["']? ?[=:] *|--[\w.-]+ +(?!-))""")
_VALUE = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|(?:(?:Bearer|Basic|Token) +)?[^\s&;]+""", re.IGNORECASE)
_PASSWORD = re.compile(r"(^|_)pwd(_|$)|\w_pass$|password(_|$)|authorization", re.IGNORECASE)


def secrets_of_the_environment() -> list[str]:
    """Return the values of the variables that have a credential's name."""
    found = [value for name, value in list(os.environ.items()) if is_credential(name)]
    return sorted((value for value in found if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)


@functools.lru_cache(4096)
def names_a_credential(name: str) -> bool:
    """Return whether a word of a name says that its value is secret, as in `db.password`, `--api-key` or `apiKey`."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_")
    return not name.startswith("--no-") and (is_credential(words) or bool(_PASSWORD.search(words)))


def _ends_in_a_secret(name: str) -> bool:
    last = re.findall(r"[A-Za-z][a-z]+|[A-Z]+|$", name)[-2:][0].lower()
    return last in ("key", "pass") or (last != "token" and names_a_credential(last))


def hide_in_column(name: str, values: Sequence[Any], secrets: Sequence[str] = ()) -> Sequence[Any]:
    """Return a column without its credentials. A number under `eos_token` or `auth_rate` is none, and stays."""
    if names_a_credential(name):
        kinds = (str, int, float) if _ends_in_a_secret(name) else (str,)
        return [HIDDEN if type(value) in kinds else value for value in values]
    if str not in set(map(type, values)):
        return values
    together = " ".join([value for value in values if type(value) is str])
    if not any(sign in together for sign in (":", "=", "--", *secrets)):
        return values
    return [hide_in_text(value, secrets) if type(value) is str else value for value in values]


def hide_in_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Return a text without the `secrets`, the login of a URL, or the value of a setting such as `token=...`."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    for pattern in _PASSWORD_IN_A_URL, _USER_IN_A_URL:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    shown, reached = list[str](), 0
    for name in _SETTING.finditer(text):
        if name.start() >= reached and names_a_credential(name[0]) and (value := _VALUE.match(text, name.end())):
            shown += text[reached : name.end()], HIDDEN
            reached = value.end()
    return "".join(shown) + text[reached:]


def hide_in_command(words: Sequence[Any]) -> list[Any]:
    """Return a sequence without the values of options such as `--token`, which may hold spaces."""
    shown = list(words)
    if len(words) == 2 and type(words[0]) is type(words[1]) is str and re.fullmatch(r"\w[\w.-]*", words[0]):
        shown[1] = HIDDEN if names_a_credential(words[0]) else words[1]  # It may be a header, or a dict's item.
    for position, word in enumerate(words):
        if type(word) is str and (option := re.match(r"[\w.+-]+=|--[\w.-]+$", word)) and names_a_credential(option[0]):
            if option[0].endswith("="):
                shown[position] = option[0] + HIDDEN
            elif position + 1 < len(words) and type(value := words[position + 1]) is str and not value.startswith("--"):
                shown[position + 1] = HIDDEN
    return shown
