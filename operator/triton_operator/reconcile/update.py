"""Carries out an Update: prepares the new revision, gives it its trial, and rolls it out or holds it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.prepare import waiting
from triton_operator.prepare.restore import restore
from triton_operator.prepare.run import Prepared, PrepareRequest
from triton_operator.reconcile import actions, approval, ownership, served
from triton_operator.reconcile.entries import entry_for, entry_named
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.evaluating import CannotEvaluate, MissesBound, evaluation_turn
from triton_operator.reconcile.observe import Observation, hold_key, require_members
from triton_operator.reconcile.outcome import Activity, Outcome
from triton_operator.reconcile.retries import POLICIES, SourceState
from triton_operator.reconcile.rolling_out import RollingOut
from triton_operator.reconcile.status import DIGEST_PREFIX
from triton_operator.reconcile.trying import Tried, Trying, plan_rollout
from triton_operator.replicas.base import why_no_trials
from triton_operator.repository import candidates, history, stored_tests
from triton_operator.repository.record import Hold, Record, Revision, spec_digest
from triton_operator.repository.survey import survey
from triton_operator.rollout.compatibility import refuse_breaking_change
from triton_operator.rollout.ensembles import members_below
from triton_operator.triton.errors import pending
from triton_operator.triton.releases import TooOld

_INCOMPLETE = (Reason.DIGEST_MISMATCH, Reason.SIGNATURE_INVALID)
"""The refusals that an upload which is still in progress explains."""


def update(
    resource: TritonModel, env: Environment, seen: Observation, unsettled_seconds: float = 0
) -> Outcome:
    new = None
    try:
        with env.log.timed(
            "prepare", "restore the revision" if resource.spec.rollback_to else "pull and check the model"
        ):
            request = prepare_request(resource, env, seen)
            record, prepared = _prepare(resource, env, seen, request)
            new = prepared.revision
            refuse_breaking_change(record, new, resource.spec)
    except StallingError as error:
        if unsettled_seconds and error.reason in _INCOMPLETE:
            return actions.await_upload(resource, env, seen, unsettled_seconds)
        actions.give_up(resource, env, seen, error, new)
        raise

    def try_and_publish(until_published: ExitStack) -> Outcome:
        tried = _try_out(Trying(resource, env, seen, record.current, until_published), prepared)
        change = plan_rollout(resource, env, seen, record.current, tried.change)
        entry = replace(entry_for(resource, seen, change.target), figures=tried.figures)
        if tried.is_new and not resource.spec.approves(candidates.id_of(change.target)):
            key = hold_key(resource, env, seen, tried.change.revision)
            hold = Hold(tried.change, key, entry, prepared.staged, prepared.generated)
            return approval.begin_waiting(resource, env, seen, change.target, hold)
        RollingOut(resource, env, seen, record, entry).start(change, after_trial=tried.change.after_trial)
        return _published(resource, seen)

    return _concluded(resource, env, seen, new, try_and_publish)


def release(resource: TritonModel, env: Environment, seen: Observation) -> Outcome:
    """Carries out Release: rolls out the candidate that was waiting for approval, as it was proven."""
    assert seen.candidate
    hold = seen.candidate.hold
    assert hold

    def publish(until_published: ExitStack) -> Outcome:
        new = hold.change.revision
        until_published.enter_context(evaluation_turn(resource, env, seen))
        if hold.key != hold_key(resource, env, seen, new):
            raise pending("A model that this change was checked with has just changed")
        record = _record_to_change(resource, env, seen, _on_volume(env, seen), new, generated=hold.generated)
        env.publisher.require_loadable(new)
        change = plan_rollout(resource, env, seen, record.current, hold.change)
        env.publisher.end_trials()
        RollingOut(resource, env, seen, record, hold.entry).start(change, after_trial=hold.change.after_trial)
        return _published(resource, seen)

    return _concluded(resource, env, seen, hold.change.revision, publish)


def _published(resource: TritonModel, seen: Observation) -> Outcome:
    return replace(actions.outcome_of(resource, seen), up_to_date=True, safe_to_load=True)


def _concluded(
    resource: TritonModel,
    env: Environment,
    seen: Observation,
    new: Revision,
    steps: Callable[[ExitStack], Outcome],
) -> Outcome:
    """Runs the steps that follow the preparation of `new`, and turns their error into an outcome."""
    try:
        require_members(env, new)
        with ExitStack() as until_published:
            outcome = steps(until_published)
    except (ModelError, OSError) as error:
        outcome = replace(actions.failed(resource, env, seen, error), candidate_waits=_can_wait(error))
    others = members_below(env.runtime.volume, (*new.members, *new.callees))
    return replace(outcome, depends_on=outcome.depends_on | set(others))


def _can_wait(error: ModelError | OSError) -> bool:
    """Says whether an error is about the replicas or the evaluation's store, so that the prepared change is kept."""
    return isinstance(error, TooOld | CannotEvaluate) or (
        isinstance(error, ModelError)
        and (error.reason is Reason.LOAD_PENDING or POLICIES[error.reason].source is SourceState.UNAVAILABLE)
    )


