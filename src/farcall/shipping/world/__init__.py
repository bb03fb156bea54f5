"""The script's world, which goes with its tasks: its changes to modules, its libraries' settings and its plug-ins."""
