"""What a pass works with, apart from its resource."""

import threading
from dataclasses import dataclass, field
from typing import Protocol, Self

from triton_operator.api.resource import TritonModel
from triton_operator.api.secret import Secret
from triton_operator.cancellation import Cancellation
from triton_operator.limits import Limits
from triton_operator.prepare.executor import Executor
from triton_operator.prepare.packages.target import TritonPython
from triton_operator.reconcile.debounce import Debounce
from triton_operator.reconcile.outcome import Outcome
from triton_operator.replicas.base import NoReplicas, ReplicaSet
from triton_operator.repository.store import ModelStore
from triton_operator.repository.volume import Volume
from triton_operator.rollout.publisher import Publisher
from triton_operator.sources.access import AccessPolicy
from triton_operator.sources.saved_listings import SavedListings
from triton_operator.steplog import StepLog


class ControlPlane(Protocol):
    """Where the resource came from: a cluster for `run`, and files for `sync`."""

    def secret(self, name: str) -> Secret:
        """Reads a Secret from the resource's own namespace."""

    def claimants(self, model: str) -> list[str]:
        """Lists the resources that ask for this model name, as namespace/name, oldest first."""

    def still_claims(self, owner: str, model: str) -> bool:
        """Says whether the resource `owner` still asks for the model name. If that cannot be known, it says yes."""

    def report(self, outcome: Outcome, *, urgent: bool = False) -> None:
        """Shows how things stand while the pass goes on. Called often, from any thread."""

    def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        """Records an Event on the resource."""


@dataclass(frozen=True)
class Runtime:
    """What all passes of a process share."""

    volume: Volume
    executor: Executor
    policy: AccessPolicy
    limits: Limits
    replicas: ReplicaSet = field(default_factory=NoReplicas)
    debounce: Debounce = field(default_factory=Debounce)
    setup: str = ""
    """The other settings that a refusal may depend on. When they change, refused models are tried again."""
    reproof_turn: threading.Semaphore = field(default_factory=threading.Semaphore)
    """Held by the one pass that is proving an earlier release's conversion again."""
    adopt_across_namespaces: bool = True
    """Whether a resource may take over a directory whose last owner was in another namespace."""
    python: TritonPython = field(default_factory=TritonPython)


@dataclass(frozen=True)
class Environment:
    """The runtime, and the parts of it that belong to one pass over one model."""

    runtime: Runtime
    control_plane: ControlPlane
    cancel: Cancellation
    store: ModelStore
    replicas: ReplicaSet
    """The replicas that serve this model."""
    publisher: Publisher
    log: StepLog

    def saved_listings(self, resource: TritonModel) -> SavedListings:
        return SavedListings(self.store.listings, resource.metadata.owner, resource.reconcile_requested)

    @classmethod
    def of(
        cls, resource: TritonModel, runtime: Runtime, control_plane: ControlPlane, cancel: Cancellation
    ) -> Self:
        store, log = runtime.volume.store(resource.model_name), StepLog(resource.metadata.owner)
        replicas = runtime.replicas.for_pools(resource.spec.pools or ())
        publisher = replicas.publisher(runtime.volume, store, cancel, log)
        return cls(runtime, control_plane, cancel, store, replicas, publisher, log)
