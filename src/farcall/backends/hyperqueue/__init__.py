"""HyperQueue: a batch is a job of one task, and all data goes through the spool in a shared folder."""
