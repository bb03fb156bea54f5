"""This looks up a site by its name, and checks it."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import BackendError
from ..connecting import backend_class, backend_names, is_batch_scheduler, is_built_in, scheme_of
from .files import FILE_NAME, read_tables, site_files, users_file
from .keys import EXECUTOR_KEYS, WrongType, nearest, plain_key, plain_value

_PATH_KEYS = ("files", "journal", "python", "shared_folder")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_TYPE_NAMES = {str: "text", bool: "true or false", list: "this list", dict: "this table"}


class Site(NamedTuple):
    """A site is one table of a `farcall.toml`, with its keys checked."""

    name: str
    file: Path
    # Where `--on` takes a script. An executor ignores it.
    host: str | None
    backends: list[str]
    # All other keys. `keywords` gives them as an executor on this machine takes them.
    options: Mapping[str, Any]
    # Whether `farcall run --detach` runs the script as a job there. An executor ignores it.
    as_job: bool = False

    def __str__(self) -> str:
        return f"{self.file}, [{self.name}]"

    def keywords(self) -> dict[str, Any]:
        """Return the options, with this machine's values for `~` and for variables such as $SCRATCH in paths."""
        keywords = dict(self.options)
        for key in keywords.keys() & _PATH_KEYS:
            if isinstance(value := keywords[key], list):
                keywords[key] = [self._expanded(key, item) for item in value]
            else:
                keywords[key] = self._expanded(key, value)
        return keywords

    def table_for_its_host(self) -> dict[str, Any]:
        return {"backend": self.backends, **self.options}

    def _expanded(self, key: str, path: str) -> str:
        def value_of(match: re.Match[str]) -> str:
            if not (value := os.environ.get(match[1] or match[2])):
                raise BackendError(f"{self}: {key} uses {match[0]}, which is not set on this machine")
            return value

        return os.path.expanduser(_VARIABLE.sub(value_of, path))


def find_site(name: str, script: str | None) -> Site | None:
    """Return the site of this name from the nearest file that has one."""
    for path in site_files(script):
        if (table := read_tables(path).get(name.strip().lower())) is not None:
            return _checked(name.strip().lower(), path, table)
    return None


def site_for_backend(target: object, script: str | None) -> Site | None:
    """Return the site that stands where a back end was asked for, or None if `target` is itself a back end."""
    if not isinstance(target, str) or target == "local" or "://" in target:
        return None
    if is_built_in(target) or target in backend_names():
        _refuse_a_site_called(target, script)
        return None
    if site := find_site(target, script):
        return site
    if not (sites := dict(_tables(script))):
        return None
    names = ", ".join(f"{name} in {path}" for name, (path, _) in sites.items())
    raise BackendError(
        f"there is no back end called {target!r}, and no such site.{nearest(target, [*sites, *backend_names()])} "
        f"The sites are {names}. Each begins with a line such as [physics], in a {FILE_NAME} in the project's folder "
        f"or in {users_file().parent}."
    )


def sites_for_host(host: str, text: str, script: str | None) -> Iterator[Site]:
    """Yield the sites that a script on that host may use: those that name it, and others that `text` mentions."""
    for name, (path, table) in _tables(script):
        its_host = {plain_key(key): value for key, value in table.items()}.get("host")
        is_mentioned = re.search(rf"""(^|["'=]){re.escape(name)}($|["'])""", text, re.IGNORECASE | re.MULTILINE)
        if its_host == host or (is_mentioned and its_host is None):
            yield _checked(name, path, table)


def _tables(script: str | None) -> Iterator[tuple[str, tuple[Path, dict[str, Any]]]]:
    """Yield each name once, with the nearest file that has it and its table there."""
    seen = set()
    for path in site_files(script):
        for name, table in read_tables(path).items():
            if name not in seen:
                seen.add(name)
                yield name, (path, table)


def _refuse_a_site_called(backend: str, script: str | None) -> None:
    """Its options would be silently ignored. A file that cannot be read is no reason to refuse the back end."""
    for path in site_files(script):
        tables = {}
        with contextlib.suppress(BackendError):
            tables = read_tables(path)
        if backend in tables:
            raise BackendError(f"{path}: [{backend}] is the name of a back end. Give the site another, and use that.")


def _checked(name: str, path: Path, table: Mapping[str, Any]) -> Site:
    where, options = f"{path}, [{name}]", {}
    for typed, value in table.items():
        if (key := plain_key(typed)) in options:
            raise BackendError(f"{where}: {typed} is given twice, in different spellings")
        try:
            options[key] = plain_value(key, value)
        except WrongType as wanted:
            found = _TYPE_NAMES.get(type(value), value if key != "secret" else "a number")
            raise BackendError(f"{where}: {typed} must be {wanted}, not {found}") from None
    has_backend = "backend" in options
    host, backends, as_job = options.pop("host", None), options.pop("backend", ["local"]), options.pop("as_job", False)
    site = Site(name, path, host, backends, options, as_job)
    _check_keys(site, has_backend=has_backend)
    if as_job and not any(map(is_batch_scheduler, backends)):
        raise BackendError(f'{where}: as_job needs backend = "slurm" or "gridengine"')
    return site


def _check_keys(site: Site, *, has_backend: bool) -> None:
    known = {"backend", "host", "as_job", *EXECUTOR_KEYS}
    for url in site.backends:
        scheme = url.partition("://")[0]
        if not is_built_in(scheme) and scheme not in (names := backend_names()):
            raise BackendError(
                f"{site}: backend: there is no back end called {scheme!r}.{nearest(scheme, names)} "
                f"There are {', '.join(names)}."
            )
        known.update(backend_class(scheme).options_for(url))
        if not is_built_in(scheme):
            return  # Another package's back end need not name its options, and checks them itself.
    # A misspelt `backend` makes every option of the intended back end unknown, so near misses come first.
    if unknown := site.options.keys() - known:
        key = min(unknown, key=lambda key: (not nearest(key, ["backend"]), key))
        note = "" if has_backend else ' It names no back end, as in backend = "slurm", so it has "local".'
        raise BackendError(
            f"{site}: there is no key {key!r}.{nearest(key, known)}{note} "
            f"The keys for {' and '.join(map(scheme_of, site.backends))} are {', '.join(sorted(known))}."
        )
