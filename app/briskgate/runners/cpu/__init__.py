"""The CPU runner: integer weights by integer activations, compiled by Numba for the host."""
