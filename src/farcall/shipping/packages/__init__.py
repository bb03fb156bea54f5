"""Gives another machine the client's installed packages, without changing what is installed there.

On the client, `surveying.py` finds the distributions that tasks need and describes them as `Needs`. On a worker,
`provisions.py` compares those with what it has. `building.py` gets what is lacking into a cache, from an index or else
as a copy of the client's files, and that folder goes first on `sys.path`.
"""
