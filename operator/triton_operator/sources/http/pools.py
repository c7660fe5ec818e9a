"""urllib3's connection pools, set up with a source's CA, the environment's proxy and the guard on addresses."""

import os
import socket
import ssl
import time
import urllib.request
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from triton_operator.errors import Reason, StallingError
from triton_operator.sources.access import Access
from triton_operator.sources.http import guard

MAX_CONNECTIONS = 64
"""How many connections to one host are kept for reuse."""

# S3 closes a connection after about 20 idle seconds, and a NAT may forget one without a word.
_REUSE_SECONDS = 15
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class _Guarded(HTTPConnection):
    """A connection that refuses link-local addresses, before and after it connects."""

    def _new_conn(self) -> socket.socket:
        refuse_link_local(self.host)
        link = super()._new_conn()
        try:  # a name can be given another address between two lookups
            guard.refuse_link_local(self.host, link.getpeername()[0])
        except StallingError:
            link.close()
            raise
        return link


class _GuardedTls(_Guarded, HTTPSConnection):
    pass


class _GuardedPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Guarded


class _GuardedTlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _GuardedTls


def refuse_link_local(host: str) -> None:
    with suppress(socket.gaierror, UnicodeError):  # the attempt to connect will report the bad name
        for *_, address in socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM):
            guard.refuse_link_local(host, str(address[0]))


def pool_for(origin: str, access: Access) -> urllib3.HTTPConnectionPool:
    url, guarded = urllib3.util.parse_url(origin), not guard.may_be_link_local(origin, access)
    proxy = _proxy(url.scheme or "", url.netloc or "", tuple(map(os.environ.get, _PROXY_VARIABLES)))
    if proxy and guarded:
        refuse_link_local(url.host or "")
    trust = _trust(access.ca, access.verify) if url.scheme == "https" else None
    return _manager(trust, proxy, guarded, int(time.monotonic() / _REUSE_SECONDS)).connection_from_url(origin)


@lru_cache(maxsize=256)
def _proxy(scheme: str, host: str, variables: tuple[str | None, ...]) -> str | None:
    """Returns the proxy for a host. `variables` only keys the cache.

    urllib reads every variable of the environment for this, and a pod has several for each Service in its namespace.
    """
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


@lru_cache(maxsize=16)
def _manager(
    trust: ssl.SSLContext | None, proxy: str | None, guarded: bool, period: int
) -> urllib3.PoolManager:
    """Returns the shared pools for these settings. `period` changes every few seconds, to retire old connections."""
    checks = {"ssl_context": trust, "cert_reqs": trust.verify_mode} if trust else {}
    if proxy:
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=url.auth and unquote(url.auth))
        return urllib3.ProxyManager(url.url, proxy_headers=login, maxsize=MAX_CONNECTIONS, **checks)  # type: ignore[arg-type]
    manager = urllib3.PoolManager(maxsize=MAX_CONNECTIONS, **checks)  # type: ignore[arg-type]
    if guarded:
        manager.pool_classes_by_scheme = {"http": _GuardedPool, "https": _GuardedTlsPool}
    return manager


@lru_cache(maxsize=16)
def _trust(ca: str | None, verify: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        return context
    context.load_default_certs()
    if ca:
        try:
            # CA bundles may have comments that are not ASCII, which the ssl module rejects.
            context.load_verify_locations(cadata=ca.encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            raise StallingError(
                Reason.SECRET_NOT_FOUND,
                "The CA certificate is not valid PEM. Store the text of the .crt file.",
            ) from None
    return context
