"""Gives names to addresses, for the rules for ctypes, cffi, SciPy and Numba.

An address means nothing in another process, so none ever travels. A pointer to code is sent as a library and a symbol
(`code.py`), and a pointer to data as an offset into the Python object that owns the memory (`memory.py`). A pointer
that has no such name is refused.
"""
