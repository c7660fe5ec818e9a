"""The HTTP client of every store. Each request gets the same guard, CA, timeouts, retries and size limit.

The stores' libraries build requests and read replies, but send the requests through this client.
"""

import json
import logging
import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self, TypeVar
from urllib.parse import urljoin

import urllib3

from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.sources.access import Access
from triton_operator.sources.http import guard, pools, rate_limits
from triton_operator.sources.http.abort import Abort
from triton_operator.sources.http.rate_limits import RateLimited

T = TypeVar("T")

# A query about the source gives up soon, since the next pass repeats it. A download waits longer and retries more.
QUERY_SECONDS = 8.0
QUERY_PAUSES = (0.05, 0.2)
STALL_SECONDS = 20.0
TRANSFER_PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
# A rate limit that ends this soon is sat out like any pause between retries. A longer one ends the pass.
_SHORT_LIMIT_SECONDS = 2.0

_CONNECT_SECONDS = 3
_MAX_DOCUMENT = 16 << 20
_MAX_REDIRECTS = 10
# 501 is how a store says that it lacks a feature.
_BUSY_STATUSES = {408, *range(500, 600)} - {501}
_REDIRECTS = {301, 302, 303, 307, 308}
_OF_ONE_ORIGIN = ("authorization", "host")
_ALWAYS = {"accept-encoding": "identity", "user-agent": "triton-operator"}

# Below this level urllib3 logs URLs, whose queries may be signed.
logging.getLogger("urllib3").setLevel(logging.ERROR)

CURRENT: ContextVar["Client"] = ContextVar("client")
"""The Client that is making the current call. Libraries with one transport for the whole process look it up here."""


class Interrupted(Exception):
    """A failure of the network or the store that a retry may get past. Its text is safe to show."""


class HttpError(Exception):
    """An error status from a store, with its error code. The body is dropped, since it may quote credentials."""

    def __init__(self, status: int, code: str = "") -> None:
        super().__init__(status, code)
        self.status = status
        self.code = code if code.isalnum() and code.isascii() and len(code) <= 64 else ""

    def __str__(self) -> str:
        return f"{self.status} {self.code}".strip()


