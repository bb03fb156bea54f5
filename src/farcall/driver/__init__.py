"""This package carries out what `planning` decides: it talks to the engine, the journal and the user's futures.

One thread, the driver's, owns all state of a run. `loop.py` has its loop, and shows how the parts fit together.
"""
