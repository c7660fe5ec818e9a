"""A loopback HTTP proxy in front of MinIO that records requests, slows them down and breaks them."""

import socket
import socketserver
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from io import BufferedIOBase
from typing import Self
from urllib.parse import urlsplit

from dev.process import HOST, free_port

_BLOCK = 256 << 10


@dataclass
class Request:
    method: str
    path: str
    """With its query."""
    headers: dict[str, str]
    """Named in lower case."""
    bytes_sent: int = 0
    """Of the reply's body, so far."""

    @property
    def is_listing(self) -> bool:
        return "list-type=" in self.path

    @property
    def is_download(self) -> bool:
        return self.method == "GET" and not self.is_listing and "?location" not in self.path


@dataclass(frozen=True)
class Fault:
    """Offsets count bytes of the reply's body."""

    status: int | None = None
    """Answers with this status and `body`, without asking the store."""
    body: bytes = b""
    silent: bool = False
    """Never answers."""
    reset_after: int | None = None
    truncate_after: int | None = None
    stall_after: int | None = None
    """Goes quiet, until `clear` lets the reply go on."""
    corrupt_at: int | None = None
    request_headers: Mapping[str, str | None] = field(default_factory=dict)
    """Replaces headers, named in lower case. None removes one."""
    reply_headers: Mapping[str, str | None] = field(default_factory=dict)


def s3_error(status: int, code: str, message: str = "") -> Fault:
    return Fault(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


class Proxy:
    """The Host header is passed on unchanged, so signatures stay valid."""

    def __init__(
        self, upstream_url: str, *, latency: float = 0, bytes_per_second: float | None = None
    ) -> None:
        self.latency = latency
        self.bytes_per_second = bytes_per_second
        """For each connection."""
        self.requests: list[Request] = []
        self.hook: Callable[[Request], Fault | None] = lambda request: None
        """Runs before each request is passed on."""
        upstream = urlsplit(upstream_url)
        self._upstream = (upstream.hostname, upstream.port or 80)
        self._released = threading.Event()
        self._clients: set[socket.socket] = set()
        self._server = _Server((HOST, free_port()), lambda client, *_: self._serve(client))  # type: ignore[arg-type]
        self.endpoint = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        for client in self._clients.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        self.clear()

    def inject(
        self,
        fault: Fault,
        *,
        times: int | None = None,
        when: Callable[[Request], bool] = lambda request: True,
    ) -> None:
        """Applies to the next `times` requests that `when` picks, or to all of them."""
        turns = threading.Semaphore(times or 0)
        self.hook = lambda request: (
            fault if when(request) and (times is None or turns.acquire(False)) else None
        )

    def clear(self) -> None:
        """Ends all faults, and lets stalled replies go on."""
        self.hook = lambda request: None
        released, self._released = self._released, threading.Event()
        released.set()

    @property
    def downloads(self) -> list[Request]:
        return [request for request in self.requests if request.is_download]

    @property
    def downloaded_bytes(self) -> int:
        return sum(request.bytes_sent for request in self.downloads)

    def _serve(self, client: socket.socket) -> None:
        self._clients.add(client)
        with suppress(OSError), socket.create_connection(self._upstream) as store:
            for link in (client, store):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with client.makefile("rb") as asked, store.makefile("rb") as answered:
                while self._relay(client, asked, store, answered):
                    pass
        self._clients.discard(client)
        client.close()

    def _relay(
        self, client: socket.socket, asked: BufferedIOBase, store: socket.socket, answered: BufferedIOBase
    ) -> bool:
        """One request and its reply. False ends the connection."""
        line, headers = _read_head(asked)
        request = Request(line.split()[0], line.split()[1], headers)
        body = b"".join(_body(asked, headers))
        released = self._released
        self.requests.append(request)
        fault = self.hook(request) or Fault()
        if self.latency:
            time.sleep(self.latency)
        if fault.silent:
            released.wait()
            return False
        if fault.status:
            reply = {"content-length": str(len(fault.body)), **fault.reply_headers}
            body = b"" if request.method == "HEAD" else fault.body
            client.sendall(_head(f"HTTP/1.1 {fault.status} Injected", reply) + body)
            return True
        store.sendall(_head(line, {**headers, "expect": None, **fault.request_headers}) + body)
        line, headers = _read_head(answered)
        client.sendall(_head(line, {**headers, **fault.reply_headers}))
        blocks = iter(()) if request.method == "HEAD" else _body(answered, headers)
        return self._send(client, blocks, request, fault, released) and headers.get("connection") != "close"

    def _send(
        self,
        client: socket.socket,
        blocks: Iterator[bytes],
        request: Request,
        fault: Fault,
        released: threading.Event,
    ) -> bool:
        cut = next(
            (at for at in (fault.reset_after, fault.truncate_after, fault.stall_after) if at is not None), -1
        )
        due = time.monotonic()
        for block in blocks:
            if fault.corrupt_at is not None and 0 <= (at := fault.corrupt_at - request.bytes_sent) < len(
                block
            ):
                block = block[:at] + bytes([block[at] ^ 0xFF]) + block[at + 1 :]
            if 0 <= (at := cut - request.bytes_sent) < len(block):
                request.bytes_sent += at
                client.sendall(block[:at])
                if fault.reset_after is not None:
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                if fault.stall_after is None:
                    return False
                released.wait()
                block = block[at:]
            if self.bytes_per_second:
                due += len(block) / self.bytes_per_second
                time.sleep(max(0, due - time.monotonic()))
            request.bytes_sent += len(block)
            client.sendall(block)
        return True


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


def _read_head(stream: BufferedIOBase) -> tuple[str, dict[str, str]]:
    lines = []
    while line := stream.readline().rstrip(b"\r\n"):
        lines.append(line.decode("latin-1"))
    if not lines:
        raise ConnectionResetError
    fields = (field.partition(":") for field in lines[1:])
    return lines[0], {name.lower(): value.strip() for name, _, value in fields}


def _head(line: str, headers: Mapping[str, str | None]) -> bytes:
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items() if value is not None)
    return f"{line}\r\n{fields}\r\n".encode("latin-1")


def _body(stream: BufferedIOBase, headers: Mapping[str, str]) -> Iterator[bytes]:
    """As it is on the wire, chunk framing included."""
    if headers.get("transfer-encoding") == "chunked":
        while line := stream.readline():
            size = int(line.split(b";")[0], 16)
            yield line + stream.read(size + 2)
            if not size:
                return
    remaining = int(headers.get("content-length", 0))
    while remaining:
        block = stream.read(min(remaining, _BLOCK))
        if not block:
            raise ConnectionResetError
        remaining -= len(block)
        yield block
