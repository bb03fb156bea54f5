"""Reads which indexes pip is set up to use on this machine. Sites name their own there, and uv does not read that."""

import configparser
import contextlib
import os
import sys

_NAMES = "index-url", "extra-index-url", "find-links", "no-index"


def index_settings() -> dict[str, str]:
    """The settings that say where packages come from, by the names of pip's options."""
    parser = configparser.RawConfigParser()
    for path in _files():
        with contextlib.suppress(configparser.Error, UnicodeError):  # pip itself reports a malformed file.
            parser.read(path)
    found: dict[str, str] = {}
    for section in filter(parser.has_section, ["global", "install"]):
        found |= {name.replace("_", "-"): value for name, value in parser.items(section)}
    settings = {name: os.environ.get(f"PIP_{name.upper().replace('-', '_')}") or found.get(name) for name in _NAMES}
    if (settings["no-index"] or "").lower() not in ("1", "true", "yes", "on", "y", "t"):
        del settings["no-index"]
    return {name: value for name, value in settings.items() if value}


def variables_for_uv(settings: dict[str, str]) -> dict[str, str]:
    """The same indexes for uv. They are not arguments, since a URL may hold a password, and all users see those."""
    variables = {
        "UV_INDEX_URL": settings.get("index-url", ""),
        "UV_EXTRA_INDEX_URL": " ".join(settings.get("extra-index-url", "").split()),
        "UV_FIND_LINKS": ",".join(settings.get("find-links", "").split()),
    }
    return {name: value for name, value in variables.items() if value}


def _files() -> list[str]:
    """pip's configuration files, of which a later one wins."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    files = [*(f"{folder}/pip/pip.conf" for folder in system), "/etc/pip.conf"]
    if not os.path.exists(named):
        user = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        files += ["~/.pip/pip.conf", f"{user}/pip/pip.conf", "~/Library/Application Support/pip/pip.conf"]
    return [*map(os.path.expanduser, files), f"{sys.prefix}/pip.conf", named]
