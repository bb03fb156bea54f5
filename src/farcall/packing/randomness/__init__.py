"""What farcall knows of random generators: the seeds that a process has set, and the copies that go to tasks.

Once this is imported, every seed is noticed. There is one file for each library, which is loaded when that library is.
"""

import functools
import importlib

from ..hooks.on_import import when_imported

# By the name of each library: its file here.
LIBRARIES = {"random": "python", "numpy.random": "numpy", "torch": "torch", "numba": "numba"}


for _module, _file in LIBRARIES.items():
    when_imported(_module, functools.partial(importlib.import_module, f".{_file}", __name__))
