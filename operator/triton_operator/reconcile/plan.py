"""Decides what a pass does next. Pure: the same resource, observation and time give the same decision."""

import math
from dataclasses import dataclass

from triton_operator.api import duration
from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import DEFAULT_POOL
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.reconcile.observe import Observation
from triton_operator.reconcile.ownership import name_conflict
from triton_operator.reconcile.retries import POLICIES, SourceState
from triton_operator.reconcile.trust import why_untrusted
from triton_operator.repository import history
from triton_operator.repository.record import Revision
from triton_operator.repository.spec_match import was_made_for
from triton_operator.rollout.volume_pass import Repair, Resume, Withdraw, plan_directory
from triton_operator.sources.listing import Listing


@dataclass(frozen=True)
class UpToDate:
    """What is published is intact and is what the spec asks for, as far as the source can be seen."""

    why: str


@dataclass(frozen=True)
class Wait:
    """Nothing can be done yet: an error may pass by itself, or an upload needs `seconds` more to prove finished."""

    why: str
    error: ModelError | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class Refuse:
    """A person must act. What is published stays as it is."""

    why: str
    error: StallingError


@dataclass(frozen=True)
class DropCandidate:
    """Give up a change that is not in the journal yet. Any canary that serves it returns to what is published."""

    why: str


@dataclass(frozen=True)
class Update:
    """Prepare what the spec asks for, try it out, and roll it out."""

    why: str
    unsettled_seconds: float = 0
    """If the source proves incomplete, its upload gets this much longer before the change is refused."""


@dataclass(frozen=True)
class ProveAgain:
    """What is published is what the spec asks for, but an earlier release converted it. Check its answers."""

    why: str


@dataclass(frozen=True)
class Evaluate:
    """What is published is what the spec asks for, but its evaluation has changed. Measure it, and only report."""

    why: str


@dataclass(frozen=True)
class AwaitApproval:
    """The candidate has passed every check, and spec.approved does not name it."""

    why: str


@dataclass(frozen=True)
class Release:
    """Roll out the candidate that was waiting for approval."""

    why: str


@dataclass(frozen=True)
class RestorePublished:
    """Mend the published revision from its spare copy, since the source holds a change that is not approved."""

    why: str


Decision = (
    UpToDate | Wait | Refuse | Resume | Withdraw | Repair | DropCandidate | Update | ProveAgain | Evaluate
    | AwaitApproval | Release | RestorePublished
)  # fmt: skip


def plan(resource: TritonModel, seen: Observation, now: float) -> Decision:
    """Takes the first rule that applies. `now` is on the clock of `seen.listing_unchanged_since`."""
    if seen.rival:
        return _stop(name_conflict(resource, seen.rival))
    if decision := plan_directory(seen, lambda target: _why_unwanted(resource, seen, target)):
        return decision
    if seen.candidate and (why := _why_unwanted(resource, seen, seen.candidate.revision)):
        return DropCandidate(f"version {seen.candidate.revision.number} is not yet published, and {why}")
    if unknown := set(resource.spec.pools or ()) - (seen.pools or {DEFAULT_POOL}):
        return _stop(_unknown_pool(min(unknown), seen.pools))
    return _for_held_candidate(resource, seen) or _for_source(resource, seen, now)


def _for_held_candidate(resource: TritonModel, seen: Observation) -> Decision | None:
    """Decides while a change waits for approval. None of these decisions needs the source."""
    keys_are_known = seen.trust or not resource.spec.keys_secret
    if seen.candidate and seen.hold_stands and keys_are_known and resource.spec.approves(seen.candidate.id):
        return Release(f"the candidate {seen.candidate.id} is approved")
    if seen.drift.damaged and seen.has_spare_copy and not resource.spec.rollback_to:
        return RestorePublished(seen.drift.describe())
    if seen.candidate and seen.hold_stands:
        return AwaitApproval(f"spec.approved does not name the candidate {seen.candidate.id}")
    return None


