"""Digests that name cached things by what they were made from."""

import hashlib
from pathlib import Path

import msgspec

PACKAGE = Path(__file__).parent


def digest(*parts: object) -> str:
    """128 bits, as hex, of anything that msgpack can hold. The order of a dict counts."""
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:32]


def source_digest(*paths: Path) -> str:
    """Of these Python files, and of all those below these folders."""
    files = [file for path in paths for file in sorted(path.rglob("*.py")) or [path]]
    return digest([file.read_bytes() for file in files])


def package_digest(*names: str) -> str:
    """The same, for paths within this package."""
    return source_digest(*(PACKAGE / name for name in names))
