"""SLURM places and limits jobs, which take batches from the spool."""
