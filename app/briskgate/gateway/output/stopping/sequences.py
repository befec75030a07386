"""`stop`: end before the first of these strings."""

from briskgate.gateway.output.stopping.checker import Cut


class StopSequences:
    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._tail = ""
        self._length = 0

    @property
    def held(self) -> int:
        return len(self._tail)

    def feed(self, piece: str, *, may_stop: bool) -> Cut | None:
        text = self._tail + piece
        base = self._length - self.held
        cuts = []
        for stop in self._stops if may_stop else ():
            start = text.find(stop, max(0, self.held - len(stop) + 1))  # it must end in the piece
            if start >= 0:
                cuts.append(Cut(base + start + len(stop), base + start, "stop_sequence", stop))
        self._tail = text[min(unfinished_start(text, stop) for stop in self._stops) :]
        self._length += len(piece)
        return min(cuts, default=None)


def unfinished_start(text: str, marker: str) -> int:
    """Where the longest end of `text` that begins `marker` starts."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
