"""Tells a finished upload from one in progress."""

import time


class Settling:
    def __init__(self, quiet_seconds: float = 0) -> None:
        self._quiet_seconds = quiet_seconds
        self._first_seen: dict[str, tuple[str, float]] = {}

    def remaining(self, model: str, fingerprint: str, interval: float) -> float:
        """How much longer this listing must stay as it is."""
        seen, since = self._first_seen.get(model, ("", 0.0))
        if seen != fingerprint:
            since = time.monotonic()
            self._first_seen[model] = (fingerprint, since)
        return max(0.0, since + min(self._quiet_seconds, interval) - time.monotonic())

    def forget(self, model: str) -> None:
        self._first_seen.pop(model, None)
