"""This package decides what runs when and where, and what follows a loss. It has no I/O, clock or threads.

`graph` finds the ready tasks, `lanes` forms batches of them, and `windows` limits how many are out. `dispatcher` has
the table of batches, and ties those together. `losses` and `health` decide who is to blame when one is lost.
"""
