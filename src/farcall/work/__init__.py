"""This package holds what a run consists of on the client: tasks and arrays, their packed calls, and their results.

It is data, and decides nothing. `planning` decides what runs when, and `driver` carries that out.
"""
