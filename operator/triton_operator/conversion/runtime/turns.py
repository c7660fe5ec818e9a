"""Answers large requests in the background, so that none of them holds other requests up."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any


class RequestCancelled(Exception):
    """The client no longer waits for the answer."""

    def __str__(self) -> str:
        return "the client cancelled the request"


@dataclass(frozen=True)
class Job:
    """One large request."""

    steps: Generator[None, None, Any]
    """Yields after each run of the network, and returns the answer."""
    is_cancelled: Callable[[], bool]
    send: Callable[[Any], None]
    """Is called once, with the answer or an exception."""


class Turns:
    """A thread that gives each job one step in turn. So the network's queue has at most one run of theirs."""

    def __init__(self) -> None:
        self._jobs: queue.Queue[Job] = queue.Queue()
        self._working = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, job: Job) -> None:
        with self._working:
            self._jobs.put(job)
            if not self._thread:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()

    def finish(self) -> None:
        """Waits until every job has been answered."""
        self._jobs.join()

    def _work(self) -> None:
        while True:
            with self._working:
                if self._jobs.empty():
                    self._thread = None
                    return
            # Triton cannot unload the model while anything refers to a job, so no variable here does.
            self._step(self._jobs.get())
            self._jobs.task_done()

    def _step(self, job: Job) -> None:
        try:
            if job.is_cancelled():
                raise RequestCancelled
            next(job.steps)
        except StopIteration as end:
            answer = end.value
        except Exception as error:
            answer = error.with_traceback(None)
        else:
            self._jobs.put(job)
            return
        with suppress(Exception):  # a response that cannot be sent must not end the other jobs
            job.send(answer)
