"""HyperQueue: its tasks are the jobs of a spool, and all data goes through that shared folder."""
