"""Applies changed settings to a running server, on SIGHUP or when one of their files changes."""
