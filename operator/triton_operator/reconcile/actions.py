"""Carries out the smaller decisions, and holds what the larger ones (update.py, rolling_out.py) have in common."""

import time
from contextlib import suppress
from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.reconcile import refusals, served
from triton_operator.reconcile.entries import entry_for
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.observe import Observation
from triton_operator.reconcile.outcome import ROLLED_BACK, Activity, Outcome
from triton_operator.reconcile.ownership import owns
from triton_operator.reconcile.retries import POLICIES, SourceState
from triton_operator.repository import candidates, evaluation_files, record_formats, spare_copy, stored_tests
from triton_operator.repository.evaluation_report import Figure
from triton_operator.repository.record import Record, Revision, StoredTest
from triton_operator.repository.spec_match import keeps_dropped_tolerance, was_made_for
from triton_operator.rollout import volume_pass
from triton_operator.rollout.callees import absent_callee, waiting_for
from triton_operator.rollout.ensembles import members_below, tests_fit


def outcome_of(resource: TritonModel, seen: Observation) -> Outcome:
    """Starts an outcome from what was observed."""
    revisions = seen.record.revisions if seen.record else []
    members = [name for revision in revisions for name in revision.members]
    return Outcome(
        source_seen=bool(seen.listing or seen.source_error),
        source_error=seen.source_error,
        trust=seen.trust,
        safe_to_load=not seen.drift,
        depends_on=frozenset(
            [resource.model_name, *members, *(seen.refusal.members if seen.refusal else ())]
        ),
    )


def show(
    resource: TritonModel,
    env: Environment,
    seen: Observation,
    reason: str,
    message: str,
    *,
    urgent: bool = False,
) -> served.InterimStatus:
    """Reports in the status what the pass is about to do."""
    status = served.InterimStatus(resource, env, outcome_of(resource, seen))
    status.show(Activity(reason, message), urgent=urgent)
    return status


def store_for_replicas(resource: TritonModel, env: Environment) -> None:
    """Brings the record up to date with what replicas need from the resource itself."""
    record = env.store.read()
    if not (record and owns(resource, record)):
        return

    def tests_of(revision: Revision) -> tuple[StoredTest, ...]:
        tests = revision.tests_to_pass(resource.spec)
        if not (tests and was_made_for(revision, resource.spec)):
            return ()
        # Test files that are lost, or may be a refused change's, are left to the Update that reads them again.
        if record.failure or stored_tests.lacks_files(env.store, tests):
            tests = [test for test in tests if not test.named_file]
        return stored_tests.for_revision(env.store, tests)

    updated = replace(
        record_formats.with_tests(record, tests_of), requested_at=resource.metadata.requested_at
    )
    current = updated.current
    if current and not record.failure and keeps_dropped_tolerance(current, resource.spec):
        updated = replace(updated, current=replace(current, tests=tests_of(current)))
    # An ensemble is not evaluated while it lacks a member, but that member's next change must meet the edited bounds.
    if resource.spec.evaluation and current and was_made_for(current, resource.spec):
        evaluation_files.update_settings(env.store, resource.spec.evaluation)
    if not resource.spec.evaluation and evaluation_files.load(env.store):
        evaluation_files.remove(env.store)
        updated = replace(
            updated, evaluation=None, current=updated.current and replace(updated.current, evaluated=None)
        )
    if updated != record:
        env.store.write(updated)


def failed(
    resource: TritonModel, env: Environment, seen: Observation | None, caught: ModelError | OSError
) -> Outcome:
    """Returns the outcome of a pass that an error ended. `seen` is None if the error came before any observation."""
    error = env.runtime.volume.explain(caught) if isinstance(caught, OSError) else caught
    outcome = outcome_of(resource, seen) if seen else Outcome(depends_on=frozenset([resource.model_name]))
    if callee := absent_callee(error, resource.model_name):
        error, outcome = (
            waiting_for(callee, error),
            replace(outcome, depends_on=outcome.depends_on | {callee}),
        )
    of_source = POLICIES[error.reason].source is SourceState.UNAVAILABLE
    return replace(outcome, error=error, source_error=error if of_source else outcome.source_error)


