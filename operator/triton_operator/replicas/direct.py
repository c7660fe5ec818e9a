"""The replicas that load from this process's own volume, and that this process calls directly."""

from collections.abc import Collection

from triton_operator.api.spec import DEFAULT_POOL
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError
from triton_operator.replicas.base import Reachability, ReplicaSet
from triton_operator.replicas.count import ServingState
from triton_operator.replicas.trials import ChangeToTry
from triton_operator.repository.record import Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.volume import Volume
from triton_operator.rollout.leftovers import sweep
from triton_operator.rollout.publisher import Publisher, expectation
from triton_operator.rollout.trial.preview import load_preview
from triton_operator.rollout.trial.run import Evaluations, Trial, TrialResult
from triton_operator.steplog import StepLog
from triton_operator.triton.fleet import Fleet
from triton_operator.triton.state import ReplicaState

# Stands for these replicas among the pools of a candidate. They belong to the default pool, but so may mirrors with
# another image, which need a trial of their own.
_SHARED_VOLUME = "shared volume"


class DirectReplicas(ReplicaSet):
    """The replicas that this process calls itself: those on the operator's volume, or the Triton beside a mirror."""

    def __init__(self, volume: Volume, fleet: Fleet) -> None:
        self._volume, self.fleet = volume, fleet

    def reachability(self) -> Reachability:
        return Reachability(self.fleet.answers(), bool(self.fleet.polls()))

    def try_out(self, change: ChangeToTry) -> list[TrialResult]:
        plan = change.plan_for(DEFAULT_POOL)

        def run() -> TrialResult:
            evaluations = Evaluations(change.evaluations, change.old, change.show_progress)
            trial = Trial(
                change.store, self.fleet, change.spec, change.target, plan, evaluations, change.cancel
            )
            return trial.run(change.old, change.exchanges, list(change.parents))

        return [change.result_in(_SHARED_VOLUME, run)] if plan.versions else []

    def preview(
        self, store: ModelStore, old: Revision | None, target: Revision, cancel: Cancellation
    ) -> list[ModelError]:
        return load_preview(store, self.fleet, old, target, cancel)

    def publisher(self, volume: Volume, store: ModelStore, cancel: Cancellation, log: StepLog) -> Publisher:
        return Publisher(store, volume, self.fleet, cancel, log)

    def status(
        self, store: ModelStore, revision: Revision, cancel: Cancellation, *, load: bool
    ) -> ServingState:
        states = self.fleet.check(expectation(self._volume, store, revision), cancel, load=load)
        return ServingState(states, self.fleet.service_url)

    def restart_dead(self, store: ModelStore, revision: Revision, cancel: Cancellation) -> None:
        self.fleet.restart_dead(expectation(self._volume, store, revision), cancel)

    def roll_call(self, pools: Collection[str]) -> ServingState:
        states = tuple(ReplicaState(each.url, each.pod) for each in self.fleet.replicas)
        return ServingState(states, self.fleet.service_url)

    def sweep(self, volume: Volume) -> None:
        sweep(volume, self.fleet)
