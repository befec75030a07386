"""Finds stop sequences in text that arrives in pieces."""


class StopScanner:
    """Holds back what might yet become a stop sequence, so nothing sent is ever regretted."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""

    def scan(self, piece: str, may_stop: bool = True) -> tuple[str, bool]:
        """Returns the text that is safe to send, and whether a stop sequence follows it."""
        text = self._held + piece
        if may_stop and (matches := self._matches(text)):
            self._held = ""
            return text[: min(matches)[1]], True  # the first to end, however the text was split
        safe = min((_unfinished_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _matches(self, text: str) -> list[tuple[int, int]]:
        """(end, start) of each stop's first match that ends in the new piece."""
        starts = ((s, text.find(s, max(0, len(self._held) - len(s) + 1))) for s in self._stops)
        return [(start + len(stop), start) for stop, start in starts if start >= 0]


def _unfinished_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
