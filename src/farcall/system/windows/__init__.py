"""The Windows side of what `system` offers. Import these files only there."""
