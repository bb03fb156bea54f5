"""Calls whose keys have changed since the first release, which wrote the journal in former-python3.11.zip.

Run it in the folder that holds the journal and `lab.py`. Every task draws noise, so only a reused result is the same.
"""

import functools
import os
import pathlib
import random
import sys

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.stats

import farcall
import farcall.integrations.joblib

sys.path.insert(0, os.getcwd())
import lab

TABLE, SEEN, COUNT = {"k": 2}, [], 0


class Model:
    def __init__(self, k):
        self.k = k

    def predict(self, x):
        return x * self.k, noise()


def noise(*_, **__):
    return os.urandom(4).hex()


def reads(callback, x=0):
    return callback() + TABLE["k"] + x, noise()


def reader():
    return TABLE["k"]


def writes(callback, x=0):
    callback()
    return len(SEEN) + x, noise()


def writer():
    SEEN.append(1)


def counts(callback):
    callback()
    return COUNT, noise()


def counter():
    global COUNT
    COUNT += 1


def calls(ex):
    np.random.seed(0)
    random.seed(0)
    model, first = farcall.per_worker(Model, 3), ex.submit(abs, -1)
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": ["x", "y"]})
    values = {
        "frame": frame,
        "distribution": scipy.stats.norm(1, 2),
        "generator": random.random,
        "slice": pa.array(range(1000))[5:10],
        "path": pathlib.Path("/data/in.txt"),
        "padded": np.zeros(2, np.dtype("i1,f8", align=True)),
        "method": model.predict,
        "nested": [first, {"k": first}],
    }
    for name, value in values.items():
        yield (
            name,
            [ex.submit(noise, name, value), *ex.array(noise, [name], k=value), *ex.array(noise, [name], [value])],
        )
    functions = {"per_worker": model.predict, "share": farcall.share(Model(4)).predict, "own": Model(5).predict}
    for name, function in (functions | {"partial": functools.partial(reads, reader), "data": lab.scale}).items():
        yield name, [ex.submit(function, 1), *ex.array(function, range(2))]
    for function, callback in (reads, reader), (writes, writer), (counts, counter):
        shared = ex.array(functools.partial(function, callback), range(2)) if function is not counts else ()
        yield function.__name__, [ex.submit(function, callback), *ex.array(function, [callback] * 2), *shared]
    for function, callback in (reads, reader), (writes, writer):
        keyword = ex.array(lambda x, f, callback: f(callback, x), range(2), f=function, callback=callback)
        after = ex.options(after=first).array(function, [callback] * 2, x=first)
        yield f"{function.__name__} with more", [ex.submit(function, callback, first), *keyword, *after]
    yield "streamed", [ex.submit(str, list(ex.map(reads, iter([reader] * 2), buffersize=2)))]
    yield "twins", [*(ex.submit(noise) for _ in range(3)), *ex.array(noise, [0] * int(sys.argv[1]))]


with farcall.Executor(workers=1, journal="run.farcall", progress=False) as ex:
    results = {name: [future.result() for future in futures] for name, futures in calls(ex)}
    with joblib.parallel_config(backend="farcall", executor=ex):
        for size in 1, 3:
            batches = joblib.Parallel(n_jobs=2, batch_size=size)
            results[f"joblib {size}"] = batches(joblib.delayed(noise)(TABLE, size, x) for x in range(24))
print(results)
