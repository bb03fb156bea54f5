"""An ordinary Dask program that sends a C function pointer. `farcall.install()` is the only addition."""

import ctypes

import numba
from dask.distributed import Client
from numba.extending import get_cython_function_address

import farcall

farcall.install()


def huber_pointer():
    address = get_cython_function_address("scipy.special.cython_special", "huber")
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_double)(address)


c_huber = huber_pointer()


@numba.njit
def huber(delta, residual):
    return c_huber(delta, residual)


if __name__ == "__main__":
    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None) as client:
        print("submit:", client.submit(huber, 1.0, 4.0).result())
        print("run:", *client.run(huber, 1.0, 4.0).values())
        print("returned pointer:", client.submit(huber_pointer).result()(1.0, 4.0))
