"""The kernel of examples/matern.py, as a module. The script that is timed gives it a way to compute the blocks."""

import ctypes
import math
import sys

import numba
import numpy as np
from numba.extending import get_cython_function_address
from scipy import special

SMOOTHNESS, LENGTH_SCALE = 1.3, 0.25

# The real-valued variant of kv. Its last argument is Cython's own, and is always 0.
address = get_cython_function_address("scipy.special.cython_special", "__pyx_fuse_1kv")
kv = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_double, ctypes.c_int)(address)


@numba.njit
def matern(rows, columns):
    block = np.ones((len(rows), len(columns)))
    scale = 2 ** (1 - SMOOTHNESS) / math.gamma(SMOOTHNESS)
    for i in range(len(rows)):
        for j in range(len(columns)):
            distance = math.hypot(rows[i, 0] - columns[j, 0], rows[i, 1] - columns[j, 1])
            if distance > 0:
                x = math.sqrt(2 * SMOOTHNESS) * distance / LENGTH_SCALE
                block[i, j] = scale * x**SMOOTHNESS * kv(SMOOTHNESS, x, 0)
    return block


def run(executor, function):
    points = np.random.default_rng(0).random((int(sys.argv[1]), 2))
    groups = np.split(points, 10)
    with executor:
        futures = [[executor.submit(function, rows, columns) for columns in groups] for rows in groups]
        covariance = np.block([[future.result() for future in row] for row in futures])
    x = math.sqrt(2 * SMOOTHNESS) * np.hypot(*(points[:-1] - points[-1]).T) / LENGTH_SCALE
    expected = 2 ** (1 - SMOOTHNESS) / math.gamma(SMOOTHNESS) * x**SMOOTHNESS * special.kv(SMOOTHNESS, x)
    print("right" if np.allclose(covariance[-1, :-1], expected, 1e-12, 0) else "wrong")
