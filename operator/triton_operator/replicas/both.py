"""Replicas on the shared volume and mirrors at the same time, as while a release switches from one to the other."""

from collections.abc import Callable, Collection

from triton_operator.api.spec import DEFAULT_POOL
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError
from triton_operator.replicas.base import Reachability, ReplicaSet
from triton_operator.replicas.count import ServingState
from triton_operator.replicas.direct import DirectReplicas
from triton_operator.replicas.trials import ChangeToTry
from triton_operator.repository.record import Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.volume import Volume
from triton_operator.rollout.publisher import Publisher
from triton_operator.rollout.trial.run import TrialResult
from triton_operator.steplog import StepLog


class BothKinds(ReplicaSet):
    """Takes each step on both kinds of replica. Those on the shared volume count as part of the default pool."""

    def __init__(self, direct: DirectReplicas, mirrored: Callable[[frozenset[str]], ReplicaSet]) -> None:
        """`mirrored` makes the set of mirrors, given the pools that have other replicas and so need no mirror."""
        self._direct = direct
        self._mirrored, self._mirrored_alone = mirrored(frozenset([DEFAULT_POOL])), mirrored(frozenset())

    def for_pools(self, pools: Collection[str]) -> ReplicaSet:
        shares = self._direct.fleet.replicas and DEFAULT_POOL in (pools or [DEFAULT_POOL])
        return self if shares else self._mirrored_alone

    def known_pools(self) -> frozenset[str] | None:
        return self._mirrored.known_pools()

    def added_pools(self, model: str, old: Revision, new: Revision) -> frozenset[str]:
        return self._mirrored.added_pools(model, old, new)

    def require_members(self, ensemble: Revision) -> None:
        self._mirrored.require_members(ensemble)

    def reachability(self) -> Reachability:
        parts = [each for each in (self._direct.reachability(), self._mirrored.reachability()) if each]
        return Reachability(any(each.any_answers for each in parts), any(each.any_polls for each in parts))

    def try_out(self, change: ChangeToTry) -> list[TrialResult]:
        return [*self._mirrored.try_out(change), *self._direct.try_out(change)]

    def preview(
        self, store: ModelStore, old: Revision | None, target: Revision, cancel: Cancellation
    ) -> list[ModelError]:
        return [
            error
            for each in (self._mirrored, self._direct)
            for error in each.preview(store, old, target, cancel)
        ]

    def canary(self, store: ModelStore, target: Revision, cancel: Cancellation, *, after_trial: bool) -> None:
        self._mirrored.canary(store, target, cancel, after_trial=after_trial)

    def publisher(self, volume: Volume, store: ModelStore, cancel: Cancellation, log: StepLog) -> Publisher:
        return self._direct.publisher(volume, store, cancel, log)

    def follow(self, model: str, published: Revision | None, cancel: Cancellation) -> None:
        self._mirrored.follow(model, published, cancel)

    def status(
        self, store: ModelStore, revision: Revision, cancel: Cancellation, *, load: bool
    ) -> ServingState:
        return _joined(
            *(each.status(store, revision, cancel, load=load) for each in (self._mirrored, self._direct))
        )

    def restart_dead(self, store: ModelStore, revision: Revision, cancel: Cancellation) -> None:
        self._direct.restart_dead(store, revision, cancel)

    def roll_call(self, pools: Collection[str]) -> ServingState:
        return _joined(self._mirrored.roll_call(pools), self._direct.roll_call(pools))

    def copy_back(self, store: ModelStore, identity: str, cancel: Cancellation) -> Revision | None:
        return self._mirrored.copy_back(store, identity, cancel)

    def sweep(self, volume: Volume) -> None:
        self._direct.sweep(volume)


def _joined(*states: ServingState | None) -> ServingState:
    parts = [state for state in states if state]
    return ServingState(
        tuple(replica for part in parts for replica in part.replicas),
        next((part.url for part in parts if part.url), None),
        frozenset().union(*(part.idle_pools for part in parts)),
    )
