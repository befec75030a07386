"""Worker processes: their CPUs, their supervision, and who gets which request."""
