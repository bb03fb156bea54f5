"""Guesses from its command line which files a program uses, where it cannot be watched."""

import glob
import itertools
import os
import shlex
from collections.abc import Iterable, Iterator

from .trail import Trail

# These have another service start the program, which is then no descendant of the task.
STARTS_ELSEWHERE = frozenset(
    {"srun", "sbatch", "salloc", "qsub", "qrsh", "bsub", "blaunch", "jsrun", "aprun", "pbsdsh", "pbs_tmrsh", "flux"}
    | {"hq", "ssh", "rsh", "docker", "podman", "nerdctl", "kubectl", "systemd-run", "at", "tmux", "screen"}
)
_LONGEST_PATH = 4096


def note_command(trail: Trail, words: Iterable[str], folder: str) -> None:
    """Note each word as mentioned: it may name a file or a folder, or come to name one."""
    for word in dict.fromkeys(itertools.chain.from_iterable(map(_candidates, words))):
        path = os.path.join(folder, word)
        for match in glob.glob(os.path.join(glob.escape(folder), word)) if glob.has_magic(word) else [path]:
            trail.mention(match)


def _candidates(word: str) -> Iterator[str]:
    """Yield the word, the value of an option like --input=a.txt, and the words of a line for a shell."""
    parts = [word]
    if " " in word:
        lexer = shlex.shlex(word, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            parts += lexer
        except ValueError:  # A quote is not closed, so this is no such line.
            parts += word.split()
    for part in parts:
        for candidate in part, part.partition("=")[2]:
            if candidate and len(candidate) < _LONGEST_PATH and not candidate.startswith("-") and "\0" not in candidate:
                yield candidate
