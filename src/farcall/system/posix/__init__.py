"""The Linux and macOS side of what `system` offers. Import these files only there."""
