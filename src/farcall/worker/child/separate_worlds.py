"""Refuses ranks that do not know of each other, since every reduction would then silently give a wrong answer."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator

from ...errors import FarcallError
from ...packing.native.loader import images

# Those with MPI 5's common interface are left out. They have their maker's name, but other handles.
_MPI_LIBRARY = re.compile(r"libmpi(ch)?(?!_abi)[._-]")
_MPICH_FAMILY, _MPICH_WORLD = re.compile("MPICH|MVAPICH|Intel"), 0x44000000
_LONGEST_VERSION = 8192


def check_mpi(ranks: int) -> None:
    """Raise if MPI runs in this process, but without the other ranks."""
    for size, version in _mpi_worlds():
        if size != ranks:
            library = " ".join(version.partition("\n")[0].strip("\0").split())
            raise FarcallError(
                f"this task has {ranks} ranks, but MPI sees {size}: the launcher does not speak the protocol of its "
                f"library ({library}). Put that library's mpiexec first on the workers' PATH. With nodes=, name the "
                'plugin from `srun --mpi=list` that it needs, as in Executor(setup="export SLURM_MPI_TYPE=pmix").'
            )


def check_torch(ranks: int, size: int) -> None:
    """Raise if the group that torch has just made, with this size, lacks some of the ranks."""
    if size < ranks:
        check_mpi(ranks)
        raise FarcallError(
            f"this task has {ranks} ranks, but torch.distributed sees {size}. Call init_process_group without rank= "
            "and world_size=, or take those from the variables RANK and WORLD_SIZE, and not from SLURM's."
        )


def _mpi_worlds() -> Iterator[tuple[int, str]]:
    """Yield the size of the world and the version of each MPI that is running here, whatever has started it."""
    if mpi := sys.modules.get("mpi4py.MPI"):
        if mpi.Is_initialized() and not mpi.Is_finalized():
            yield mpi.COMM_WORLD.Get_size(), mpi.Get_library_version()
        return
    for handle, image in (images() or {}).items():
        if not _MPI_LIBRARY.match(os.path.basename(image.path)):
            continue
        library = ctypes.CDLL(image.path, handle=handle)
        if not hasattr(library, "MPI_Get_library_version"):
            continue
        if not _answer(library, "MPI_Initialized") or _answer(library, "MPI_Finalized"):
            continue
        text = ctypes.create_string_buffer(_LONGEST_VERSION)
        _answer(library, "MPI_Get_library_version", text)
        version = text.value.decode(errors="replace")
        if hasattr(library, "ompi_mpi_comm_world"):
            yield _answer(library, "MPI_Comm_size", library["ompi_mpi_comm_world"]), version
        elif _MPICH_FAMILY.search(version):
            yield _answer(library, "MPI_Comm_size", _MPICH_WORLD), version


def _answer(library: ctypes.CDLL, function: str, *arguments: object) -> int:
    """Call a function of MPI's that puts a number in its last argument."""
    library[function](*arguments, ctypes.byref(answer := ctypes.c_int()))
    return answer.value
