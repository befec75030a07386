"""Reads the server-sent events of an OpenAI-style stream, in which each event is one data line.

httpx-sse takes twice as long for each chunk, and puts no bound on the length of a line.
"""

MAX_LINE_BYTES = 16 * 2**20
DONE = b"[DONE]"  # the last event of a stream that did not fail


class EventTooLargeError(ValueError):
    pass


class EventReader:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """The data of each event that these bytes complete. They may be split anywhere."""
        *lines, rest = data.split(b"\n")
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        self._unfinished += rest
        if len(self._unfinished) > MAX_LINE_BYTES:
            raise EventTooLargeError("an event is too large")
        return [
            event for line in lines if line.startswith(b"data:") and (event := line[5:].strip())
        ]
