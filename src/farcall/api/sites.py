"""This puts the sites that an `Executor` names together with the keywords that it was given."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..backends.connecting import backend_class, require_known, scheme_of
from ..backends.sites.files import main_script
from ..backends.sites.keys import EXECUTOR_KEYS
from ..backends.sites.site import Site, site_for_backend
from ..errors import BackendError, FarcallError, ResourceError
from ..protocol import resources as resource_requests
from ..submitting.environments import ProcessOptions
from .arguments import process_options


class BackendChoice:
    """A choice is the `backend` of an `Executor`, or its default, with each site replaced by what it stands for."""

    def __init__(self, backend: object) -> None:
        self.sites: list[Site] = []
        # The keywords that the sites give to the executor as a whole.
        self.keywords: dict[str, Any] = {}
        # The back ends, and beside each the options that its site gives to it alone.
        self._members: list[object] = []
        self.member_options: list[Mapping[str, Any]] = []
        if backend is None:
            self._add_default()
        else:
            for member in backend if isinstance(backend, list | tuple) else [backend]:
                self._add(member)
        if len(self._members) == 1:
            self.keywords |= self.member_options.pop()

    @property
    def target(self) -> object:
        return self._members[0] if len(self._members) == 1 else self._members

    def value(self, name: str, given: Any) -> Any:
        """Return the keyword that was given, or else the sites'."""
        return self.keywords.get(name) if given is None else given

    def backend_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        executors = (*EXECUTOR_KEYS, "workers", "resources")
        own = {key: value for key, value in self.keywords.items() if key not in executors}
        return own | {key: value for key, value in given.items() if value is not None or key not in own}

    def with_files(self, given: Any) -> Any:
        """Return the files that were listed, and the sites' too."""
        if "files" not in self.keywords:
            return given
        return [*self.keywords["files"], *([given] if isinstance(given, str | os.PathLike) else given)]

    def with_variables(self, given: ProcessOptions) -> ProcessOptions:
        """Add the sites' `env` to the variables that were given, which win."""
        sites = process_options(None, (), None, self.keywords.get("env"))
        values = {name: value for name, value in sites.env.items() if name not in given.passed_on}
        names = [name for name in sites.passed_on if name not in (*given.env, *given.passed_on)]
        return given._replace(env={**values, **given.env}, passed_on=[*names, *given.passed_on] or ())

    @contextlib.contextmanager
    def naming_the_sites(self) -> Iterator[None]:
        """Have an error about an option say which file the option may have come from."""
        try:
            yield
        except (FarcallError, TypeError, ValueError) as error:
            if self.sites and len(error.args) == 1:
                error.args = (f"{' and '.join(map(str, self.sites))}: {error}",)
            raise

    def _add_default(self) -> None:
        name = os.environ.get("FARCALL_BACKEND") or "local"
        try:
            self._add(name)
            if not self.sites:
                require_known(scheme_of(name))
        except BackendError as error:
            raise BackendError(f"FARCALL_BACKEND: {error}") from error.__cause__

    def _add(self, member: object) -> None:
        if not (site := site_for_backend(member, main_script())):
            self._members.append(member)
            self.member_options.append({})
            return
        options = site.keywords()
        for key in options.keys() & EXECUTOR_KEYS:
            if self.keywords.setdefault(key, value := options.pop(key)) != value:
                other = next(other for other in self.sites if key in other.options)
                raise BackendError(f"{site} and {other} differ in {key}, but one executor has only one")
        self.sites.append(site)
        for url in site.backends:
            taken = backend_class(scheme_of(url)).options_for(url) if len(site.backends) > 1 else options.keys()
            self._members.append(url)
            own = {key: value for key, value in options.items() if key in taken}
            if "resources" in own:
                try:
                    own["resources"] = resource_requests.parse(own["resources"])
                except ResourceError as error:
                    raise ResourceError(f"{site}: resources: {error}") from None
            self.member_options.append(own)
