"""Bytes by key, with a TTL and a size cap: on Redis, or on SQLite when no Redis is named."""
