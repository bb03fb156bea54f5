"""Decides what makes two calls the same, so that a journal can find a result again.

A *fingerprint* is a digest of an object that is equal in every process for equal behaviour. Pickles will not do for
that: they hold addresses, caches and sets in hash order. `objects.py` makes fingerprints, `code.py` makes digests of
the user's modules, and `calls.py` puts both together into a call's *key*.

Keys are stored. A change to any byte that is hashed here loses users' results, unless `journal/earlier/` undoes it.
"""
