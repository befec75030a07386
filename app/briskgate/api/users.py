"""The names by which requests say whose they are."""

from briskgate.hashing import digest

MAX_NAME = 512  # characters that are stored. A longer name stands as its digest


def stored_name(user: str) -> str:
    return user if len(user) <= MAX_NAME else digest(user)


def users_among(*names: str | None) -> list[str]:
    return list(dict.fromkeys(map(stored_name, filter(None, names))))
