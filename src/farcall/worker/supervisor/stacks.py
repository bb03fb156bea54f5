"""Reads the stacks that `faulthandler` writes."""

import re

_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_OWN_FILE = re.compile(r"farcall[/\\]worker[/\\]child[/\\]")


def tidy(dump: str) -> str:
    """The latest stack in `dump` as a traceback has it, the outermost call first, without farcall's own frames."""
    frames = _FRAME.findall(dump.rpartition("most recent call first")[2])[::-1]
    shown = [frame for frame in frames if not _OWN_FILE.search(frame[0])]
    start = shown[:1] == [frame for frame in frames[:1] if frame[0] == "<string>"]
    return "\n".join(f'  File "{file}", line {line}, in {function}' for file, line, function in shown[start:])


def is_importing(stack: str) -> bool:
    return 'File "<frozen importlib._bootstrap' in stack
