"""Carries batches through a folder that the client and all workers share.

The engine starts jobs. A job has a shape, and takes the orders of that shape until it is idle. The folder holds:

    runtime/   the worker's side of farcall
    blobs/     the host's folder
    orders/    NUMBER-SHAPE, an order's KEY, is a batch that waits; "closed" says that no more will come
    running/   KEY@JOB is the order, moved here by the one job that got it. Removing it stops the batch.
    replies/   JOB.NUMBER.KIND is a message from a job, which the client removes once read
"""
