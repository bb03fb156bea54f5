"""Runs a script detached or over SSH, and reaches such a run later."""
