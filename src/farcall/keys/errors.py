"""The error of an object that cannot be known again."""


class Unstable(Exception):
    """The object has no fingerprint that is the same in every process. The argument says why."""
