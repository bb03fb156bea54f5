"""This package is the journal of a dry run, which looks results up as a run would, and changes nothing.

It opens a copy of the database (`copying.py`), so that an upgrade, and results that jobs have kept, can go into that.
`forecasting.py` notes which tasks have no result and why, and how long they took before.
"""
