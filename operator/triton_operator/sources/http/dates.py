"""Reads the dates in HTTP headers."""

from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime


def unix_time(date: str) -> float | None:
    """Returns the Unix time of an HTTP date, or None if the text is no date. A date without a zone is in UTC."""
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None
