"""Remembers which hosts have answered 429 to which logins, so that no model of this process asks again too early."""

import re
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from triton_operator.errors import Reason, TransientError
from triton_operator.repository.digest import hash_value
from triton_operator.sources.access import Access
from triton_operator.sources.http import guard
from triton_operator.sources.http.dates import unix_time

MAX_WAIT_SECONDS = 3600.0
"""A host that asks for a longer wait is asked again after this one."""

# Docker Hub may say that its quota is used up, without saying until when.
_UNSTATED_WAIT_SECONDS = 60.0
# Some servers put a Unix time where the seconds belong.
_UNIX_TIME_FROM = 1e9


class RateLimited(TransientError):
    """A host has answered 429 to this login, just now or within the wait that it asked for."""


@dataclass(frozen=True)
class RateLimit:
    """What a 429 said."""

    until: float
    """The Unix time before which the host must not be asked, or 0 if the reply did not say."""
    quota: str = ""
    """The limit in words, such as "500 api requests in 300 s", if the reply stated it."""
    elsewhere: str = ""
    """The host that answered after a web server's redirect. Such a limit holds only for the URL that led there."""


_lock = threading.Lock()
_limits: dict[str, RateLimit] = {}


def parse(headers: Mapping[str, str]) -> RateLimit:
    """Reads the headers of a 429, whose names are in lower case. Retry-After takes precedence over RateLimit."""
    items = headers.get("ratelimit", "").split(",")
    spent = [item for item in items if re.search(r";\s*r=0\b", item)]
    resets = [match[1] for item in spent or items if (match := re.search(r"\b(?:t|reset)=(\d+)", item))]
    stated = (
        headers.get("retry-after", ""),
        max(resets, key=float, default=""),
        headers.get("ratelimit-reset", ""),
        headers.get("x-ratelimit-reset", ""),
    )
    used_up = headers.get("ratelimit-remaining", "").partition(";")[0] == "0"
    waits = (_seconds(each, headers.get("date", "")) for each in stated)
    wait = next((each for each in waits if each is not None), _UNSTATED_WAIT_SECONDS if used_up else 0)
    return RateLimit(time.time() + wait if wait > 0 else 0, _quota(headers, "".join(spent)))


def record(access: Access, limit: RateLimit) -> None:
    """Keeps every source with this host and login from asking until the limit ends."""
    now, key = time.time(), _key(access, access.link if limit.elsewhere else None)
    limit = replace(limit, until=min(now + MAX_WAIT_SECONDS, limit.until))
    with _lock:
        _limits[key] = max(_limits.get(key, limit), limit, key=lambda each: each.until)
        for ended in [name for name, each in _limits.items() if each.until <= now]:
            del _limits[ended]


def current(access: Access) -> RateLimit | None:
    keys = [_key(access, link) for link in {None, access.link}] if _limits else []
    limit = max(filter(None, map(_limits.get, keys)), key=lambda each: each.until, default=None)
    return limit if limit and limit.until > time.time() else None


def seconds_left(access: Access) -> float:
    limit = current(access)
    return limit.until - time.time() if limit else 0


def require_none(access: Access) -> None:
    """Raises RateLimited if this login must still wait for this host."""
    if limit := current(access):
        raise _error(access, limit)


def refusal(access: Access, headers: Mapping[str, str], origin: str = "") -> RateLimited:
    """Records a 429 of the store, its token service or its CDN, and returns the error for it. `origin` sent it."""
    limit = replace(parse(headers), elsewhere=origin if access.link and origin != access.endpoint else "")
    record(access, limit)
    return _error(access, current(access) or replace(limit, until=0))


def _error(access: Access, limit: RateLimit) -> RateLimited:
    quota = f" of {limit.quota}" if limit.quota else ""
    when = time.strftime("after %H:%M:%S UTC", time.gmtime(limit.until)) if limit.until else "after a pause"
    fix = (
        "A token or other credentials in source.secretRef usually raise the limit."
        if access.anonymous
        else "A token of an account with a larger quota raises the limit. A longer spec.interval makes fewer requests."
    )
    return RateLimited(
        Reason.SOURCE_RATE_LIMITED,
        f"{limit.elsewhere or access.endpoint or 'AWS'} says that {access.reader} has reached its rate limit{quota} "
        f"(429). The host is asked again {when}. {fix}",
    )


def _key(access: Access, link: str | None) -> str:
    """Identifies a host and a login by the credentials themselves, since Secrets of any name may hold them."""
    host = access.endpoint and guard.origin_of(access.endpoint)
    keys = [access.access_key, access.secret_key, access.role_arn, sorted(access.login)]
    return hash_value([host, None if access.anonymous else keys, link])


def _seconds(stated: str, date: str) -> float | None:
    """Turns seconds, a Unix time or an HTTP date into a wait. Times count from the reply's Date, as clocks differ."""
    now = unix_time(date) or time.time()
    # A header that both a proxy and the store set arrives as a list.
    if number := re.fullmatch(r"([0-9]+(\.[0-9]+)?)(,.*)?", stated.strip()):
        return float(number[1]) - (now if float(number[1]) > _UNIX_TIME_FROM else 0)
    moment = unix_time(stated)
    return None if moment is None else moment - now


def _quota(headers: Mapping[str, str], spent: str) -> str:
    """Puts a limit into words. It takes only numbers and a short name from the server, which may be any service."""
    name = re.search(r'"(\w{1,20})"', spent, re.ASCII)
    policies = headers.get("ratelimit-policy", "").split(",")
    policy = next((each for each in policies if name and name[0] in each), policies[0])
    text = policy or headers.get("ratelimit-limit") or headers.get("x-ratelimit-limit", "")
    if not (count := re.search(r"(?:^|\bq=)([0-9]{1,12})\b", text)):
        return f"{name[1]} requests" if name else ""
    window = re.search(r"\bw=([0-9]{1,12})\b", text)
    return f"{count[1]} {name[1] + ' ' if name else ''}requests" + (f" in {window[1]} s" if window else "")
