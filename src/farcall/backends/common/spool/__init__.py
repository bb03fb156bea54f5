"""Carries batches through a folder that the client and all workers share.

A batch's KEY is NUMBER-REQUEST, and the folder holds:

    runtime/   the worker's side of farcall
    blobs/     the host's folder
    orders/    KEY is a batch that waits; "closed" says that no more will come
    claims/    KEY says that a job has taken the batch, or that it is cancelled
    running/   KEY is the order, moved here. Removing it stops the batch.
    replies/   KEY.started (with the key of the job that runs it), KEY.NUMBER.report and KEY.reply
"""
