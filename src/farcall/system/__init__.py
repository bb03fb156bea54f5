"""Files, threads, processes, and all that differs between Linux, macOS and Windows. Only the standard library."""
