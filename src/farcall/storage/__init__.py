"""Where the client keeps arguments and results: memory, scratch files and the journal."""
