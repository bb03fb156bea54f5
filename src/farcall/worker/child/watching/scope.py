"""Knows the paths that never count: those of the system, of installed packages, and of libraries' own caches."""

import os
import sys
from typing import TYPE_CHECKING

from ....packing import copied_paths
from ....packing.inspection.ownership import is_installed

if TYPE_CHECKING:
    from .lookout import Lookout

_OF_THE_SYSTEM = (
    *("/proc", "/sys", "/etc", "/bin", "/sbin", "/var/cache", "/var/log", "/var/run", "/var/lib/sss"),
    *(f"/run/{name}" for name in ("systemd", "user", "udev", "lock", "munge", "slurm", "nscd", "nvidia")),
    *(f"/usr/{name}" for name in ("bin", "sbin", "share", "local/share", "include", "libexec")),
)
_OF_AN_ENVIRONMENT = "share", "etc", "include", "ssl", "conda-meta", "pyvenv.cfg"
# A cache that is not listed counts like data. That may run a task again, but never gives a wrong answer.
_IN_THE_CACHE_FOLDER = (
    *("matplotlib", "fontconfig", "numba", "pip", "uv", "jedi", "mesa_shader_cache", "jax", "pyopencl", "pytools"),
    *("torch/kernels", "torch_extensions", "huggingface/hub/.locks", "huggingface/xet", "farcall"),
)
_IN_THE_HOME_FOLDER = ".nv", ".triton", ".cupy", ".pytensor", ".ccache", ".matplotlib"
_NAMED_BY_A_VARIABLE = "NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "SYSTEMROOT"
# How the names start that libraries give to their own files among temporary ones and in shared memory.
_AMONG_TEMPORARY_FILES = "torchinductor_", "hsperfdata_", "hydra_hwloc_", "ompi.", "farcall-"
_IN_SHARED_MEMORY = (
    "sem.",
    "psm_",
    "torch_",
    "joblib_",
    "__KMP_",
    "vader_",
    "sm_segment.",
    "mpich_",
    "nccl-",
    "farcall-",
)


class Scope:
    """A scope decides whether an absolute path counts. `scratch` is the worker's own folder.

    In a copy of the project, the `lookout` is told of every access first, whether it counts or not.
    """

    def __init__(self, scratch: str, lookout: "Lookout | None" = None) -> None:
        self.lookout = lookout
        home = os.path.expanduser("~")
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
        prefixes = {sys.prefix, sys.base_prefix} - {"/usr/local"}
        folders = [
            *_OF_THE_SYSTEM,
            *(os.path.join(prefix, name) for prefix in prefixes for name in _OF_AN_ENVIRONMENT),
            *(os.path.join(cache, name) for name in _IN_THE_CACHE_FOLDER),
            *(os.path.join(home, name) for name in _IN_THE_HOME_FOLDER),
            *filter(None, map(os.environ.get, _NAMED_BY_A_VARIABLE)),
            os.path.join(__file__, *[os.pardir] * 4),  # farcall itself
        ]
        # To ask `tempfile` would fix its answer for the tasks too.
        temporary = next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
        self.temporary = os.path.join(os.path.realpath(temporary), "")
        self.scratch = os.path.join(os.path.realpath(scratch), "")
        # Dask puts each worker's own folder on `sys.path`, with a lock beside it. What is in it counts, but a search
        # for packages also lists the folder itself, which has another name each time.
        self._of_dask = {os.path.realpath(entry) for entry in sys.path if os.path.exists(f"{entry}.dirlock")}
        self._starts = (
            *{os.path.join(spell(folder), "") for folder in folders for spell in (os.path.abspath, os.path.realpath)},
            *(os.path.join(prefix, "bin", "python") for prefix in prefixes),
            *(self.temporary + start for start in _AMONG_TEMPORARY_FILES),
            *(f"/dev/shm/{start}" for start in _IN_SHARED_MEMORY),
        )

    def counts(self, path: str) -> bool:
        if copied_paths.root:
            path = copied_paths.at_home(path)
        folder = path + os.sep
        if is_installed(folder) or "__pycache__" in path or path in self._of_dask:
            return False
        if path.startswith(self.scratch):
            # Blobs lie at the top, and copies of the user's files further down.
            return os.sep in path[len(self.scratch) :]
        if path.startswith("/dev") and folder.startswith("/dev/") and not path.startswith("/dev/shm/"):
            return False
        # SQLite's shared memory changes whenever anybody reads the database.
        return not folder.startswith(self._starts) and not (path.endswith("-shm") and os.path.isfile(path[:-4]))


class EmptyScope(Scope):
    """The scope of a view that serves only a lookout."""

    def __init__(self, lookout: "Lookout") -> None:
        self.lookout = lookout

    def counts(self, path: str) -> bool:
        return False
