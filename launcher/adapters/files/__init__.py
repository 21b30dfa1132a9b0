"""Files on this computer: which are synced, and how two runs' differ."""
