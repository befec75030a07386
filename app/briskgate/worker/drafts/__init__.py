"""Speculation in a worker: the draft model, and the drafter that weighs all sources."""
