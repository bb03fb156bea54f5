"""This package is the journal's lab notebook: which arguments gave a result, and where that came from.

Nothing here decides whether a result is reused. `spreading.py` turns any value into the fields of a table, `blocks.py`
holds those as columns, and `credentials.py` keeps secrets out. `arguments.py` describes calls as they are submitted,
and `writing.py` stores that, with each result's time and worker. `table.py` reads it all back as rows, and gets the
results from `sketches.py`, which needs none of their code. `provenance.py` notes how each run was started.
"""
