"""The client's side: the optional packages that a library takes up when it is imported.

Without one, a library may fall back on other code in silence and give other numbers, as pandas does without bottleneck.
"""

import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterable

from .needs import Package, normalised

_NAME = re.compile(r"[\w.-]+")
_MARK = "\nloaded: "
# Some of the names are not modules. It leaves at once, so that no library's thread or exit handler holds it up.
_IMPORT_ALL = f"""
import contextlib, importlib, json, os, sys
sys.path[:], names = json.load(sys.stdin)
before = set(sys.modules)
for name in names:
    with contextlib.suppress(BaseException):
        importlib.import_module(name)
loaded = [name for name, module in list(sys.modules.items()) if module is not None and name not in before]
os.write(1, ({_MARK!r} + json.dumps(loaded) + "\\n").encode())
os._exit(0)
"""


def declared_by(packages: Iterable[Package]) -> set[str]:
    """Return the names of the distributions that these require only with an extra."""
    optional = (text for package in packages for text in package.requires if "extra" in text.partition(";")[2])
    return {normalised(name[0]) for text in optional if (name := _NAME.match(text))}


@functools.lru_cache(16)
def loaded_with(modules: tuple[str, ...], path: tuple[str, ...]) -> list[str]:
    """Return the modules that importing these loads.

    A new process shows that. This one may not have imported them, and has all that the script uses for itself.
    """
    given = json.dumps([path, modules]).encode()
    done = subprocess.run([sys.executable, "-P", "-c", _IMPORT_ALL], input=given, capture_output=True)
    _, mark, rest = done.stdout.rpartition(_MARK.encode())
    return list(json.loads(rest.partition(b"\n")[0])) if mark else []
