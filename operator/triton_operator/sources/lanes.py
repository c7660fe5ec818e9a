"""Runs a fetch's tasks in parallel, on its fair share of the process's transfers."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from mmap import MAP_PRIVATE, mmap

from triton_operator.cancellation import Cancellation
from triton_operator.limits import MIB

# Shared by all fetches. Beyond it a fetch still gets one lane, so that none waits behind another.
MAX_LANES = 64
# Shared by the lanes of a fetch: few lanes move large files, and each read costs a turn at the interpreter.
_BUFFER_BYTES = 16 << 20
_POLL_SECONDS = 0.05
# A lane that takes longer to stop is connecting or flushing, and will write nothing more.
_STOP_SECONDS = 0.3

Task = Callable[[memoryview], Iterable["Task"] | None]
"""Gets its lane's buffer, and may return tasks that are to run next."""

_lock = threading.Lock()
_running: list["_Run"] = []


class Abort(Cancellation):
    """A cancellation that also wakes the threads that are reading a reply."""

    def __init__(self) -> None:
        super().__init__()
        self.wakers: set[Callable[[], None]] = set()

    def cancel(self, *, resumable: bool = False) -> None:
        super().cancel(resumable=resumable)
        for wake in self.wakers.copy():
            with suppress(OSError, ValueError, RuntimeError):  # it has just ended
                wake()


def run(tasks: Iterable[Task], width: int, abort: Abort, cancel: Cancellation) -> None:
    """Raises the first failure. The calling thread only watches, so it can always be cancelled.

    `width` is how many lanes the fetch would use if it were alone.
    """
    work = _Run(deque(tasks), width, abort)
    with _lock:
        _running.append(work)
    try:
        while True:
            cancel.check()
            with _lock:
                work.widen()
                if work.failure:
                    raise work.failure
                if not (work.tasks or work.lanes):
                    return
            work.changed.wait(_POLL_SECONDS)
            work.changed.clear()
    except BaseException:
        abort.cancel()
        deadline = time.monotonic() + _STOP_SECONDS
        for lane in work.lanes.copy():
            lane.join(max(0, deadline - time.monotonic()))
        raise
    finally:
        with _lock:
            _running.remove(work)


class _Run:
    def __init__(self, tasks: deque[Task], width: int, abort: Abort) -> None:
        self.tasks = tasks
        self.lanes: set[threading.Thread] = set()
        self.failure: BaseException | None = None
        self.changed = threading.Event()
        self._width = width
        self._abort = abort

    def _share(self) -> int:
        return max(1, self._width // sum(1 for work in _running if work.tasks or work is self))

    def widen(self) -> None:
        free = max(MAX_LANES - sum(len(work.lanes) for work in _running), 0 if self.lanes else 1)
        for _ in range(min(self._share() - len(self.lanes), len(self.tasks), free)):
            lane = threading.Thread(target=self._drive, name="transfer", daemon=True)
            lane.start()
            self.lanes.add(lane)

    def _drive(self) -> None:
        # Mapped pages cost nothing until they are used.
        buffer = memoryview(mmap(-1, min(MIB, _BUFFER_BYTES // self._width), MAP_PRIVATE))
        while task := self._next():
            try:
                following = list(task(buffer) or ())
            except BaseException as failure:
                self.failure = self.failure or failure
                self.changed.set()
            else:
                self.tasks.extendleft(reversed(following))
                if len(following) > 1:
                    self.changed.set()

    def _next(self) -> Task | None:
        with _lock:
            stopped = self.failure or self._abort.cancelled
            if self.tasks and not stopped and len(self.lanes) <= self._share():
                return self.tasks.popleft()
            self.lanes.remove(threading.current_thread())
            if not self.lanes:
                self.changed.set()
            return None
