"""Holds what tells when an upload to a prefix has ended: the times to wait, and how long a listing has not changed."""

_MIN_AGE_SECONDS = 5.0


class Debounce:
    """Remembers, for each model whose source has changed, its latest listing and when that was first seen."""

    def __init__(self, settle_time: float = 0, *, watches: bool = True) -> None:
        """A process that `watches` finds changes that nobody has asked it for, and gives those the whole time."""
        self.quiet_seconds = settle_time if watches else 0
        self.min_age = min(settle_time, _MIN_AGE_SECONDS)
        self._first_seen: dict[str, tuple[str | None, float]] = {}

    def unchanged_since(self, model: str, fingerprint: str | None) -> float | None:
        """Gives the time at which this listing was first noted, or None if it is new."""
        noted, since = self._first_seen.get(model, (None, None))
        return since if noted == fingerprint else None

    def note(self, model: str, fingerprint: str | None, now: float) -> None:
        if self.unchanged_since(model, fingerprint) is None:
            self._first_seen[model] = (fingerprint, now)

    def forget(self, model: str) -> None:
        self._first_seen.pop(model, None)
