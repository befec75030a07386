"""Finds the cached reply to an earlier question that was only worded differently."""
