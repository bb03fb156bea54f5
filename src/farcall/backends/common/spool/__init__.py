"""The spool carries batches through a folder that the client and all workers share.

The engine starts jobs. A job has a shape, and takes the orders of that shape until it is idle. The folder holds:

    runtime/   the worker's side of farcall
    blobs/     the host's folder
    orders/    KEY is a batch that waits; "closed" says that no more will come
    running/   KEY@JOB is the order, moved here by the one job that got it
    replies/   JOB.NUMBER holds messages from a job, and the client removes it once read
    ended/     KEY is the end of a batch, kept until a journal has it: see `safekeeping.py`
    progress/  JOB says how a job's batches stand while their client is gone
    alive/     JOB.NUMBER is a job's sign of life, which it renames when it has had nothing to say
    bulletin   all else that the client tells its jobs, so that a quiet job has only one file to read

With a journal, a spool outlives its client, and a later run may take it over. The *generation* tells the clients apart:
it is the number of the run in its journal, or 0 without one.

Other people use the same file server, so a quiet job makes at most one system call a second here: see `pace.py`.
The server may also fail a call or show an old listing, so neither side takes that for the other's word.
"""
