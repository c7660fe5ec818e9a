"""Kept-alive HTTP connections that another thread can cut.

http.client is used directly: it reads into a caller's buffer, at a fraction of botocore's cost a request.
"""

import base64
import re
import socket
import ssl
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, unquote, urlsplit

from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError

_CONNECT_SECONDS = 3
# S3 closes a connection after about 20 idle seconds, and a NAT may forget one without a word.
_IDLE_SECONDS = 15
_MAX_IDLE = 64
_MAX_LINE = 16 << 10
_MAX_HEADERS = 256
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) +([0-9]{3})")


class Interrupted(Exception):
    """A failure of the network or the store that a retry may get past. Its text is safe to show."""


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


@dataclass(frozen=True)
class Origin:
    https: bool
    host: str
    """With the port, unless that is the scheme's own."""
    ca: str | None
    verify: bool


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
            raise _interruption(error) from None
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
            raise _interruption(error) from None
        if self._response.length:
            raise Interrupted("the reply was cut short")
        return bytes(body)


_idle: list[tuple[Origin, socket.socket, float]] = []
_idle_lock = threading.Lock()


@contextmanager
def exchange(
    origin: Origin, method: str, target: str, headers: Mapping[str, str], timeout: float, abort: Abort
) -> Iterator[Reply]:
    if (proxy := _proxy_for(origin)) and not origin.https:
        target, headers = f"http://{origin.host}{target}", {**headers, **_proxy_headers(proxy)}
    lines = [f"{method} {target} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    if not "".join(lines).isprintable():
        raise Interrupted("an ETag or a token has a control character")
    head = "\r\n".join([*lines, "Accept-Encoding: identity", "User-Agent: triton-operator", "", ""]).encode()
    while True:
        kept = _take_idle(origin)
        link = kept or _connect(origin)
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
                raise _interruption(error) from None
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


def _connect(origin: Origin) -> socket.socket:
    proxy = _proxy_for(origin)
    address = f"{proxy.hostname}:{proxy.port or 80}" if proxy else origin.host
    connection: HTTPConnection
    if origin.https:
        connection = HTTPSConnection(
            address, timeout=_CONNECT_SECONDS, context=_tls(origin.ca, origin.verify)
        )
        if proxy:
            connection.set_tunnel(origin.host, headers=_proxy_headers(proxy))
    else:
        connection = HTTPConnection(address, timeout=_CONNECT_SECONDS)
    connection._create_connection = _dial  # type: ignore[attr-defined]
    try:
        connection.connect()
    except (OSError, HTTPException, UnicodeError) as error:
        connection.close()
        raise _interruption(error) from None
    link: socket.socket = connection.sock
    return link


def _dial(address: tuple[str, int], timeout: float, *_: object) -> socket.socket:
    """S3's name has eight addresses, and behind a firewall the default would wait for each in turn."""
    deadline, failure = time.monotonic() + timeout * 1.5, OSError()
    for *_details, peer in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
        try:
            return socket.create_connection((str(peer[0]), address[1]), timeout)
        except OSError as error:
            failure = error
        if time.monotonic() > deadline:
            break
    raise failure


@lru_cache(maxsize=16)
def _tls(ca: str | None, verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    context.load_default_certs()
    if ca:
        try:
            # Bundles name their authorities in comments, which must be ASCII here.
            context.load_verify_locations(cadata=ca.encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            raise StallingError(
                Reason.SECRET_NOT_FOUND,
                "The CA certificate is not valid PEM. Store the text of the .crt file.",
            ) from None
    return context


@lru_cache(maxsize=256)
def _proxy_for(origin: Origin) -> SplitResult | None:
    url = urllib.request.getproxies().get("https" if origin.https else "http")
    if not url or urllib.request.proxy_bypass(origin.host):
        return None
    return urlsplit(url if "://" in url else f"http://{url}")


def _proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    login = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def _interruption(error: Exception) -> Interrupted:
    """Never quotes what the server sent: a tenant's endpoint may be any service in the cluster."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return Interrupted(
            f"its TLS certificate is not trusted ({error.verify_message}). For a private CA, add ca.crt to "
            "the Secret or set --s3-ca-file"
        )
    if isinstance(error, ssl.SSLError):
        return Interrupted(f"TLS failed ({error.reason}). If the store speaks plain HTTP, write http://")
    if isinstance(error, TimeoutError):
        return Interrupted("it timed out")
    if isinstance(error, OSError):
        return Interrupted((error.strerror or "the connection was closed").lower())
    return Interrupted("the reply was cut short or is not HTTP")
