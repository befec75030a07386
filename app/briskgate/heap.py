"""Gives freed memory back to the system."""

import ctypes


def trim_heap() -> None:
    """Parsing a vocabulary frees several times its size, which glibc would keep for good."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
