"""Progress, status and the report."""
