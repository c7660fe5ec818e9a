"""Stands in for the cluster's DNS, whose image cannot be pulled here: it gives each Service's address."""

import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kubernetes.client import ApiException, CoreV1Api

from dev.cluster import Cluster

DOMAIN = "cluster.local"
_HEADER, _TYPE_A, _ANSWERED, _NO_SUCH_NAME = 12, b"\0\1", 0x8580, 3


@contextmanager
def serving(cluster: Cluster, host: str) -> Iterator[None]:
    def address_of(labels: list[str]) -> str | None:
        if ".".join(labels[2:]) != f"svc.{DOMAIN}":
            return None
        try:
            return str(CoreV1Api(cluster.api).read_namespaced_service(*labels[:2]).spec.cluster_ip)
        except ApiException:
            return None

    class Handler(socketserver.DatagramRequestHandler):
        def handle(self) -> None:
            header, labels = self.rfile.read(_HEADER), []
            while length := self.rfile.read(1)[0]:
                labels.append(self.rfile.read(length).decode())
            question, address = self.packet[_HEADER : self.rfile.tell() + 4], address_of(labels)
            found = bool(address) and question[-4:-2] == _TYPE_A
            flags = _ANSWERED | (0 if address else _NO_SUCH_NAME)
            self.wfile.write(header[:2] + struct.pack("!5H", flags, 1, found, 0, 0) + question)
            if found:
                self.wfile.write(
                    struct.pack("!3HIH", 0xC000 | _HEADER, 1, 1, 5, 4) + socket.inet_aton(address)
                )

    with socketserver.ThreadingUDPServer((host, 53), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()
