"""The arguments of `sbatch` that the user has given."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_SHORT = {"a": "array", "A": "account", "c": "cpus-per-task", "D": "chdir", "e": "error", "G": "gpus", "J": "job-name"}
_SHORT |= {"M": "clusters", "o": "output", "p": "partition", "t": "time", "W": "wait", "x": "exclude"}
# `sbatch` also takes these options from variables.
_VARIABLES = {"account": "ACCOUNT", "cpus-per-gpu": "CPUS_PER_GPU", "partition": "PARTITION", "time": "TIMELIMIT"}
_NOT_THE_USERS = {
    "array": "farcall sizes the arrays; workers= caps the jobs",
    "chdir": "tasks run in the client's working folder",
    "clusters": "set the variable SLURM_CLUSTERS, which all of SLURM's commands follow",
    "requeue": "farcall replaces jobs itself",
    **dict.fromkeys(["output", "error"], "what tasks print comes back to the client, and errors quote the job's log"),
    **dict.fromkeys(["wrap", "wait", "test-only"], "farcall submits the jobs itself"),
}


class SbatchArguments(NamedTuple):
    """A list of options, each with its value in the same word or in the next."""

    words: tuple[str, ...] = ()

    @classmethod
    def checked(cls, given: Sequence[str]) -> "SbatchArguments":
        words: list[str] = []
        for word in given:
            # "--qos long", as it would stand in a job script, is two arguments.
            spaced = re.fullmatch(r"(--[\w-]+|-\w)\s+(.+)", word, re.DOTALL)
            takes_value = bool(words and re.fullmatch(r"--[\w-]+|-\w", words[-1]))
            if "\0" in word or word in ("-", "--") or not (word.startswith("-") or takes_value):
                raise ValueError(f'sbatch takes options such as "--qos=long", not {word!r}')
            words += spaced.groups() if spaced else [word]
        arguments = cls(tuple(words))
        for name, reason in _NOT_THE_USERS.items():
            if arguments.get(name) is not None:
                raise ValueError(f"sbatch= cannot hold --{name}: {reason}")
        return arguments

    def get(self, name: str) -> str | None:
        """Return the value that `sbatch` will use for an option, by its long name. It is "" for a flag."""
        values = [value for option, value, _ in self._options() if option == name]
        if not values and name in _VARIABLES:
            return os.environ.get(f"SBATCH_{_VARIABLES[name]}") or None
        return values[-1] if values else None

    def without(self, name: str) -> "SbatchArguments":
        return SbatchArguments(tuple(word for option, _, words in self._options() if option != name for word in words))

    def _options(self) -> list[tuple[str, str, tuple[str, ...]]]:
        """List each option's long name, its value, and the one or two words that it takes up."""
        options: list[tuple[str, str, tuple[str, ...]]] = []
        for word, following in zip(self.words, (*self.words[1:], "-"), strict=False):
            if word.startswith("-"):
                name, _, value = word[2:].partition("=") if word[1] == "-" else (_SHORT.get(word[1], ""), "", word[2:])
                is_alone = following.startswith("-")
                options.append((name, value, (word,)) if is_alone else (name, following, (word, following)))
        return options
