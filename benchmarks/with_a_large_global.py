"""One row of the table. It is a script, because the global that its function uses must be a script's own."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import forms
from timing import Table

import farcall

TABLE = Table(int(sys.argv[2]), float(sys.argv[3]))
WORDS = {f"w{n}": n for n in range(TABLE.size(200_000))}


def look_up(n):
    return WORDS["w1"] + n


if __name__ == "__main__":
    with (
        farcall.Executor("local", workers=2, progress=False) as ex,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        ours, theirs = (forms.submit_loop(executor.submit, TABLE.size(300), task=look_up) for executor in (ex, pool))
        TABLE.compare(sys.argv[1], ours, {"`ProcessPoolExecutor`": theirs}, rates=False)
