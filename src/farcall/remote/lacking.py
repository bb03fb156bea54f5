"""On the client: the packages that `--package` adds, and the advice to use it when a host turns out to lack one."""

import contextlib
import re
from collections.abc import Sequence

from packaging.requirements import InvalidRequirement, Requirement

from ..errors import FarcallError
from ..shipping.packages import inventory
from ..shipping.packages.copying import describe
from ..shipping.packages.needs import normalised
from ..shipping.packages.requirements import meeting
from ..shipping.packages.surveying import versions_of

# How Python says it, and how pandas does.
_MISSING = re.compile(rb"(?:No module named|Missing optional dependency|`Import) ['`]?(\w+)")
_LONGEST_MATCH = 200


def checked_packages(requirements: Sequence[str]) -> list[str]:
    """Return the requirements of `--package`, or raise unless this machine has a version to match for each."""
    checked = []
    for words in requirements:
        try:
            requirement = Requirement(words.strip())
        except InvalidRequirement:
            raise FarcallError(
                f"--package takes a requirement such as xarray or 'dask[array]', not {words!r}"
            ) from None
        owners = versions_of([requirement.name])
        if normalised(requirement.name) not in inventory.installed() and len(owners) == 1:
            (requirement.name,) = owners  # It is the name of a module.
        metadata = inventory.installed().get(name := normalised(requirement.name))
        package = describe(name, metadata)
        if metadata and not package:
            raise FarcallError(f"--package {words}: an editable install is your own code. Import it in the script.")
        if not meeting(requirement, package):
            has = f"this machine has {package}" if package else "it is not installed on this machine"
            raise FarcallError(f"--package {words}: {has}. Install it here first, and the host gets the same version.")
        checked.append(str(requirement))
    return checked


def still_installed(requirements: Sequence[str]) -> list[str]:
    """Return those of the requirements of an earlier `--package` that this machine still meets."""
    met = []
    for words in requirements:
        with contextlib.suppress(FarcallError):
            met += checked_packages([words])
    return met


class MissingModules:
    """Notices the modules that a host's output says are missing."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._last = b""

    def read(self, output: bytes) -> None:
        output = self._last + output
        self._modules.update(name.decode() for name in _MISSING.findall(output))
        self._last = output[-_LONGEST_MATCH:]

    def advice(self, host: str) -> str:
        """Return what to do about those that this machine has, if it has any."""
        if not (names := sorted(versions_of(self._modules))):
            return ""
        options = " ".join(f"--package {name}" for name in names)
        return f"farcall: {host} lacks {', '.join(names)}, which this machine has. Add {options} to `farcall run --on`."
