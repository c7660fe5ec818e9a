"""The operator's part of an evaluation: it says what a trial is to measure, and judges and records the result."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from triton_operator.api.resource import TritonModel
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.inspection.exchanges import Exchanges
from triton_operator.reconcile import actions, evaluation_data, served
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.observe import Observation, evaluation_key
from triton_operator.reconcile.outcome import Activity, Outcome
from triton_operator.reconcile.retries import POLICIES, SOON_SECONDS, SourceState
from triton_operator.replicas.base import why_no_trials
from triton_operator.replicas.trials import ChangeToTry
from triton_operator.repository import candidates, evaluation_files
from triton_operator.repository.evaluation_files import StoredEvaluation
from triton_operator.repository.evaluation_report import EvaluationReport, Measurement
from triton_operator.repository.record import Record, Revision
from triton_operator.rollout.ensembles import ParentEnsemble, ensembles_above, published_revision
from triton_operator.rollout.evaluation.subjects import subject_of
from triton_operator.rollout.evaluation.task import EvaluationTask
from triton_operator.rollout.evaluation.verdict import judge
from triton_operator.rollout.trial_plan import plan_trial

_DO_WITHOUT = "require only min and max of a metric other than Agreement for this change"


class CannotEvaluate(StallingError):
    """No replica can evaluate a change at present. That says nothing about the change, which waits."""

    def __init__(self, message: str) -> None:
        super().__init__(Reason.EVALUATION_FAILED, message)


class MissesBound(StallingError):
    """A change is refused for the figures in `report`."""

    def __init__(self, report: EvaluationReport) -> None:
        super().__init__(Reason.EVALUATION_FAILED, report.describe())
        self.report = report


@contextmanager
def evaluation_turn(resource: TritonModel, env: Environment, seen: Observation) -> Iterator[None]:
    """Keeps other passes from using the evaluations that a change to this model must pass.

    An ensemble's evaluation serves all its members. Two of them must not write its answers at once, and the second
    must be measured together with what the first has published.
    """
    volume = env.runtime.volume
    above = ensembles_above(volume, env.store.name)
    names = [name for name in above if evaluation_files.load(volume.store(name))]
    names += [env.store.name] if resource.spec.evaluation else []
    with ExitStack() as turns:
        for name in sorted(names):
            with served.kept_loaded(resource, env, seen):
                turns.enter_context(volume.exclusive(f"{name}/evaluation", env.cancel))
        yield


@dataclass(frozen=True)
class Evaluating:
    """The evaluations of `target`, which is a change to `old`, or with no `old`, a first or the published revision."""

    resource: TritonModel
    env: Environment
    seen: Observation
    old: Revision | None
    target: Revision

    def own_task(self) -> list[EvaluationTask]:
        """Pulls the data of spec.evaluation, if there is one, and returns the task for it."""
        env, store, old = self.env, self.env.store, self.old
        if not (settings := self.resource.spec.evaluation):
            return []
        stored = evaluation_data.pull(env, settings, self.seen.data, self.target)
        assert stored.data
        change = subject_of(env.runtime.volume, store, self.target, {}, store.staged, store.live)
        before = subject_of(env.runtime.volume, store, old, {}, store.live) if old and old.versions else None
        return [EvaluationTask(store.name, stored.settings, stored.data, change, before)]

    def ensembles_tasks(self, parents: Sequence[ParentEnsemble]) -> list[EvaluationTask]:
        """Returns a task for each ensemble that has an evaluation, and whose answers the change can alter."""
        volume, tasks = self.env.runtime.volume, []
        for parent in parents:
            store, revision = volume.store(parent.name), published_revision(volume, parent.name)
            stored: StoredEvaluation | None = evaluation_files.load(store)
            if stored and stored.data and revision:
                change, before = (
                    subject_of(volume, store, revision, members, store.live)
                    for members in ({self.env.store.name: self.target}, {})
                )
                if change != before:
                    tasks.append(EvaluationTask(parent.name, stored.settings, stored.data, change, before))
        return tasks

    def require_trial(self, tasks: Sequence[EvaluationTask]) -> None:
        """Raises if there is something to evaluate and no trial to do it in."""
        if tasks and (excuse := why_no_trials(self.resource.spec, self.env.replicas)):
            whose = "" if tasks[0].model == self.env.store.name else f" of the ensemble {tasks[0].model!r}"
            raise CannotEvaluate(
                f"The spec.evaluation{whose} runs in a trial on Triton, and there is none because {excuse}. "
                "Change that, or remove the evaluation."
            )

    def require_predecessor(self) -> None:
        """Raises if the model's own bounds compare the change with a version that the volume has lost.

        Otherwise a wipe would let in the very upload that those bounds have refused.
        """
        settings = self.resource.spec.evaluation
        lost = [] if self.old else self.resource.status.last_published()
        if lost and settings and settings.needs_served_version:
            raise CannotEvaluate(
                f"The volume has lost version {lost[0].version}, with which spec.evaluation compares this change. "
                f"Put that version's files and spec back, or {_DO_WITHOUT}."
            )

    def conclude(self, tasks: Sequence[EvaluationTask], measured: Sequence[Measurement]) -> EvaluationReport:
        """Judges the measurements, and records the result."""
        figures, compared, rows = [], False, None
        for task in tasks:
            own, found = (
                task.model == self.env.store.name,
                [each for each in measured if each.model == task.model],
            )
            met_served = any(each.served is not None for each in found)
            if not found or (task.served and task.settings.needs_served_version and not met_served):
                candidates.forget_trials(self.env.store)
                raise CannotEvaluate(
                    f"No replica that tried this change could compare {task.model!r} with the served version. If the "
                    "model is moving to other pools, move it first and change it afterwards. If that version "
                    f"can no longer be loaded, {_DO_WITHOUT}. This is retried."
                )
            figures += judge(task.settings, found, None if own else task.model)
            compared, rows = compared or met_served, rows or found[0].rows
        old = self.old.number if self.old and compared else None
        return self.record(EvaluationReport(self.target.number, old, rows, tuple(figures)))

    def record(self, report: EvaluationReport) -> EvaluationReport:
        record = self.env.store.read() or Record(self.resource.metadata.owner)
        if record.evaluation != report:
            self.env.store.write(replace(record, evaluation=report))
            if report.passed:
                self.env.control_plane.event("Evaluated", report.describe())
        return report


def evaluate_published(resource: TritonModel, env: Environment, seen: Observation) -> Outcome:
    """Carries out Evaluate: measures the published revision in a trial, and reports the result. It stays Ready."""
    current, settings = seen.current, resource.spec.evaluation
    assert current
    assert settings
    outcome = replace(actions.outcome_of(resource, seen), up_to_date=True)
    evaluating = Evaluating(resource, env, seen, None, current)
    try:
        with evaluation_turn(resource, env, seen):
            report = _measure_published(evaluating, outcome)
    except ModelError as error:
        if POLICIES[error.reason].source is SourceState.UNAVAILABLE:
            return replace(_tidy_up(resource, env, seen), source_error=error)
        if not isinstance(error, StallingError):
            # The next pass must find a slow load again, and the count of the servers that this trial has killed.
            return replace(outcome, retry_after=SOON_SECONDS, candidate_waits=True)
        report = EvaluationReport(current.number, problem=error.message)
        is_news = not seen.record or seen.record.evaluation != report
        evaluating.record(report)
        if isinstance(error, CannotEvaluate):
            if is_news:
                env.control_plane.event(error.reason, error.message, warning=True)
            return _tidy_up(resource, env, seen)
    if not report.passed:
        env.control_plane.event(
            Reason.EVALUATION_FAILED, f"{report.describe()} It is still served.", warning=True
        )
    if (record := env.store.read()) and record.current:
        evaluated = replace(record.current, evaluated=evaluation_key(resource, env, seen.data, current))
        env.store.write(replace(record, current=evaluated))
    return _tidy_up(resource, env, seen)


def _tidy_up(resource: TritonModel, env: Environment, seen: Observation) -> Outcome:
    actions.drop_candidate(env)
    actions.discard_staging(env)
    return actions.tidy_up(resource, env, seen)


def _measure_published(evaluating: Evaluating, outcome: Outcome) -> EvaluationReport:
    resource, env, current = evaluating.resource, evaluating.env, evaluating.target
    status = served.InterimStatus(resource, env, outcome)
    status.show(Activity("Evaluating", f"Evaluating version {current.number}, which goes on serving."))
    with (
        env.log.timed("trial", "evaluate what is served"),
        served.kept_loaded(resource, env, evaluating.seen, status),
    ):
        tasks = evaluating.own_task()
        evaluating.require_trial(tasks)
        env.store.staging.mkdir(exist_ok=True)
        env.store.prepared.touch()  # or the sweep would end a trial that has no result yet
        change = ChangeToTry(
            env.store,
            resource.metadata.owner,
            resource.spec,
            None,
            current,
            replace(plan_trial(current, current, frozenset()), versions=(current.number,)),
            frozenset(),
            Exchanges(),
            (),
            tasks,
            status.show_evaluation,
            env.cancel,
        )
        results = env.replicas.try_out(change)
    return evaluating.conclude(tasks, [each for result in results for each in result.measurements])
