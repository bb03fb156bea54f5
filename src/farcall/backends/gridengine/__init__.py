"""Grid Engine, as a dialect of the pool of jobs."""
