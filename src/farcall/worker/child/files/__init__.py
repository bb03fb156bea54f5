"""Sees which files tasks touch, so that a journal knows when their results no longer hold."""
