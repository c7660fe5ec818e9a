"""Carries out an Update: prepares the new revision, checks that it may replace the old, and rolls it out."""

from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.errors import ModelError, StallingError
from triton_operator.prepare.run import PrepareRequest
from triton_operator.reconcile import actions, ownership, replicas
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.observe import Observation
from triton_operator.reconcile.outcome import Activity, Outcome
from triton_operator.reconcile.status import DIGEST_PREFIX
from triton_operator.repository.record import Record, Revision, spec_digest
from triton_operator.repository.survey import survey
from triton_operator.rollout.compatibility import refuse_breaking_change
from triton_operator.rollout.ensembles import check_members, protect_ensembles
from triton_operator.rollout.order import plan_change


def update(resource: TritonModel, env: Environment, seen: Observation) -> Outcome:
    try:
        with env.log.timed("prepare", "pull and check the model"):
            record, new = _prepare(resource, env, seen)
            refuse_breaking_change(record, new, resource.spec)
    except StallingError as error:
        actions.give_up(resource, env, seen, error)
        raise

    try:
        _roll_out(resource, env, seen, record, new)
        outcome = replace(actions.outcome_of(resource, seen), up_to_date=True, safe_to_load=True)
    except (ModelError, OSError) as error:
        outcome = actions.failed(resource, env, seen, error)
    related = {*new.members, *env.runtime.volume.ensembles_using(env.store.name)}
    return replace(outcome, depends_on=outcome.depends_on | related)


def _prepare(resource: TritonModel, env: Environment, seen: Observation) -> tuple[Record, Revision]:
    """Stages the source. Returns the record to roll out from, and the new revision."""
    store, runtime = env.store, env.runtime
    unrecorded = None
    if not seen.record and store.exists():
        if store.live.is_symlink() or not store.live.is_dir():
            raise ownership.unowned(store)
        unrecorded = survey(store.live, env.cancel)
    published = seen.current or unrecorded
    request = PrepareRequest(
        runtime.volume.root,
        runtime.volume.subpath,
        store.name,
        resource.spec,
        runtime.limits,
        seen.listing,
        published,
        tuple(sorted(seen.drift.damaged)),
        _last_version(resource, published),
    )
    status = replicas.InterimStatus(resource, env, actions.outcome_of(resource, seen))
    status.show(Activity("Preparing", "Pulling and checking the model."))
    with replicas.kept_loaded(resource, env, seen, status):
        prepared = runtime.executor.prepare(
            request,
            seen.source.access if seen.source else None,
            lambda done, total: status.show(_transfer_activity(done, total)),
            lambda message: status.show(Activity("Preparing", message)),
            env.cancel,
        )
    new = replace(prepared.revision, spec_digest=spec_digest(resource.spec))
    if unrecorded and not resource.metadata.adopts:
        unrecorded = ownership.recognise(unrecorded, new, store)
    return seen.record or Record(resource.metadata.owner, unrecorded), new


def _roll_out(
    resource: TritonModel, env: Environment, seen: Observation, record: Record, new: Revision
) -> None:
    volume, publisher = env.runtime.volume, env.publisher
    check_members(volume, new)
    retain = resource.spec.retain_versions
    change = plan_change(record.current, new, seen.drift.damaged, retain, publisher.control_mode())
    protect_ensembles(volume, env.control_plane.still_claims, env.store.name, change.target)
    env.cancel.check()
    # Once it is in the journal, a new rollout goes on exactly as an interrupted one does.
    actions.resume(resource, env, seen, publisher.begin(record, change))


def _transfer_activity(done: int, total: int) -> Activity:
    if done < total:
        return Activity("Pulling", "Pulling the model.", (done, total))
    return Activity("Inspecting", "Checking the model.")


def _last_version(resource: TritonModel, published: Revision | None) -> tuple[int, str] | None:
    """Gives the highest version so far and its digest, from the status if the volume was wiped."""
    if published and published.versions:
        return published.number, published.versions[published.number].digest
    status = resource.status
    if status.version and status.digest:
        return status.version, status.digest.removeprefix(DIGEST_PREFIX)
    return None
