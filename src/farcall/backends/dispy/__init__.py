"""The adapter for stock dispy nodes: a batch is a dispy job, and a blob is a file on the node.

dispy has no scheduler, and runs each job in a fresh fork. So the client places batches itself (`backend.py`), and the
first job on a node starts a keeper process, whose children stay warm (`keeper.py`). Later jobs only relay to it
(`job_body.py`).
"""
