"""A request's life, from its prompt to its last delta. Knows nothing of HTTP."""
