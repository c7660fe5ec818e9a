"""The middle of an Update: gives the change its trial and its evaluation, where it can have them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import reduce

from triton_operator.api.resource import TritonModel
from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.inspection.exchanges import Exchanges, read_exchanges
from triton_operator.modelconfig import lenient_parse, signature_of
from triton_operator.modelconfig.devices import is_on_cpu
from triton_operator.prepare import placement
from triton_operator.prepare.run import Prepared
from triton_operator.reconcile import actions, served
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.evaluating import Evaluating, MissesBound, evaluation_turn
from triton_operator.reconcile.example_inputs import with_example
from triton_operator.reconcile.observe import Observation, evaluation_key
from triton_operator.replicas.base import why_no_trials
from triton_operator.replicas.trials import ChangeToTry
from triton_operator.repository import candidates
from triton_operator.repository.evaluation_report import Figure
from triton_operator.repository.record import ProvenChange, Revision
from triton_operator.rollout.attempts import KillsServer
from triton_operator.rollout.ensembles import ParentEnsemble, protect_ensembles, tested_users
from triton_operator.rollout.evaluation.task import EvaluationTask
from triton_operator.rollout.order import Change, ControlMode, plan_change, serving_only
from triton_operator.rollout.trial.run import TrialResult
from triton_operator.rollout.trial_plan import TrialPlan, plan_trial
from triton_operator.rollout.warmup import keeping_warmup, with_warmup
from triton_operator.triton.errors import pending
from triton_operator.triton.loading import DROP_OLDER


@dataclass(frozen=True)
class Tried:
    """A change that has passed its trial and its evaluation, or needs neither."""

    change: ProvenChange
    is_new: bool
    """Clients have not met this content before, and it is no rollback. Only such a change needs approval."""
    figures: tuple[Figure, ...] = ()


def plan_rollout(
    resource: TritonModel, env: Environment, seen: Observation, old: Revision | None, proven: ProvenChange
) -> Change:
    """Orders the steps of a change. Raises if it would unload an ensemble."""
    damaged, retain, mode = seen.drift.damaged, resource.spec.versions_kept, env.publisher.control_mode()
    unfit = [*proven.unfit, *seen.untrusted_versions(old)]
    change = plan_change(old, proven.revision, damaged, retain, mode, proven=proven.after_trial, unfit=unfit)
    protect_ensembles(env.runtime.volume, env.control_plane.still_claims, env.store.name, change.target)
    return change


@dataclass(frozen=True)
class Trying:
    """Decides what the trial of a prepared revision loads, has the replicas run it, and acts on the result."""

    resource: TritonModel
    env: Environment
    seen: Observation
    old: Revision | None
    until_published: ExitStack
    """The caller closes this once the change is published, held or given up."""

    def run(self, prepared: Prepared) -> Tried:
        """Returns the change to roll out. Raises if it fails its trial or misses a bound of an evaluation.

        A trace that was rewritten to follow its device, and then fails to load or to answer, has a second trial on the
        CPU.
        """
        if not (pinned := prepared.may_pin and placement.on_cpu(prepared.revision)):
            return self._run(prepared)
        new = prepared.revision
        if note := placement.note_on_older_versions(self.old, new, self._plan_trial(new)[0]):
            return self._run(replace(prepared, revision=replace(pinned, notes=(*pinned.notes, note))))
        waiting = candidates.read(self.env.store)
        if waiting and is_on_cpu(lenient_parse(waiting.revision.config)):  # an earlier pass has got that far
            return self._run(replace(prepared, revision=placement.as_failed(pinned, waiting.revision.notes)))
        try:
            return self._run(prepared)
        except StallingError as error:
            # The warm-up is the first request, so most faults on a GPU fail the load.
            may_be_the_device = error.reason in (Reason.LOAD_FAILED, Reason.TRIAL_FAILED, Reason.TEST_FAILED)
            if not may_be_the_device or isinstance(error, KillsServer):
                raise
            notes = (*pinned.notes, placement.note_after(error))
        self.until_published.close()
        return self._run(replace(prepared, revision=placement.as_failed(pinned, notes)))

    def _run(self, prepared: Prepared) -> Tried:
        env, old = self.env, self.old
        new = with_example(prepared.revision, self.resource.spec, env.store)
        env.publisher.require_loadable(new)
        added_pools = env.replicas.added_pools(env.store.name, old, new) if old else frozenset()
        same = keeping_warmup(new, old) if old and self._may_warm_up(new) else new
        # Whether the replicas that serve the model now are given nothing that they have not loaded already.
        unchanged = bool(old and old.versions and not self._plan_trial(same)[1].versions)
        new = replace(same, evaluated=old.evaluated) if old and unchanged else new
        if old and unchanged and not added_pools:
            env.publisher.end_trials()
            return Tried(ProvenChange(replace(new, trial=old.trial, answered=old.answered), True), False)

        is_new = not (unchanged or self.resource.spec.rollback_to or self._is_repair(new))
        if is_new:
            self.until_published.enter_context(evaluation_turn(self.resource, env, self.seen))
        target, plan = self._plan_trial(new)
        evaluating = Evaluating(self.resource, env, self.seen, old, target)
        # Like the model's own tests, an ensemble's tests were written for what a rollback takes away.
        still_claims, rolls_back = env.control_plane.still_claims, self.resource.spec.rollback_to
        parents = [] if rolls_back else tested_users(env.runtime.volume, still_claims, env.store.name)
        # A model's own evaluation is of the version that a request reaches if it names none.
        own_task = evaluating.own_task() if is_new and target.number in plan.versions else []
        tasks = [*own_task, *evaluating.ensembles_tasks(parents)] if is_new else []
        evaluating.require_trial(tasks)
        if own_task:
            evaluating.require_predecessor()
        if excuse := why_no_trials(self.resource.spec, env.replicas):
            env.publisher.end_trials()
            untried = replace(new, trial=f"Published without a trial, because {excuse}.")
            return Tried(ProvenChange(untried, unchanged), is_new)

        exchanges = read_exchanges(env.store.exchanges)
        if unchanged or not self._may_warm_up(new):
            exchanges = Exchanges(exchanges.requests)
        warmed = with_warmup(new, exchanges.zeros) if exchanges.zeros else new
        result = self._try_on_replicas(warmed, added_pools, exchanges, parents, tasks)
        if not result:
            if not unchanged:
                raise pending("No replica of the model's pools is left to try the change")
            # The only pools that were added are ones that the spec does not name, and they have no replica.
            return Tried(ProvenChange(new, True), False)
        new = warmed if result.takes_zeros else new
        if own_task:
            new = replace(new, evaluated=evaluation_key(self.resource, env, self.seen.data, new))
        proven = self._after(result, new, prepared.own_policy)
        if not tasks:
            return Tried(proven, is_new)
        if not (report := evaluating.conclude(tasks, result.measurements)).passed:
            raise MissesBound(report)
        return Tried(proven, is_new, report.figures)

    def _is_repair(self, new: Revision) -> bool:
        """Says whether the same files and spec are published, or were until the volume was wiped."""
        if self.old:
            return candidates.id_of(new) == candidates.id_of(self.old)
        return any(each.id == candidates.id_of(new) for each in self.resource.status.last_published())

    def _try_on_replicas(
        self,
        new: Revision,
        added_pools: frozenset[str],
        exchanges: Exchanges,
        parents: Sequence[ParentEnsemble],
        evaluations: Sequence[EvaluationTask],
    ) -> TrialResult | None:
        resource, env = self.resource, self.env
        target, plan = self._plan_trial(new)
        protect_ensembles(env.runtime.volume, env.control_plane.still_claims, env.store.name, target)
        message = f"Trying version {new.number} under a name that no client uses."
        status = actions.show(resource, env, self.seen, "Trying", message)
        with (
            env.log.timed("trial", f"load and ask {list(plan.versions or target.served)}"),
            served.kept_loaded(resource, env, self.seen, status),
        ):
            change = ChangeToTry(
                env.store,
                resource.metadata.owner,
                resource.spec,
                self.old,
                target,
                plan,
                added_pools,
                exchanges,
                parents,
                evaluations,
                status.show_evaluation,
                env.cancel,
            )
            results = env.replicas.try_out(change)
        return reduce(TrialResult.together_with, results) if results else None

    def _may_warm_up(self, new: Revision) -> bool:
        """Says whether we may add a warm-up to the config.

        We may not if the user configured one, or if Triton will complete the config, since we then do not know whether
        it has a batch axis.
        """
        config = lenient_parse(new.config)
        chosen = config.model_warmup or "modelWarmup" in (self.resource.spec.config or {})
        return signature_of(config).is_known and not chosen

    def _plan_trial(self, new: Revision) -> tuple[Revision, TrialPlan]:
        damaged, retain = self.seen.drift.damaged, self.resource.spec.versions_kept
        unfit = self.seen.untrusted_versions(self.old)
        target = plan_change(
            self.old, new, damaged, retain, ControlMode.EXPLICIT, proven=True, unfit=unfit
        ).target
        return target, plan_trial(self.old, target, damaged)

    def _after(self, result: TrialResult, new: Revision, own_policy: bool) -> ProvenChange:
        """Decides what is rolled out after a trial in which the newest version passed.

        Older versions that failed are dropped, provided that a new version takes over from them and that no ensemble
        pins them. Otherwise the change is refused.
        """
        new = replace(new, trial=result.note, answered=result.answered)
        if not result.unfit:
            return ProvenChange(new, True)
        error, old = result.unfit[max(result.unfit)], self.old
        fate = "was removed"
        if in_source := result.unfit.keys() & new.versions.keys():
            # Plain Triton would not have served them, and no client has come to rely on them.
            if not own_policy or (old and in_source & old.served):
                raise StallingError(error.reason, f"{error}{DROP_OLDER}")
            new, fate = (
                replace(new, config=serving_only(new.config, sorted(new.served - in_source))),
                "is not served",
            )
        elif old and str(new.number) not in old.lacks(new):
            raise StallingError(error.reason, f"{error}{DROP_OLDER}")
        dropped = f"Version {', '.join(map(str, sorted(result.unfit)))} fails under this config, and {fate}."
        proven = ProvenChange(replace(new, trial=f"{result.note} {dropped}"), True, tuple(result.unfit))
        try:
            plan_rollout(self.resource, self.env, self.seen, old, proven)
        except TransientError as pinned:
            raise StallingError(error.reason, f"{error} {pinned}") from None
        return proven
