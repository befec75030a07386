"""Caches, which may forget, and the archive, which may not: on Redis, or on embedded SQLite."""
