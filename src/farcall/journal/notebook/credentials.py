"""This module keeps credentials out of tables and command lines, which people pass on to others."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ...system.variables import is_credential

HIDDEN = "<hidden>"
_SHORTEST_SECRET = 8
_PASSWORD_IN_A_URL = re.compile(r"(://[^\s/:@]*:)[^\s/]+(?=@)")
_SETTING = re.compile(r"((?<![\w.-])[\w.-]+=|(?<![\w.-])--[\w.-]+ )(?!-)[^\s&;]+")


def secrets_of_the_environment() -> list[str]:
    """Return the values of the variables that have a credential's name."""
    found = [value for name, value in list(os.environ.items()) if is_credential(name)]
    return sorted((value for value in found if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)


@functools.lru_cache(4096)
def names_a_credential(name: str) -> bool:
    """Return whether a word of a name says that its value is secret, as in `db.password`, `--api-key` or `apiKey`."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name)
    return is_credential(words) or "authorization" in words.lower()


def hide_in_column(name: str, values: Sequence[Any], secrets: Sequence[str] = ()) -> Sequence[Any]:
    """Return a column without its credentials. A number under the name "token" is a count or an id, and stays."""
    if names_a_credential(name):
        kinds = (str, int, float) if names_a_credential(re.sub("(?i)token", "", name)) else (str,)
        return [HIDDEN if type(value) in kinds else value for value in values]
    if str not in set(map(type, values)):
        return values
    together = " ".join([value for value in values if type(value) is str])
    if not any(sign in together for sign in ("://", "=", "--", *secrets)):
        return values
    return [hide_in_text(value, secrets) if type(value) is str else value for value in values]


def hide_in_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Return a text without the `secrets`, the password of a URL, or the value in `token=...` or `--token ...`."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    text = _PASSWORD_IN_A_URL.sub(rf"\1{HIDDEN}", text)
    return _SETTING.sub(lambda found: found[1] + HIDDEN if names_a_credential(found[1]) else found[0], text)


def hide_in_command(words: Sequence[Any]) -> list[Any]:
    """Return a sequence without the values of options such as `--token`, which may hold spaces."""
    shown = list(words)
    for position, word in enumerate(words):
        if type(word) is str and (option := re.match(r"[\w.+-]+=|--[\w.-]+$", word)) and names_a_credential(option[0]):
            if option[0].endswith("="):
                shown[position] = option[0] + HIDDEN
            elif position + 1 < len(words) and type(value := words[position + 1]) is str and not value.startswith("--"):
                shown[position + 1] = HIDDEN
    return shown
