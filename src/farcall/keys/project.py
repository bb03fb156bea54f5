"""Recognises paths in the project's folder, so that keys stay the same when that folder is moved."""

import os


class Project:
    """The folder that moves as a whole. A path inside it counts by where it lies within it.

    With no folder, or the root of all, every path counts as it is spelled. The two `may_be_in` methods are quick tests
    that spare most values a search for paths.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        spellings = [] if folder is None else [os.path.abspath(folder), os.path.realpath(folder)]
        self._folders = [path for path in dict.fromkeys(spellings) if path != os.path.dirname(path)]
        self._marshalled = [path.encode(errors="surrogatepass") for path in self._folders]
        self._quoted = [repr(path)[1:-1] for path in self._folders]

    def below(self, text: str) -> str | None:
        """What follows the folder in `text`, or None if that is no path inside it."""
        for folder in self._folders:
            if text.startswith(folder) and text[len(folder) : len(folder) + 1] in ("", os.sep, os.altsep):
                return text[len(folder) :]
        return None

    def may_be_in(self, marshalled: bytes) -> bool:
        for folder in self._marshalled:  # noqa: SIM110 (For so few, `any` takes three times as long.)
            if folder in marshalled:
                return True
        return False

    def may_be_in_repr(self, text: str) -> bool:
        for folder in self._quoted:  # noqa: SIM110
            if folder in text:
                return True
        return False
