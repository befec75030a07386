"""Bounded soaks of failure and load, all on loopback. Each exits with 1 if it falls short."""
