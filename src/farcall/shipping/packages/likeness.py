"""Decides whether a distribution that a worker already has will do in place of the client's."""

from . import contents, inventory
from .needs import Package


def will_do(metadata: str | None, package: Package) -> bool:
    """Return whether the distribution at `metadata` can stand for the client's `package`.

    A site's own build of the client's version will do, but not what is known to be other code.
    """
    if not metadata or not inventory.is_build_of(version := inventory.version_at(metadata), package.version):
        return False
    if version == package.version and contents.has_edited_sources(metadata):
        return bool(package.sources) and contents.as_now(metadata).sources == package.sources
    if package.commit and package.commit == inventory.commit_at(metadata):
        return True
    if package.digest or _is_from_a_checkout(metadata):
        # Here one version may stand for any number of states of the code.
        return bool(package.content) and contents.as_recorded(metadata).content == package.content
    if version == package.version and package.can_run_anywhere and _is_pure_python(metadata):
        return contents.as_recorded(metadata).content in ("", package.content)
    return True


def is_built_from_the_same_sources(metadata: str | None, package: Package) -> bool:
    """Return whether two builds of a compiled project, each installed from a folder, have the same Python sources."""
    if not metadata or package.commit or not inventory.is_build_of(inventory.version_at(metadata), package.version):
        return False
    return bool(package.sources) and contents.as_recorded(metadata).sources == package.sources


def _is_from_a_checkout(metadata: str) -> bool:
    origin = inventory.origin_at(metadata)
    return "vcs_info" in origin or bool(origin.get("dir_info", {}).get("editable"))


def _is_pure_python(metadata: str) -> bool:
    tags = inventory.tags_at(metadata)
    return bool(tags) and all(tag.endswith("-any") for tag in tags)