def _for_source(resource: TritonModel, seen: Observation, now: float) -> Decision:
    """Decides by comparing the published revision with the spec and the source."""
    why = _why_outdated(resource, seen)
    if why is None:
        return _for_intact_model(resource, seen)
    if resource.spec.rollback_to not in (None, *seen.restorable):
        return _stop(_not_restorable(resource, seen))
    if error := _untrusted_revision(resource, seen) or seen.source_error:
        return _stop(error)
    unsettled = _age_wait(resource, seen, now)
    if seconds := max(_quiet_wait(resource, seen, now), 0 if _shows_wholeness(resource, seen) else unsettled):
        return Wait("an upload to the source may still be in progress", seconds=seconds)
    return _repeated_refusal(seen) or Update(why, unsettled)


def _for_intact_model(resource: TritonModel, seen: Observation) -> Decision:
    """Decides for a model whose published revision is whole, and matches the spec and the source."""
    if error := _source_error_that_counts(resource, seen) or seen.members_error:
        return _stop(error)
    conversion = seen.current and seen.current.conversion
    if conversion and conversion.needs_proof and seen.listing:
        return _repeated_refusal(seen) or ProveAgain("an earlier release converted the model")
    if seen.needs_evaluation:
        return Evaluate("spec.evaluation or its data changed")
    return UpToDate("the volume holds what the spec asks for")


def _repeated_refusal(seen: Observation) -> Refuse | None:
    if not (seen.refusal and seen.refusal_applies):
        return None
    refusal = StallingError(seen.refusal.reason, seen.refusal.message)
    return Refuse(f"nothing has changed since this was refused with {refusal.reason}", refusal)


def _stop(error: ModelError) -> Wait | Refuse:
    return Refuse(error.reason, error) if isinstance(error, StallingError) else Wait(error.reason, error)


def _unknown_pool(pool: str, known: frozenset[str] | None) -> StallingError:
    fix = (
        f"The pools are: {', '.join(sorted(known))}. Correct the name, or add the pool: in the chart, triton.pools"
        if known
        else "Pools need replicas with their own volumes: in the chart, triton.storage: Local and triton.pools"
    )
    return StallingError(Reason.UNKNOWN_POOL, f"spec.pools names {pool!r}, and there is no such pool. {fix}.")


def _not_restorable(resource: TritonModel, seen: Observation) -> StallingError:
    choices = ", ".join(map(str, seen.restorable)) or "none"
    return StallingError(
        Reason.REVISION_NOT_FOUND,
        f"spec.rollbackTo names revision {resource.spec.rollback_to}, which is unknown, was refused or is no longer "
        f"kept. The revisions that can be restored are: {choices}.",
    )


def _untrusted_revision(resource: TritonModel, seen: Observation) -> StallingError | None:
    """Returns the refusal if the resource asks for a revision on the volume that no trusted key has signed."""
    if not seen.trust:
        return None
    current, record, number = seen.current, seen.record, resource.spec.rollback_to
    if record and number:
        entry = next(each for each in history.restorable_entries(record) if each.number == number)
        why = why_untrusted(history.contents(record)[entry.content or ""], seen.trust, f"Revision {number}")
        fix = "Choose another revision, or remove spec.rollbackTo."
    elif current and was_made_for(current, resource.spec) and not _source_changed(seen, current):
        why = why_untrusted(current.own_versions, seen.trust, f"Version {current.number}")
        fix = "The version stays published. Sign the source with a trusted key."
    else:
        return None
    return StallingError(Reason.SIGNATURE_INVALID, f"{why} {fix}") if why else None


def _why_unwanted(resource: TritonModel, seen: Observation, revision: Revision) -> str | None:
    """Returns why a revision is no longer what the resource asks for, or None if it still is."""
    if not was_made_for(revision, resource.spec):
        return "the spec changed"
    if untrusted := seen.untrusted_versions(revision):
        return f"no trusted key has signed version {untrusted[-1]}"
    return "the source changed" if _source_changed(seen, revision) else None


