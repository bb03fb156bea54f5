"""Glue for other libraries."""
