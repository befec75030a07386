"""Stored conversations and responses."""