class HttpResponse:
    """An open HTTP response. A network failure while it is read raises Interrupted."""

    def __init__(self, response: urllib3.BaseHTTPResponse, url: str, abort: Abort) -> None:
        self.status, self.url = response.status, url
        self.headers = {name.lower(): value for name, value in response.headers.itermerged()}
        self._response, self._abort = response, abort
        self.onward: str | None = None
        """The target of a redirect that was checked but not followed."""
        abort.wakers.add(response.shutdown)

    @property
    def succeeded(self) -> bool:
        return self.status in (200, 206)

    def read(self, size: int) -> bytes:
        """Returns `size` bytes of the body, fewer at its end, and none once it is exhausted."""
        with _interruptions():
            return self._response.read(size, decode_content=False)

    def document(self) -> bytes:
        """Reads a whole small body, such as a listing, within limits on its size and time. Closes the response."""
        body, deadline = bytearray(), time.monotonic() + QUERY_SECONDS
        with self, _interruptions():
            while block := self._response.read1(1 << 18, decode_content=False):
                body += block
                if len(body) > _MAX_DOCUMENT or time.monotonic() > deadline:
                    raise Interrupted("the reply does not end")
        return bytes(body)

    def json(self) -> Any:
        return json.loads(self.document())

    def require_success(self, code_header: str = "") -> Self:
        if not self.succeeded:
            self.close()
            raise HttpError(self.status, self.headers.get(code_header, ""))
        return self

    def close(self) -> None:
        self._abort.wakers.discard(self._response.shutdown)
        self._response.close()  # a response that was read to its end has already returned its connection to the pool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Client:
    """Sends the requests of one listing or fetch, and retries them."""

    def __init__(self, access: Access, subject: str, *, for_download: bool = False) -> None:
        """`subject` names the source in error messages."""
        self.access, self.abort = access, Abort()
        self._subject, self._for_download = subject, for_download
        self._pools: dict[str, urllib3.HTTPConnectionPool] = {}
        self._redirect_targets: dict[str, str] = {}
        self.date: str | None = None
        """The Date header of the last reply, which shows the store's clock."""
        self.signs_each_range = False
        """Whether each range has turned out to need a redirect of its own, which makes many ranges costly."""

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: Any = None, *, extra_seconds: float = 0
    ) -> HttpResponse:
        """Makes one attempt, following redirects. Credentials are not sent on to another origin.

        `extra_seconds` lengthens the timeout, for a server that is known to work for long before it answers.
        """
        return self._follow(method, url, headers, body, extra_seconds)

    def get(self, url: str, headers: Mapping[str, str], *, hops: int = 2) -> HttpResponse:
        """GETs a file. If a range of it is redirected to another host, later ranges go straight there.

        That spares the Hub's rate limit. The Hub signs a redirect for the Range that it was asked with, so the target
        to keep is asked for without one. `hops` is how many hosts in a row are treated so.
        """
        headers = {name.lower(): value for name, value in headers.items()}
        if "range" not in headers or not hops or self.signs_each_range:
            return self.request("GET", url, headers)

        def ask(target: str) -> HttpResponse:
            return self.get(target, _without(headers, *_OF_ONE_ORIGIN), hops=hops - 1)

        if kept := self._redirect_targets.get(url):
            if (reply := ask(kept)).succeeded:
                return reply
            reply.close()  # the signature has expired
        for_this_range = self._follow("GET", url, headers, within_origin=True)
        if not for_this_range.onward:
            return for_this_range
        with self._follow("GET", url, _without(headers, "range"), within_origin=True) as for_any_range:
            target = for_any_range.onward
        if target:
            if (reply := ask(target)).succeeded:
                self._redirect_targets[url] = target
                return reply
            reply.close()
        reply = ask(for_this_range.onward)
        self.signs_each_range |= bool(target) and reply.succeeded
        return reply

    def _follow(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Any = None,
        extra_seconds: float = 0,
        *,
        within_origin: bool = False,
    ) -> HttpResponse:
        """Follows redirects. With `within_origin`, a redirect to another origin is returned, with its `onward` set."""
        origin, headers = guard.origin_of(url), {name.lower(): value for name, value in headers.items()}
        for _ in range(_MAX_REDIRECTS):
            guard.require_allowed(origin, self.access.allowed_endpoints)
            reply = self.send(method, url, headers, body, extra_seconds)
            if reply.status not in _REDIRECTS or "location" not in reply.headers or method == "POST":
                return reply
            reply.close()
            url, earlier = _redirected(url, reply.headers["location"]), origin
            if (origin := guard.origin_of(url)) != earlier:
                scheme, _, host = origin.partition("://")
                guard.require_allowed_bucket(scheme, host, self.access.allowed_hosts)
                if within_origin:
                    reply.onward = url
                    return reply
                headers = _without(headers, *_OF_ONE_ORIGIN)
        raise StallingError(
            Reason.SOURCE_NOT_FOUND, f"{self._subject} redirects in a circle. Check source.uri."
        )

    def send(
        self, method: str, url: str, headers: Mapping[str, str], body: Any = None, extra_seconds: float = 0
    ) -> HttpResponse:
        """Makes one attempt, without following redirects. The caller must have checked that the endpoint is allowed."""
        self.abort.check()
        rate_limits.require_none(self.access)
        origin, target = guard.origin_of(url), _target(url)
        if origin not in self._pools:
            self._pools[origin] = pools.pool_for(origin, self.access)
        pool = self._pools[origin]
        with _interruptions():
            response = pool.urlopen(
                method,
                origin + target if pool.proxy and origin.startswith("http:") else target,
                body,
                _ALWAYS | {name.lower(): value for name, value in headers.items()},
                timeout=urllib3.Timeout(
                    connect=_CONNECT_SECONDS,
                    read=(STALL_SECONDS if self._for_download else QUERY_SECONDS) + extra_seconds,
                ),
                retries=False,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
                decode_content=False,
            )
        reply = HttpResponse(response, url, self.abort)
        self.date = reply.headers.get("date")
        if busy := self.busy(reply.status, reply.headers, origin=origin):
            reply.close()
            raise busy
        return reply

    def busy(
        self, status: int, headers: Mapping[str, str], who: str = "it", *, origin: str = ""
    ) -> Exception | None:
        """Returns the error for a reply that means "try again later", or None for any other reply."""
        if status == 429:
            return rate_limits.refusal(self.access, headers, origin)
        return Interrupted(f"{who} answered {status}") if status in _BUSY_STATUSES else None

    def retry(self, attempt: Callable[[], T]) -> T:
        """Repeats a call while it is interrupted or briefly limited. At last it raises a TransientError."""
        last_start = time.monotonic() + (STALL_SECONDS * 2.5 if self._for_download else QUERY_SECONDS / 8)
        remaining = iter(TRANSFER_PAUSES if self._for_download else QUERY_PAUSES)
        while True:
            outer = CURRENT.set(self)
            try:
                return attempt()
            except (Interrupted, RateLimited) as cause:
                self.abort.check()
                pause = next(remaining, None) if time.monotonic() <= last_start else None
                limited = rate_limits.seconds_left(self.access) if isinstance(cause, RateLimited) else 0
                if isinstance(cause, RateLimited) and (pause is None or limited > _SHORT_LIMIT_SECONDS):
                    raise
                if pause is None:
                    raise TransientError(
                        Reason.SOURCE_UNREACHABLE,
                        f"Cannot read {self._subject} at {self.access.endpoint or 'AWS'}: {cause}. "
                        "Check the endpoint and the store.",
                    ) from None
            finally:
                CURRENT.reset(outer)
            self.abort.sleep(limited + pause * random.uniform(0.5, 1.5))

    def query(self, what: str, attempt: Callable[[], T]) -> T:
        """Retries a call that parses a reply. A reply that cannot be parsed is reported as not being `what`."""

        def parsed() -> T:
            try:
                return attempt()
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise Interrupted(f"the reply is not {what}") from None

        return self.retry(parsed)


