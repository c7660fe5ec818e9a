"""What a pass works with: the process's own parts, and the cluster or the files that the resource came from."""

from dataclasses import dataclass, field
from typing import Protocol

from triton_operator.api.secret import Secret
from triton_operator.limits import Limits
from triton_operator.pipeline.executor import Executor
from triton_operator.pipeline.outcome import Outcome
from triton_operator.pipeline.settling import Settling
from triton_operator.repository.volume import Volume
from triton_operator.serving.fleet import Fleet
from triton_operator.sources.access import AccessPolicy


class Surroundings(Protocol):
    def secret(self, name: str) -> Secret:
        """From the resource's own namespace."""

    def claimants(self, model: str) -> list[str]:
        """The resources that ask for this model name, as namespace/name, oldest first."""

    def still_claims(self, owner: str, model: str) -> bool:
        """True also where that cannot be known."""

    def report(self, outcome: Outcome, *, urgent: bool = False) -> None:
        """How things stand while the pass goes on. Called often, from any thread."""

    def event(self, reason: str, message: str, *, warning: bool = False) -> None: ...


@dataclass(frozen=True)
class Runtime:
    volume: Volume
    executor: Executor
    policy: AccessPolicy
    limits: Limits
    fleet: Fleet | None = None
    settling: Settling = field(default_factory=Settling)
    setup: str = ""
    """Other settings that a verdict on a model depends on. Changing them retries what had failed."""
