"""The CPU runner: int8 weights by int16 activations, compiled by Numba for the host."""
