"""This package packs calls and columns, in the thread that submits them.

A task must get its arguments as they were at submission, so none of this can be left to the driver.
"""
