"""Finds the part of an object that cannot travel, and words the error: the path to it, why, and what to do.

The C pickler says only that it failed. `tracer.py` pickles the object again and keeps the chain of objects that led to
the failure, `paths.py` names that chain, and `advice.py` fits the remedy to the place.
"""
