"""Opens a connection to a store: its addresses, a proxy, TLS, and what to say when that fails."""

import base64
import socket
import ssl
import time
import urllib.request
from dataclasses import dataclass
from functools import lru_cache
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import SplitResult, unquote, urlsplit

from triton_operator.errors import Reason, StallingError

_CONNECT_SECONDS = 3


class Interrupted(Exception):
    """A failure of the network or the store that a retry may get past. Its text is safe to show."""


@dataclass(frozen=True)
class Origin:
    https: bool
    host: str
    """With the port, unless that is the scheme's own."""
    ca: str | None
    verify: bool


def connect(origin: Origin) -> socket.socket:
    proxy = proxy_for(origin)
    address = f"{proxy.hostname}:{proxy.port or 80}" if proxy else origin.host
    connection: HTTPConnection
    if origin.https:
        connection = HTTPSConnection(
            address, timeout=_CONNECT_SECONDS, context=_tls(origin.ca, origin.verify)
        )
        if proxy:
            connection.set_tunnel(origin.host, headers=proxy_headers(proxy))
    else:
        connection = HTTPConnection(address, timeout=_CONNECT_SECONDS)
    connection._create_connection = _dial  # type: ignore[attr-defined]
    try:
        connection.connect()
    except (OSError, HTTPException, UnicodeError) as error:
        connection.close()
        raise interruption(error) from None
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
def proxy_for(origin: Origin) -> SplitResult | None:
    url = urllib.request.getproxies().get("https" if origin.https else "http")
    if not url or urllib.request.proxy_bypass(origin.host):
        return None
    return urlsplit(url if "://" in url else f"http://{url}")


def proxy_headers(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    login = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


def interruption(error: Exception) -> Interrupted:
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
