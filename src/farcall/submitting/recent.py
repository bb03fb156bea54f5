"""This module has a cache that keeps only what is in use, because its values hold the user's objects."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """This is a cache in two generations, which any thread may use.

    An entry goes when `age` is called twice without its being used, or when twice `most` others have come.
    """

    def __init__(self, most: int = 128) -> None:
        self._most = most
        self._new: dict[K, V] = {}
        self._old: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        if (value := self._new.get(key)) is None and (value := self._old.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: K, value: V) -> V:
        if len(self._new) >= self._most:
            self.age()
        self._new[key] = value
        return value

    def age(self) -> None:
        self._old, self._new = self._new, {}
