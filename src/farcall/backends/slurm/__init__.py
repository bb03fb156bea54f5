"""SLURM, as a dialect of the pool of jobs."""
