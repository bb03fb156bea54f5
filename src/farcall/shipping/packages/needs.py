"""Defines what a client says of its packages, and the blobs in which that travels."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

# The first line of a blob says which it is: `Needs`, a zip of the `packaging` library, or a zip of one package.
NEEDS, TOOLS, COPY = b"needs", b"tools", b"copy "


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def url_of(origin: dict[str, Any]) -> str:
    """What an installer takes, for the content of a `direct_url.json`."""
    url, source = str(origin["url"]), origin.get("vcs_info")
    url = f"{source['vcs']}+{url}@{source['commit_id']}" if source else url
    return f"{url}#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else url


class Package(NamedTuple):
    """One version of a distribution."""

    name: str
    version: str
    requires: Sequence[str] = ()
    modules: Sequence[str] = ()
    # Set if it did not come from an index, where the same name and version may be other code.
    digest: str = ""
    # Where it came from in that case, if another machine may reach it.
    url: str = ""
    # Where the client's files run; or why they cannot be copied at all.
    tags: Sequence[str] = ()
    obstacle: str = ""
    # Digests of the client's files, and of the Python sources among them. Empty where any such version will do.
    content: str = ""
    sources: str = ""
    # Set if it was installed from version control.
    commit: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()

    @property
    def key(self) -> str:
        return "-".join(filter(None, [self.name, self.version, self.content or self.digest]))

    @property
    def can_run_anywhere(self) -> bool:
        """Whether the client's files are pure Python, and can be copied."""
        return bool(self.content) and not self.obstacle and all(tag.endswith("-any") for tag in self.tags)


class Needs(NamedTuple):
    """What the client asks of a machine's packages, with a description of its own to go by."""

    # Whether to "compare" versions only, to "match" the client's, or to "satisfy" the requirements by any version.
    mode: Literal["compare", "match", "satisfy"]
    requirements: Sequence[str]
    # By name: what the requirements lead to on the client. None for what it does without, or sends in another way.
    client: dict[str, Package | None]
    platform: str
    # An installer that has failed is not tried again within one run.
    run: str
    # The names that are None in `client` because it does without them.
    absent: Sequence[str] = ()

    def encode(self) -> bytes:
        return NEEDS + b"\n" + json.dumps(self).encode()

    @classmethod
    def from_json(cls, fields: Any) -> "Needs":
        needs = cls._make(fields)
        return needs._replace(client={name: found and Package._make(found) for name, found in needs.client.items()})
