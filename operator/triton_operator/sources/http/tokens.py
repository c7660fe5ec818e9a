"""Tells a token service that is down or limits its callers from one that refuses the credentials.

Google's and Microsoft's libraries report all three alike. So they send through a TokenSession, which sees the cause.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import requests

from triton_operator.sources.http import rate_limits
from triton_operator.sources.http.client import CURRENT, QUERY_SECONDS, Interrupted

NO_IDENTITY = (
    " The operator got no token for an identity of its own, so it asked anonymously, and will look again."
)
"""Is added to a denial, if the operator was to lend its identity and found none."""

_METADATA_SERVICE = "http://169.254.169.254/"
_failures: ContextVar[list[Exception]] = ContextVar("token_failures")


class NoMetadataService(Interrupted):
    """The address of a node's metadata service fails, as it does outside that cloud or through a proxy."""


class TokenSession(requests.Session):
    """Sends requests for tokens, inside `asking_for_token`. No guard applies, so a tenant must not choose the URL."""

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        client, on_node = CURRENT.get(), (request.url or "").startswith(_METADATA_SERVICE)
        options["timeout"] = (1 if on_node else 3, QUERY_SECONDS)
        try:
            rate_limits.require_none(client.access)
            reply = super().send(request, **options)
        except rate_limits.RateLimited as limited:
            _fail(limited)
        except requests.RequestException:
            _fail((NoMetadataService if on_node else Interrupted)("its token service does not answer"))
        headers = {name.lower(): value for name, value in reply.headers.items()}
        if busy := client.busy(reply.status_code, headers, "its token service"):
            reply.close()
            _fail(NoMetadataService(busy) if on_node and isinstance(busy, Interrupted) else busy)
        return reply


@contextmanager
def asking_for_token() -> Iterator[None]:
    """Raises a passing failure of a TokenSession as it is, whatever the library has wrapped it in."""
    failures: list[Exception] = []
    outer = _failures.set(failures)
    try:
        yield
    except Exception:
        if failures:
            raise failures[0] from None
        raise
    finally:
        _failures.reset(outer)


def _fail(failure: Exception) -> NoReturn:
    _failures.get().append(failure)
    raise failure from None