def _without(headers: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name not in names}


def _target(url: str) -> str:
    """Returns a URL's path and query unchanged. A URL parser would resolve `.` and `..`, which a key may contain."""
    rest = url.partition("#")[0].partition("://")[2]
    start = min((at for at in map(rest.find, "/?") if at >= 0), default=len(rest))
    return "/" + rest[start:].removeprefix("/")


def _redirected(url: str, location: str) -> str:
    with suppress(ValueError, StallingError):
        following = urljoin(url, location)
        if following.startswith(("https://", f"{url.partition(':')[0]}://")) and guard.origin_of(following):
            return following
    raise guard.denied(
        f"{guard.origin_of(url)} redirects to an address that is not valid, or from HTTPS to HTTP."
    )


@contextmanager
def _interruptions() -> Iterator[None]:
    """Turns network errors into Interrupted, without quoting the server, which may be any service in the cluster."""
    try:
        yield
    except (urllib3.exceptions.HTTPError, OSError) as error:
        raise Interrupted(_describe(error)) from None
    except ValueError:
        raise Interrupted("an ETag or a token has a control character") from None


def _describe(error: BaseException) -> str:
    while error.__cause__ or (error.__context__ and not isinstance(error, OSError)):
        error = error.__cause__ or error.__context__ or error
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its TLS certificate is not trusted ({error.verify_message}). For a private CA, add ca.crt to "
            "the Secret or set --s3-ca-file"
        )
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason}). If the store speaks plain HTTP, write http://"
    if isinstance(error, TimeoutError):
        return "it timed out"
    if isinstance(error, OSError):
        return (error.strerror or "the connection was closed").lower()
    return "the reply was cut short or is not HTTP"
