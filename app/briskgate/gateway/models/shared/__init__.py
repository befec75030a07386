"""Local models in a server of several processes. The parent has the workers, and fronts call it."""