def _on_volume(env: Environment, seen: Observation) -> Revision | None:
    """Returns the published revision, or describes a directory of the model's name that has no record."""
    store = env.store
    if seen.record or not store.exists():
        return seen.current
    if store.live.is_symlink() or not store.live.is_dir():
        raise ownership.unowned(store)
    return survey(store.live, env.cancel)


def prepare_request(resource: TritonModel, env: Environment, seen: Observation) -> PrepareRequest:
    """Describes, as plain values, the revision that the prepare step is to stage."""
    store, runtime, published = env.store, env.runtime, _on_volume(env, seen)
    return PrepareRequest(
        runtime.volume.root,
        runtime.volume.subpath,
        store.name,
        resource.spec,
        runtime.limits,
        seen.listing,
        published,
        tuple(sorted(seen.drift.damaged)),
        _last_version(resource, published, seen.record),
        seen.source.test_files if seen.source else {},
        for_trial=not why_no_trials(resource.spec, env.replicas),
        python=runtime.python,
        trust=seen.trust,
        lost_packages=() if seen.current else tuple(resource.status.packages or ()),
    )


def _prepare(
    resource: TritonModel, env: Environment, seen: Observation, request: PrepareRequest
) -> tuple[Record, Prepared]:
    """Stages the new revision. Returns it with the record to roll out from, which for an adopted directory is new."""
    status = served.InterimStatus(resource, env, actions.outcome_of(resource, seen))
    with served.kept_loaded(resource, env, seen, status):
        prepared = waiting.take(request, env.cancel) or _stage(resource, env, seen, request, status)
    waiting.keep(request, prepared)
    new = replace(
        prepared.revision,
        spec_digest=spec_digest(resource.spec),
        tests_origin=seen.tests_fingerprint,
        pools=tuple(resource.spec.pools or ()),
        tests=stored_tests.for_revision(env.store, prepared.revision.tests_to_pass(resource.spec)),
    )
    record = _record_to_change(resource, env, seen, request.published, new, generated=prepared.generated)
    return record, replace(prepared, revision=new)


def _record_to_change(
    resource: TritonModel,
    env: Environment,
    seen: Observation,
    unrecorded: Revision | None,
    new: Revision,
    *,
    generated: bool,
) -> Record:
    """Returns the model's record, or makes one for a first version or for the directory `unrecorded`."""
    if seen.record:
        return seen.record
    stored = env.store.read()
    if unrecorded and not resource.metadata.adopts:
        unrecorded = ownership.recognise(unrecorded, new, env.store, generated=generated)
    refusals = stored.history if stored and stored.owner == resource.metadata.owner else ()
    return Record(
        resource.metadata.owner, unrecorded, history=refusals, requested_at=resource.metadata.requested_at
    )


def _stage(
    resource: TritonModel,
    env: Environment,
    seen: Observation,
    request: PrepareRequest,
    status: served.InterimStatus,
) -> Prepared:
    if resource.spec.rollback_to and seen.record and seen.current:
        status.show(Activity("Restoring", f"Restoring revision {resource.spec.rollback_to}."))
        env.runtime.executor.release(env.store)
        wanted = history.contents(seen.record)[entry_named(resource, seen).content or ""]
        try:
            return restore(env.store, wanted, seen.current, seen.drift.damaged, env.cancel)
        except StallingError:
            # After an alias was moved back, the source has the files that the volume lost.
            if not seen.listing:
                raise
    status.show(Activity("Preparing", "Pulling and checking the model."))
    return env.runtime.executor.prepare(
        request,
        seen.source.access if seen.source else None,
        lambda done, total: status.show(_transfer_activity(done, total)),
        lambda message: status.show(Activity("Preparing", message)),
        env.cancel,
    )


def _try_out(trying: Trying, prepared: Prepared) -> Tried:
    try:
        return trying.run(prepared)
    except StallingError as error:
        if not _can_wait(error):
            figures = error.report.figures if isinstance(error, MissesBound) else ()
            actions.give_up(trying.resource, trying.env, trying.seen, error, prepared.revision, figures)
        raise


def _transfer_activity(done: int, total: int) -> Activity:
    if done < total:
        return Activity("Pulling", "Pulling the model.", (done, total))
    return Activity("Inspecting", "Checking the model.")


def _last_version(
    resource: TritonModel, published: Revision | None, record: Record | None
) -> tuple[int, str] | None:
    """Returns the highest version number used so far, and its digest. After a wipe, only the status knows them."""
    if record and record.rolled_back and published and record.rolled_back[0] > published.highest:
        return record.rolled_back
    if published and published.versions:
        return published.highest, published.versions[published.highest].digest
    status = resource.status
    if status.version and status.digest:
        return status.version, status.digest.removeprefix(DIGEST_PREFIX)
    return None
