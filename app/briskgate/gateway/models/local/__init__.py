"""Models that this gateway's own workers run."""
