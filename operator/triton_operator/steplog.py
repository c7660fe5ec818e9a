"""Logs what a pass decides and does, a line a step."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from triton_operator.errors import ModelError

logger = logging.getLogger(__name__)

PassStep = Literal["observe", "plan", "prepare", "trial", "rollout", "status"]


@dataclass(frozen=True)
class StepLog:
    """Writes the log lines of one resource's passes."""

    resource: str

    def write(
        self, step: PassStep, message: str, seconds: float, *, idle: bool = False, **fields: str
    ) -> None:
        """Logs one step. If the pass is `idle`, which means that it found nothing new, the level is debug."""
        extra = {"resource": self.resource, "step": step, "seconds": round(seconds, 3), **fields}
        level = logging.DEBUG if idle else logging.INFO
        logger.log(level, "%s: %s: %s (%.3f s)", self.resource, step, message, seconds, extra=extra)

    @contextmanager
    def timed(self, step: PassStep, work: str) -> Iterator[None]:
        """Logs a piece of work when it ends, with how it ended."""
        started, ending = time.monotonic(), "done"
        try:
            yield
        except BaseException as error:
            ending = error.reason if isinstance(error, ModelError) else type(error).__name__
            raise
        finally:
            self.write(step, f"{work}: {ending}", time.monotonic() - started)
