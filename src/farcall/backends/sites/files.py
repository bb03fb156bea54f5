"""This finds the files that define sites, and turns each into its tables. It does not look at what they hold."""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ...system.private import others_may_change

FILE_NAME = "farcall.toml"


def main_script() -> str | None:
    return getattr(sys.modules.get("__main__"), "__file__", None)


def site_files(script: str | None) -> Iterator[Path]:
    """Yield the files that exist, the nearest first: by the script, here, above those, and then the user's own."""
    starts = [Path.cwd()]
    if script:
        starts.insert(0, Path(os.path.abspath(script)).parent)
    for folder in dict.fromkeys([*starts, *(parent for start in starts for parent in start.parents)]):
        if os.path.exists(folder / FILE_NAME):
            yield folder / FILE_NAME
    if os.path.exists(own := users_file()):
        yield own


def users_file() -> Path:
    import platformdirs  # It is slow to import, and most executors name no site.

    return platformdirs.user_config_path("farcall", appauthor=False, roaming=True) / FILE_NAME


def read_tables(path: Path) -> dict[str, dict[str, Any]]:
    """Return a file's tables, by their names in lower case."""
    import tomllib

    text = _read_own(path)
    try:
        content = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise BackendError(f"{path} is not valid TOML: {error}{_advice(str(error), text)}") from None
    tables = {}
    for name, table in content.items():
        if not isinstance(table, dict):
            raise BackendError(f"{path}: {name} is in no site. Put a line such as [physics] above a site's keys.")
        if name.lower() in tables:
            raise BackendError(f"{path} has the site {name!r} twice, in different letter case")
        tables[name.lower()] = table
    return tables


def as_toml(tables: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the text of a file that `read_tables` reads as these."""
    return "".join(f"{_toml(name)} = {_toml(table)}\n" for name, table in tables.items())


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return str(value)


def _read_own(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            if others_may_change(os.fstat(file.fileno())):
                raise BackendError(
                    f"another user can write {path}, and its shell lines would run as you. If you trust what it holds, "
                    f"use a copy of your own, or if it is yours, run: chmod go-w {shlex.quote(str(path))}"
                )
            return file.read().decode("utf-8-sig")
    except OSError as error:
        raise BackendError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise BackendError(f"{path} is not valid TOML: save it as UTF-8") from None


def _advice(error: str, text: str) -> str:
    """Name the key of the faulty line. Its value is not shown, since it may be a secret."""
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    if not (found := re.match(r"\s*([\w-]+)\s*[=:]", line)) or "overwrite" in error:
        return ""
    return f". Write {found[1]} = \"...\" for text, with straight quotes, or {found[1]} = '...' if it has backslashes."