def tidy_up(resource: TritonModel, env: Environment, seen: Observation) -> Outcome:
    """Carries out UpToDate: deletes what an abandoned update left, unless the source is down and it may be resumed."""
    if not seen.source_error:
        env.runtime.debounce.forget(env.store.name)
        if seen.refusal:
            refusals.mark_superseded(env, True)
        discard_staging(env)
        env.store.discard(env.store.conversion)
        spare_copy.remove(env.store)
        env.store.attempts.unlink(missing_ok=True)
    return replace(outcome_of(resource, seen), up_to_date=True)


def await_upload(resource: TritonModel, env: Environment, seen: Observation, seconds: float) -> Outcome:
    """Notes the changed listing, and asks for another pass in `seconds`, to see whether it has stayed the same."""
    env.runtime.debounce.note(env.store.name, seen.fingerprint, time.monotonic())
    message = "The source has new files, and more may follow. It is pulled once it has stopped changing."
    as_specified = seen.current is not None and was_made_for(seen.current, resource.spec)
    return replace(
        outcome_of(resource, seen),
        up_to_date=as_specified and seen.deployed and not seen.drift,
        activity=Activity(Reason.SOURCE_CHANGING, message),
        retry_after=seconds,
    )


def repair(resource: TritonModel, env: Environment, seen: Observation, decision: volume_pass.Repair) -> None:
    """Reports any damage, and carries the Repair out."""
    if seen.drift and resource.status.holds("Ready"):
        message = f"{seen.drift.describe()}."
        env.control_plane.event("Damaged", message, warning=True)
        show(resource, env, seen, "Repairing", message, urgent=True)
    volume_pass.repair(env.publisher, seen, decision)


def withdraw(env: Environment, record: Record) -> None:
    """Undoes the rollout in the record's journal."""
    env.publisher.withdraw(record)
    if record.failure:
        announce_withdrawal(env, record, record.failure.message)


def drop_candidate(env: Environment) -> None:
    """Gives up any unpublished change: its trials end, and its canaries return to what is published."""
    record = candidates.drop(env.store)
    env.publisher.end_trials()
    _await_return(env, record)


def _await_return(env: Environment, record: Record | None) -> None:
    """Waits until the replicas that worked on the record's candidate report the published revision again."""
    if record and record.candidate and record.candidate.assignments:
        env.replicas.follow(env.store.name, record.current, env.cancel)


def wrap_up(resource: TritonModel, env: Environment, outcome: Outcome) -> None:
    """Ends a pass. Drops a candidate that no later pass goes on with, and saves an ensemble's tests for its members."""
    with suppress(OSError, StallingError):  # whatever is wrong with the volume is in the outcome already
        record = env.store.read()
        if record and record.rollout and not record.failure:
            env.publisher.end_trials()
        elif not (outcome.candidate_waits or (record and record.candidate and record.candidate.hold)):
            drop_candidate(env)
            env.publisher.retire_networks()
        # Tests that fail may be waiting for a member's update. Those of any other refused edit must not block a member.
        usable = not outcome.error or outcome.error.reason is Reason.TEST_FAILED
        if usable and record and record.current and record.current.members and owns(resource, record):
            tests = resource.spec.tests_in_force
            runnable = stored_tests.with_files(env.store, tests)
            if tests != stored_tests.load(env.store) and tests_fit(runnable, record.current):
                stored_tests.save(env.store, tests)


def give_up(
    resource: TritonModel,
    env: Environment,
    seen: Observation,
    error: StallingError,
    refused: Revision | None = None,
    figures: tuple[Figure, ...] = (),
) -> None:
    """Deletes a refused update's files and remembers the refusal, each only if retries.py says so for its reason."""
    if absent_callee(error, resource.model_name):
        return
    record = candidates.drop(env.store)  # before its files go, which a replica may be fetching
    if not POLICIES[error.reason].keeps_download:
        discard_staging(env)
    members = members_below(env.runtime.volume, (*refused.members, *refused.callees) if refused else ())
    entry = replace(entry_for(resource, seen, refused), figures=figures)
    refusals.remember(resource, env, seen.all_fingerprints, error, entry, members)
    _await_return(env, record)


def discard_staging(env: Environment) -> None:
    if env.store.staging.exists():
        env.runtime.executor.release(env.store)
        env.store.discard(env.store.staging)


def announce_withdrawal(env: Environment, record: Record, cause: str) -> None:
    restored = f"version {record.current.number} is as before" if record.current else "nothing is served"
    env.control_plane.event(ROLLED_BACK, f"The change was withdrawn, and {restored}. {cause}", warning=True)
