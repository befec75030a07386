"""The embedded stores, for when no Redis is named."""
