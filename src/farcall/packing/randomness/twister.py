"""Reads from the state of a Mersenne Twister whether it was seeded. `random` keeps no other record of that.

The state is a block of 624 words, and each block follows from the one before in a way that can be undone. A block that
was made from a seed has a pattern that no other has. The names and constants are those of the reference
implementation, mt19937ar.c, which Python and NumPy both use.
"""

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence

N, _M = 624, 397
_MATRIX_A, _UPPER, _LOWER, _WORD = 0x9908B0DF, 0x80000000, 0x7FFFFFFF, 0xFFFFFFFF
_BLOCK = struct.Struct(f"<{N}I")
_HALF = N // 2
# The latest blocks are searched for keys of many words, which a text of 300 bytes needs, and the rest for small ints.
# The search of a generator that was never seeded takes some 50 ms.
_RECENT_BLOCKS, _LONG_KEY = 256, 96
_ALL_BLOCKS, _SHORT_KEY = 4096, 2

TwisterBlock = Sequence[int]


def as_bytes(block: TwisterBlock, position: int) -> bytes:
    """A state without its first word, most of which has no effect and cannot be recovered."""
    return _BLOCK.pack(*block)[4:] + position.to_bytes(2)


def is_unused(block: TwisterBlock, position: int) -> bool:
    """Whether `init_by_array` has made this block, and nothing has been drawn since."""
    return position == N and block[0] == _UPPER


def find_seeded_block(block: TwisterBlock) -> TwisterBlock | None:
    """The block that a seed made, if it is `block` or came at most 2.5 million words before it."""
    for age, earlier in enumerate(itertools.islice(_backwards(block), _ALL_BLOCKS)):
        if _is_seeded(earlier, _LONG_KEY if age < _RECENT_BLOCKS else _SHORT_KEY):
            return earlier
    return None


def was_seeded_between(before: TwisterBlock, after: TwisterBlock) -> bool:
    """Whether `after` is seen to come from a later seed than `before` does."""
    for earlier in itertools.islice(_backwards(after), _RECENT_BLOCKS):
        if earlier[1:] == tuple(before[1:]):
            return False
        if _is_seeded(earlier, _LONG_KEY):
            return True
    return False


def _is_seeded(block: TwisterBlock, longest_key: int) -> bool:
    return _is_from_number(block) or (block[0] >= _UPPER and is_from_key(block, longest_key))


def is_from_key(block: TwisterBlock, longest: int = N - 6) -> bool:
    """Whether `init_by_array` made the block from a key of up to that many words.

    That function adds the key's words in turn, so what it has added repeats. A random seed fills the whole block.
    """
    constants, added, previous = _constants(), [], 0
    for i in range(3, longest + 6):
        word = ((block[i] + i) ^ (_spread(block[i - 1]) * 1566083941)) & _WORD
        added.append((word - (constants[i] ^ (_spread(previous) * 1664525))) & _WORD)
        previous = word
    first, second, *later = added[1:]
    return (first, second) in zip([second, *later], later, strict=False)


def _is_from_number(block: TwisterBlock) -> bool:
    """Whether `init_genrand` made the block, as it does for NumPy when the seed is an int."""
    return block[2] == _next_of_init_genrand(block[1], 2) and block[3] == _next_of_init_genrand(block[2], 3)


def _spread(word: int) -> int:
    return word ^ (word >> 30)


def _next_of_init_genrand(word: int, i: int) -> int:
    return (1812433253 * _spread(word) + i) & _WORD


@functools.cache
def _constants() -> list[int]:
    """The block from which `init_by_array` starts."""
    words = [19650218]
    for i in range(1, N):
        words.append(_next_of_init_genrand(words[-1], i))
    return words


def _backwards(block: TwisterBlock) -> Iterator[tuple[int, ...]]:
    """The block, and all before it. The words are held in one large int, so that many are worked on at once."""
    words = int.from_bytes(_BLOCK.pack(*block), "little")
    ones = int.from_bytes(b"\1\0\0\0" * (_HALF + 1), "little")
    upper, lower = ones * _UPPER, ones * _LOWER
    half, whole = (1 << 32 * _HALF) - 1, (1 << 32 * N) - 1
    while True:
        yield _BLOCK.unpack(words.to_bytes(_BLOCK.size, "little"))
        for _ in range(2):
            # x[k + N] ^ x[k + M] gives the upper bit of x[k] and the lower bits of x[k + 1].
            twisted = (words >> 32 * (N - _HALF - 1)) ^ (words >> 32 * (_M - _HALF - 1))
            odd = (twisted >> 31) & ones
            joined = (((twisted ^ (odd * _MATRIX_A)) & lower) << 1) | odd
            earlier = ((joined >> 32) & upper) | (joined & lower)
            words = ((words << 32 * _HALF) | (earlier & half)) & whole
