"""What may run, and in which batch. Pure: no I/O, clock or threads."""