def _why_outdated(resource: TritonModel, seen: Observation) -> str | None:
    if seen.current is None:
        return "nothing is published yet"
    if why := _why_unwanted(resource, seen, seen.current):
        return why
    if seen.drift:
        return seen.drift.describe()
    # After a refusal, the test files on the volume may be the refused change's.
    if seen.lost_test_files or (
        seen.refusal and any(test.named_file for test in resource.spec.tests_in_force)
    ):
        return "the files of its tests must be read again"
    if seen.listing and seen.for_other_python and not resource.spec.rollback_to:
        return "--triton-python changed"
    if seen.listing and seen.current.recovered:
        return "the revision was recovered from a replica, which has no record of the source's files"
    return None if seen.deployed else "the published version is incomplete"


def _source_changed(seen: Observation, revision: Revision) -> bool:
    """Compares the listing with a revision's. A source that cannot be seen counts as unchanged."""
    tests_changed = seen.tests_fingerprint not in (None, revision.tests_origin)
    return tests_changed or bool(seen.listing and not _was_pulled_from(revision, seen.listing))


def _was_pulled_from(revision: Revision, listing: Listing) -> bool:
    return revision.origin in (listing.fingerprint, listing.format_1_fingerprint)


def _shows_wholeness(resource: TritonModel, seen: Observation) -> bool:
    """Says whether the pull itself will find out if the source's upload is complete."""
    source, listing = resource.spec.source, seen.listing
    return bool(source and listing and (source.digest or listing.signed))


def _age_wait(resource: TritonModel, seen: Observation, now: float) -> float:
    """Returns how many more seconds a prefix's newest file must age before its upload counts as complete."""
    current, listing = seen.current, seen.listing
    # A candidate or a refusal shows that these files were pulled already.
    if not listing or listing.age is None or seen.candidate or seen.refusal_applies:
        return 0
    if current and (
        _was_pulled_from(current, listing)
        or (resource.reconcile_requested and was_made_for(current, resource.spec))
    ):
        return 0
    # A store tells the time in whole seconds. A file without a date, or with one in the future, never ages, but a
    # listing that has stayed the same for as long shows as much.
    by_date = math.ceil(seen.min_age - listing.age)
    return max(0, min(by_date, seen.min_age - _seconds_unchanged(seen, now)))


def _seconds_unchanged(seen: Observation, now: float) -> float:
    return 0 if seen.listing_unchanged_since is None else now - seen.listing_unchanged_since


def _quiet_wait(resource: TritonModel, seen: Observation, now: float) -> float:
    """Returns how many more seconds a changed prefix must keep its listing before its upload counts as complete."""
    current, listing = seen.current, seen.listing
    if not (current and listing and _source_changed(seen, current)):
        return 0
    source = resource.spec.source
    # An object, a commit or a registered version appears all at once. Whoever edits or annotates the resource wants
    # the change soon.
    if (
        listing.single_object
        or listing.immutable
        or (source and source.in_registry and listing.revision != history.source_revision(seen.record))
        or resource.reconcile_requested
        or not was_made_for(current, resource.spec)
    ):
        return 0
    quiet_seconds = min(seen.quiet_seconds, duration.seconds(resource.spec.interval))
    return max(0, quiet_seconds - _seconds_unchanged(seen, now))


def _source_error_that_counts(resource: TritonModel, seen: Observation) -> ModelError | None:
    """Returns the error to report for an intact model whose source cannot be read, or None if it may be Ready."""
    error = seen.source_error
    if error is None or POLICIES[error.reason].source is SourceState.REFUSED:
        return error
    # An outage must not turn a refusal into Ready: nothing shows that what was refused has been replaced.
    stalled, ready = resource.status.condition("Stalled"), resource.status.condition("Ready")
    if not (stalled and ready and ready.reason == stalled.reason and stalled.reason in POLICIES):
        return None
    reason = Reason(stalled.reason)
    was_refused = POLICIES[reason].source is not SourceState.NOTHING or (
        seen.refusal and seen.refusal.reason is reason and not seen.refusal.superseded
    )
    if not was_refused or stalled.observed_generation != resource.metadata.generation:
        return None
    return error if isinstance(error, StallingError) else StallingError(reason, stalled.message)
