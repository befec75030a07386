"""The worker's end of its socket to the gateway."""

import socket

from briskgate import protocol


class Channel:
    """Raises ConnectionError once the gateway has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._decoder = protocol.Decoder[protocol.ToWorker](protocol.ToWorker)

    def receive(self, *, wait: bool) -> list[protocol.ToWorker]:
        """All that has arrived, and with `wait` at least one message."""
        messages: list[protocol.ToWorker] = []
        while True:
            flags = 0 if wait and not messages else socket.MSG_DONTWAIT
            try:
                data = self._connection.recv(1 << 16, flags)
            except BlockingIOError:
                return messages
            if not data:
                raise ConnectionResetError
            messages += self._decoder.feed(data)

    def send(self, message: protocol.ToGateway) -> None:
        self._connection.sendall(protocol.encode(message))
