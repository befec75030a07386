"""Scheduling and KV bookkeeping. Integers only: no tensors and no I/O."""
