"""The worker's end of its socket to the gateway."""

import contextlib
import select
import socket

from briskgate import protocol


class Channel:
    """Raises ConnectionError once the gateway has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._decoder = protocol.Decoder[protocol.ToWorker](protocol.ToWorker)
        self._bell, self._ringer = socket.socketpair()
        self._poll = select.poll()
        for source in (connection, self._bell):
            self._poll.register(source, select.POLLIN)

    def wait(self) -> None:
        """Until something arrives, or `wake` has been called."""
        self._poll.poll()
        with contextlib.suppress(BlockingIOError):
            self._bell.recv(1 << 16, socket.MSG_DONTWAIT)

    def has_mail(self) -> bool:
        return any(source == self._connection.fileno() for source, _ in self._poll.poll(0))

    def wake(self) -> None:
        """From any thread."""
        with contextlib.suppress(BlockingIOError):  # it has been called enough already
            self._ringer.send(b"!", socket.MSG_DONTWAIT)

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
