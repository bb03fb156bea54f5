"""Runs one task in several processes at once, its *ranks*.

    Host ---- Gang ---- srun or mpiexec ---+--- a rank's supervisor ---- its child
                |                          +--- a rank's supervisor ---- its child
                +------- a line to each -----------+

To its host, a `Gang` is one child. It has a launcher start `supervising.py` once for each rank, so that MPI finds
what it expects. Each of those runs the batch in an ordinary child, and tells the gang what happens there. When all
have returned, rank 0's child makes the list of their values. `usage.py` joins what they have used, for the journal.
"""
