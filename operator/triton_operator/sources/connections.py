"""Kept-alive HTTP connections that another thread can cut.

http.client is used directly: it reads into a caller's buffer, at a fraction of botocore's cost a request.
"""

import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse

from triton_operator.cancellation import Cancellation
from triton_operator.sources.dialing import (
    Interrupted,
    Origin,
    connect,
    interruption,
    proxy_for,
    proxy_headers,
)

# S3 closes a connection after about 20 idle seconds, and a NAT may forget one without a word.
_IDLE_SECONDS = 15
_MAX_IDLE = 64
_MAX_LINE = 16 << 10
_MAX_HEADERS = 256
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) +([0-9]{3})")


class Abort(Cancellation):
    """A cancellation that also wakes the threads that are waiting on a socket."""

    def __init__(self) -> None:
        super().__init__()
        self.sockets: set[socket.socket] = set()

    def cancel(self, *, resumable: bool = False) -> None:
        super().cancel(resumable=resumable)
        for waiting in self.sockets.copy():
            with suppress(OSError):
                # SSLSocket's own shutdown would take the TLS state away from under its reader.
                socket.socket.shutdown(waiting, socket.SHUT_RDWR)


class _Response(HTTPResponse):
    """Parses the head itself: http.client's e-mail parser was a third of the cost of a small file."""

    def begin(self) -> None:
        lines: list[str] = []
        while (line := self.fp.readline(_MAX_LINE)) not in (b"\r\n", b"\n"):
            if not line and not lines:
                raise ConnectionResetError
            if not line.endswith(b"\n") or len(lines) > _MAX_HEADERS:
                raise HTTPException
            lines.append(line.decode("latin-1"))
        status = _STATUS_LINE.match(lines[0] if lines else "")
        if not status:
            raise HTTPException
        pairs = (line.partition(":") for line in lines[1:])
        self.fields = {name.lower(): value.strip() for name, _, value in pairs}
        self.status = int(status[2])
        length = self.fields.get("content-length", "")
        self.chunked, self.chunk_left = self.fields.get("transfer-encoding", "").lower() == "chunked", None
        self.length = int(length) if length.isdecimal() and len(length) < 20 and not self.chunked else None
        closing = status[1] == "0" or "close" in self.fields.get("connection", "").lower()
        self.will_close = closing or (self.length is None and not self.chunked)


class Reply:
    def __init__(self, response: _Response) -> None:
        self._response = response
        self.status = response.status
        self.headers = response.fields

    def read_into(self, buffer: memoryview) -> int:
        try:
            count = self._response.readinto(buffer)
        except (OSError, HTTPException) as error:
            raise interruption(error) from None
        if not count:
            raise Interrupted("the reply was cut short")
        return count

    def read(self, limit: int, seconds: float) -> bytes:
        body, deadline = bytearray(), time.monotonic() + seconds
        try:
            while block := self._response.read1(1 << 18):
                body += block
                if len(body) > limit or time.monotonic() > deadline:
                    raise Interrupted("the reply does not end")
        except (OSError, HTTPException) as error:
            raise interruption(error) from None
        if self._response.length:
            raise Interrupted("the reply was cut short")
        return bytes(body)


_idle: list[tuple[Origin, socket.socket, float]] = []
_idle_lock = threading.Lock()


@contextmanager
def exchange(
    origin: Origin, method: str, target: str, headers: Mapping[str, str], timeout: float, abort: Abort
) -> Iterator[Reply]:
    if (proxy := proxy_for(origin)) and not origin.https:
        target, headers = f"http://{origin.host}{target}", {**headers, **proxy_headers(proxy)}
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    if not "".join(lines).isprintable():
        raise Interrupted("an ETag or a token has a control character")
    head = "\r\n".join([*lines, "Accept-Encoding: identity", "User-Agent: triton-operator", "", ""]).encode()
    while True:
        kept = _take_idle(origin)
        link = kept or connect(origin)
        response, reusable = _Response(link, method=method), False
        abort.sockets.add(link)
        try:
            abort.check()
            try:
                if link.gettimeout() != timeout:
                    link.settimeout(timeout)
                link.sendall(head)
                response.begin()
            except (OSError, HTTPException) as error:
                if kept and not isinstance(error, TimeoutError):
                    continue  # The server had closed it while it was idle.
                raise interruption(error) from None
            if method == "HEAD":
                response.length, response.chunked = 0, False
            yield Reply(response)
            reusable = not response.will_close and (response.length == 0 or response.isclosed())
            return
        finally:
            abort.sockets.discard(link)
            response.close()
            if reusable and not abort.cancelled:
                _keep(origin, link)
            else:
                link.close()


def _take_idle(origin: Origin) -> socket.socket | None:
    with _idle_lock:
        for index in reversed(range(len(_idle))):
            if _idle[index][0] == origin and _idle[index][2] > time.monotonic():
                return _idle.pop(index)[1]
    return None


def _keep(origin: Origin, link: socket.socket) -> None:
    now = time.monotonic()
    with _idle_lock:
        _idle.append((origin, link, now + _IDLE_SECONDS))
        while len(_idle) > _MAX_IDLE or _idle[0][2] < now:
            _idle.pop(0)[1].close()
