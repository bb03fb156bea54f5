"""Finds what cannot travel, and names the way to it."""
