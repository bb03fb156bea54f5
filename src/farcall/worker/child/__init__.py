"""The child is the process in which the user's code runs.

`main.py` is its loop and `runner.py` runs a batch. The other modules load the calls, pack the results, and keep the
process as the client had it, whatever earlier tasks did.
"""
