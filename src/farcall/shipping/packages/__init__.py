"""Gives another machine the client's installed packages, without changing what is installed there."""
