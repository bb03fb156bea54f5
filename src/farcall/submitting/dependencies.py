"""This module recognises what stands for other tasks' results among a task's arguments."""

from concurrent.futures import Future

from ..work.nodes import Input


class Dependency:
    """This is the base of farcall's futures, arrays and selections."""

    # Tells executors apart.
    _run_id: str

    def _as_input(self) -> Input:
        raise NotImplementedError


# Any other future is among them so that it is refused, and not copied.
DEPENDENCIES = (Future, Dependency)


def require_own(dependency: object, run_id: str) -> Dependency:
    if not isinstance(dependency, Dependency) or dependency._run_id != run_id:
        raise ValueError(
            f"{dependency!r} belongs to another executor, so it cannot be a dependency here. "
            "Pass its value instead, as in future.result()."
        )
    return dependency
