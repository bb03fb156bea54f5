"""Names for addresses, shared by the rules for ctypes, cffi, SciPy and Numba."""
