"""The one loop that owns a run. It waits for no disk or network: helper threads do, and post events."""
