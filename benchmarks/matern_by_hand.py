"""Each worker imports the kernel, so that nothing has to be pickled but a name."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import matern_kernel


def block(rows, columns):
    return matern_kernel.matern(rows, columns)


if __name__ == "__main__":
    matern_kernel.run(ProcessPoolExecutor(2, multiprocessing.get_context("spawn")), block)
