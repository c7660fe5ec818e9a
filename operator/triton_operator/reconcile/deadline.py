"""spec.progressDeadline: how long a model may fail for causes that are retried, before it is shown as Stalled."""

from datetime import UTC, datetime

from triton_operator.api import duration
from triton_operator.api.resource import TritonModel

EXCEEDED = "ProgressDeadlineExceeded"


def of(resource: TritonModel) -> str:
    return resource.spec.progress_deadline or "10m"


def started(resource: TritonModel) -> str | None:
    """Gives the time at which the failures began. Each edit gets a deadline of its own."""
    status = resource.status
    return status.retrying_since if status.observed_generation == resource.metadata.generation else None


def seconds_left(resource: TritonModel, since: str) -> float:
    spent = datetime.now(UTC) - datetime.fromisoformat(since)
    return duration.seconds(of(resource)) - spent.total_seconds()
