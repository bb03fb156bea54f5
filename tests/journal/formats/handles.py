"""handles.py JOURNAL: a run whose keys hold the names of farcall's rebuild functions and of its public objects.

The first release wrote handles-*.zip and names-*.pickle, which must never change, with `python - --make < handles.py`.
"""

import contextlib
import ctypes
import dataclasses
import enum
import functools
import os
import queue
import shutil
import sqlite3
import sys
import tempfile
import threading

import cffi
import numba
import numpy

import farcall
import farcall.backends
from farcall import Array, Executor, PackError, check, dumps, index, install, loads, locate, read_journal, wait


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(repr=False)
class Account:
    balance: int
    colour: Colour = Colour.RED
    guard: object = dataclasses.field(default_factory=threading.Lock, compare=False)

    def deposit(self, amount):
        with self.guard:
            return Account(self.balance + amount)

    def __call__(self, amount):
        return self.balance - amount


class Pair(ctypes.Structure):
    _fields_ = (("first", ctypes.c_int), ("second", ctypes.c_double))


def call(function, x):
    return function(x)


def total(account, pair=None):
    return account.balance + (pair.first if pair else 0)


def names(*others):
    public = Array, Executor, PackError, check, dumps, index, install, loads, locate, read_journal, wait
    return sorted(thing.__name__ for thing in (*public, *others))


def run(journal):
    cos = ctypes.CDLL("libm.so.6").cos
    cos.argtypes, cos.restype = [ctypes.c_double], ctypes.c_double
    half = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(lambda x: x / 2)
    ffi = cffi.FFI()
    ffi.cdef("double sqrt(double);")
    handles = [cos, half, ffi.dlopen("libm.so.6").sqrt, numba.njit(lambda x: x + 1)]
    adapters = [getattr(farcall.backends, name) for name in ("Backend", "Batch", "BatchLost", "Host", "Worker")]
    with farcall.Executor("local", workers=1, journal=journal, progress=False) as ex:
        futures = [ex.submit(call, handle, 0.0) for handle in handles]
        futures += [ex.submit(total, ex.submit(Account(1).deposit, 2), Pair(3, 0.5)), ex.submit(Account(9), 2)]
        futures += [ex.submit(functools.partial(total, Account(4)))]
        futures += [ex.submit(len, [threading.RLock(), threading.Condition(), queue.SimpleQueue()])]
        futures += [ex.submit(len, farcall.share(numpy.arange(5))), ex.submit(len, farcall.per_worker(list, "ab"))]
        futures += [ex.submit(lambda *things: len(names(*things)), farcall.register, farcall.share, *adapters)]
        arrays = [ex.array(call, handles, [4.0] * 4), ex.array(total, ex.array(Account(5).deposit, range(3)))]
        print([future.result() for future in futures], [[round(x, 3) for x in a.results()] for a in arrays])


def make():
    with tempfile.TemporaryDirectory() as folder:
        journal = os.path.join(folder, "run.farcall")
        run(journal)
        with contextlib.closing(sqlite3.connect(journal)) as database:
            database.executescript("UPDATE runs SET host = 'host'; UPDATE batches SET worker = 'host'; VACUUM")
        shutil.make_archive("handles-python{}.{}".format(*sys.version_info), "zip", folder)
    with open("names-python{}.{}.pickle".format(*sys.version_info), "xb") as file:
        file.write(dumps(functools.partial(names, *map(vars(farcall.backends).get, farcall.backends.__all__))))


if __name__ == "__main__":
    make() if sys.argv[1] == "--make" else run(sys.argv[1])
