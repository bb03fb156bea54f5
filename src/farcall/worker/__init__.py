"""Runs batches on the far side. Needs only the standard library and cloudpickle."""
