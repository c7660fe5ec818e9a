"""The ReplicaSet protocol. A pass takes every change through the same steps:

    try_out   one replica of each pool loads the change under a name that no client uses, and evaluates it
    preview   only while the change waits for approval: every replica serves it under that name
    canary    one replica of each pool serves the change under the model's own name, and runs its tests
    publish   the Publisher puts the change on the operator's volume, and commits it to the record
    follow    the other replicas take the change up

A replica that shares the operator's volume can load only what is on it. For such replicas the Publisher therefore
does the canary's load and the others' between its renames and its commit, and `canary` and `follow` have no work.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from triton_operator.api.spec import Check, Spec
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError
from triton_operator.replicas.count import ServingState
from triton_operator.replicas.trials import ChangeToTry
from triton_operator.repository.record import Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.volume import Volume
from triton_operator.rollout.leftovers import sweep
from triton_operator.rollout.publisher import Publisher
from triton_operator.rollout.trial.run import TrialResult
from triton_operator.steplog import StepLog


@dataclass(frozen=True)
class Reachability:
    """What a set of replicas is able to do at present."""

    any_answers: bool
    any_polls: bool


class ReplicaSet(Protocol):
    """The Triton replicas that serve the operator's models.

    Each method's body here is right for a set that has no work in that step. The implementations are NoReplicas,
    DirectReplicas (which share the operator's volume), MirroredReplicas (which have their own), and BothKinds.
    """

    def for_pools(self, pools: Collection[str]) -> "ReplicaSet":
        """Returns the part of this set that serves a model whose spec names these pools."""
        return self

    def known_pools(self) -> frozenset[str] | None:
        """Returns the pools that a spec may name, or None if this set has only the default pool."""
        return None

    def added_pools(self, model: str, old: Revision, new: Revision) -> frozenset[str]:
        """Returns the pools that must serve `new` and do not serve `old`."""
        return frozenset()

    def require_members(self, ensemble: Revision) -> None:
        """Raises DependencyNotReady unless each member of an ensemble is served in all of the ensemble's pools."""
        return

    def reachability(self) -> Reachability | None:
        """Asks the replicas what they can do. Returns None if no Triton is configured."""
        return None

    def try_out(self, change: ChangeToTry) -> list[TrialResult]:
        """Runs the trial in each pool that has not passed it. Raises the refusal, or LoadPending without a result."""
        return []

    def preview(
        self, store: ModelStore, old: Revision | None, target: Revision, cancel: Cancellation
    ) -> list[ModelError]:
        """Has every replica serve the record's candidate, which is `target`, under its trial's name.

        Returns the error of each replica that does not serve it yet. Raises KillsServer if its load kills a server.
        """
        return []

    def canary(self, store: ModelStore, target: Revision, cancel: Cancellation, *, after_trial: bool) -> None:
        """Has one replica of each pool serve the record's candidate, which is `target`. Raises as `try_out` does."""
        return

    def publisher(self, volume: Volume, store: ModelStore, cancel: Cancellation, log: StepLog) -> Publisher:
        """Returns the Publisher for one model on the volume, which minds any replicas that load from that volume."""
        return Publisher(store, volume, None, cancel, log)

    def follow(self, model: str, published: Revision | None, cancel: Cancellation) -> None:
        """Waits a short while for the replicas to take up a revision, or for None, to drop a deleted model."""
        return

    def status(
        self, store: ModelStore, revision: Revision, cancel: Cancellation, *, load: bool
    ) -> ServingState | None:
        """Finds which replicas serve a published revision and pass its tests. None if no Triton is configured.

        With `load`, a replica that lacks the revision, or whose process for it has died, is made to load it first.
        """
        return None

    def restart_dead(self, store: ModelStore, revision: Revision, cancel: Cancellation) -> None:
        """Restarts the dead processes of a published revision that is otherwise left alone. A mirror needs no order."""
        return

    def roll_call(self, pools: Collection[str]) -> ServingState | None:
        """Lists the replicas of these pools without asking them anything, for a model that is not published."""
        return None

    def copy_back(self, store: ModelStore, identity: str, cancel: Cancellation) -> Revision | None:
        """Gets the files of a revision that the operator has lost from a replica that has them on its own volume.

        They are put in `store.originals` under their digests, unverified. Returns None if no replica has them.
        """
        return None

    def sweep(self, volume: Volume) -> None:
        """Clears finished trials and unused networks from the volume, for the models that have no pass running."""
        sweep(volume, None)


class NoReplicas(ReplicaSet):
    """The empty set, for when no Triton is configured. A change is published as soon as it is prepared."""


def why_no_trials(spec: Spec, replicas: ReplicaSet) -> str | None:
    """Returns why no change of this spec can have a trial, or None if it can."""
    if not (reachability := replicas.reachability()):
        return "no Triton is configured"
    if Check.TRIAL in spec.skip_checks:
        return "spec.skipChecks has Trial"
    if reachability.any_polls:
        return "a replica does not run with --model-control-mode=explicit"
    if spec.rollback_to and not reachability.any_answers:
        return "Triton was unreachable during a rollback, whose cause may be what keeps it down"
    return None
