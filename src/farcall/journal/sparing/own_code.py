"""This module searches values and files for pickles that name the user's code, without loading them."""

import os
import re
from collections.abc import Collection

# Through these, a value can hold the script's code or a compiled library of the user's.
_ALWAYS_OWN = "__main__", "ctypes", "cffi", "farcall.packing.native"
# How gzip, zlib, bzip2, xz, LZMA, LZ4, Zstandard and a compressed member of a ZIP file start.
_COMPRESSED = re.compile(
    rb"\x1f\x8b|\x78[\x01\x5e\x9c\xda]|BZh|\xfd7zXZ|\x5d\0\0|\x04\x22\x4d\x18|\x28\xb5\x2f\xfd|PK\x03\x04....[^\0]",
    re.DOTALL,
)
# A name that straddles two blocks lies whole within the overlap.
_BLOCK, _OVERLAP = 1 << 20, 512


class OwnCodeSearch:
    """This is a search for some modules, and those within them, as any protocol of pickle spells a module.

    Text that is just such a name is found too, and what cannot be searched may hold any. That only costs a run of the
    dependents.
    """

    def __init__(self, modules: Collection[str]) -> None:
        self._names = [module.encode(errors="surrogatepass") for module in (*_ALWAYS_OWN, *modules)]
        names = b"|".join(map(re.escape, self._names))
        self._pattern = re.compile(b"(?:\x8c.|c)_?(?:%b)[.\n\x94]" % names, re.DOTALL)

    def may_be_in(self, data: bytes) -> bool:
        # Looking for plain bytes is many times quicker than the pattern.
        return any(name in data for name in self._names) and bool(self._pattern.search(data))

    def may_be_in_file(self, path: "str | os.PathLike[str]") -> bool:
        try:
            with open(path, "rb") as file:
                data = file.read(_BLOCK)
                if _COMPRESSED.match(data):
                    return True
                while not self.may_be_in(data):
                    if not (block := file.read(_BLOCK)):
                        return False
                    data = data[-_OVERLAP:] + block
        except OSError:
            pass
        return True
