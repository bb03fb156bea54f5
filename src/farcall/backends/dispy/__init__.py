"""Stock dispy nodes: a batch is a job, and a blob is a file on the node."""
