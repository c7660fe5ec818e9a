"""How an edit, a delete or a shutdown stops a pass that is running in another thread."""

import threading


class Cancelled(Exception):
    """The pass was cancelled, and unwinds."""


class Cancellation:
    """A flag that another thread sets, and that long steps check."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self.resumable = False

    def cancel(self, *, resumable: bool = False) -> None:
        """Cancels the work. `resumable` means a shutdown: the next process will resume the work."""
        self.resumable = resumable
        self._event.set()

    @property
    def cancelled(self) -> bool:
        return self._event.is_set()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def sleep(self, seconds: float) -> None:
        if self._event.wait(seconds):
            raise Cancelled
