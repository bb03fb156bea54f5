"""This package merges one copy of a journal into another, as between a laptop and a cluster.

A result has the same id in every copy, and a run the same start. So the receiver can say what it holds, and the sender
packs the rest as a *parcel*: a journal with only those rows. The receiver adds it in one transaction.

Only the numbers of runs differ between copies. A copy never changes its own, and gives the runs that it receives the
next ones. A run that has gone on since it was sent is sent again, and replaces its earlier rows.

What `prune` has dropped does not come back, unless a new run has used it. The results that `forget` has dropped
go on both sides. Those that only the other side had at the time stay.

    holdings.py    says what a copy has
    parcels.py     packs what another copy lacks
    absorbing.py   adds a parcel
    project.py     tells a journal of the files that have moved with it
"""
