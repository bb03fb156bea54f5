"""Files, threads and the machine itself. It needs only the standard library."""
