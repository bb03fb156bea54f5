"""All that serves the results which earlier releases recorded, in formats 1 and 2."""
