"""A loopback relay to `kubectl proxy` on which watches can go silent, as behind a load balancer that lost them."""

import socket
import threading
from contextlib import suppress


class Relay:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.watches = []
        self.silent = False
        self.answer = None
        """What new watches get instead."""
        threading.Thread(target=self._accept, daemon=True).start()

    def heal(self):
        self.silent = False
        for client in self.watches:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                if data.startswith(b"GET") and b"watch=true" in data:
                    if self.answer:
                        source.sendall(self.answer)
                        break
                    self.watches.append(source)
                if not (self.silent and target in self.watches):
                    target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)
