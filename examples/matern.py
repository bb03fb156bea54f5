"""A Matérn covariance matrix, computed in blocks by a Numba function that calls SciPy's Bessel function in C.

Runs on local processes. Set FARCALL_BACKEND=dask or FARCALL_BACKEND=ray to run the same file there.
"""

import ctypes
import math

import numba
import numpy as np
from numba.extending import get_cython_function_address
from scipy import spatial, special

import farcall

SMOOTHNESS, LENGTH_SCALE = 1.3, 0.25
POINTS, BLOCK = 600, 150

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


def matern_by_scipy(points):
    x = np.sqrt(2 * SMOOTHNESS) * spatial.distance.pdist(points) / LENGTH_SCALE
    pairs = 2 ** (1 - SMOOTHNESS) / special.gamma(SMOOTHNESS) * x**SMOOTHNESS * special.kv(SMOOTHNESS, x)
    return spatial.distance.squareform(pairs) + np.eye(len(points))


points = np.random.default_rng(0).random((POINTS, 2))
groups = np.split(points, POINTS // BLOCK)

with farcall.Executor() as executor:
    futures = [[executor.submit(matern, rows, columns) for columns in groups] for rows in groups]
    covariance = np.block([[future.result() for future in row] for row in futures])

expected = matern_by_scipy(points)
np.testing.assert_allclose(covariance, expected, rtol=1e-12)
print(f"{POINTS} x {POINTS} Matérn covariance in {len(groups) ** 2} blocks equals scipy.special")
print(f"largest difference: {np.abs(covariance - expected).max():.1e}")
