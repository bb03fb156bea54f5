"""This package is the journal: the record of a run, from which the next one resumes.

A call's key has two parts. Its *family* is what it shares with its like: the function's code and environment, and an
array's keywords. Its *tags* are its own arguments, and the ids of the results that it needs. The calls of a family form
*series*: one for each array, and one for all calls of `submit`. A call's *place* is its position in its series, and a
series' *extent* is its length. These words are also the names of stored columns.

`base.py` is what the driver sees. `recording.py` writes, `resuming.py` and `lookups.py` find earlier results, `files/`
judges whether those still hold, and `reading.py` reads a journal from outside a run. `sparing/` finds the
results that have come out as before, and `notebook/` keeps which arguments and code gave each.
"""
