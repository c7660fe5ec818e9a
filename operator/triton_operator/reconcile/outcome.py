"""What a pass found and did. The status is a function of this."""

from dataclasses import dataclass

from triton_operator.errors import ModelError
from triton_operator.replicas.count import ReplicaCount
from triton_operator.repository.record import Record, Revision
from triton_operator.sources.signatures.keys import Trust

ROLLED_BACK = "RolledBack"
"""The reason of the Event for a change that was withdrawn."""


@dataclass(frozen=True)
class Activity:
    """What a pass is busy with, as the Reconciling condition shows it."""

    reason: str
    message: str
    progress: tuple[int, int] | None = None


@dataclass(frozen=True)
class AwaitingApproval:
    """A candidate that has passed every check, and that spec.approved does not name."""

    id: str
    version: int
    preview: str | None
    """The name under which the replicas serve it meanwhile. None if it had no trial."""
    preview_problem: ModelError | None = None
    """Why some replica does not serve it under that name."""


@dataclass(frozen=True)
class Outcome:
    """The result of a pass, or how things stand while it is still running."""

    published: Revision | None = None
    record: Record | None = None
    """The model's record, for the history in the status."""
    service_url: str | None = None
    """Where clients reach the replicas."""
    deployed: bool = False
    up_to_date: bool = False
    """What is published is what the spec asks for, as far as the source could be seen."""
    safe_to_load: bool = False
    """The published files were checked, and no damage to them remains."""
    replicas: ReplicaCount | None = None
    source_seen: bool = False
    source_error: ModelError | None = None
    trust: Trust | None = None
    """The keys of which one must have signed the source, if that is required and they could be read."""
    error: ModelError | None = None
    activity: Activity | None = None
    candidate_waits: bool = False
    """The candidate is waiting for a replica, and the next pass is to go on with it."""
    awaiting: AwaitingApproval | None = None
    finished: bool = False
    retry_after: float | None = None
    depends_on: frozenset[str] = frozenset()
    """The models whose change should start another pass for this resource."""

    @property
    def problem(self) -> ModelError | None:
        return self.error or (self.replicas and self.replicas.problem) or self.source_error
