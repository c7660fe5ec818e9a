"""Recognises a registry's alias that was moved back, so that the pass treats it exactly as spec.rollbackTo."""

from triton_operator.api.resource import TritonModel
from triton_operator.repository import history
from triton_operator.repository.record import Record
from triton_operator.repository.spec_match import was_made_for
from triton_operator.sources.listing import Listing


def with_alias_rollback(resource: TritonModel, record: Record | None, listing: Listing | None) -> TritonModel:
    """Returns the resource with spec.rollbackTo set if its alias was moved back, and otherwise the same object.

    An alias was moved back if it names a kept revision that was first published before the served one. A move forward
    to a kept revision is an ordinary change, because that revision may have been rolled back for a fault.
    An alias never leads away from the files that source.digest pins.
    """
    spec = resource.spec
    if spec.rollback_to or not (spec.source and spec.source.is_alias and record and record.current):
        return resource
    published = [entry.source_revision for entry in history.published_entries(record)]
    earlier = published[: published.index(published[-1])] if published else []
    kept = history.contents(record)
    under_way = [record.candidate and record.candidate.revision, record.rollout and record.rollout.target]
    for entry in reversed(history.restorable_entries(record)):
        revision = kept[entry.content or ""]
        if entry.source_revision not in earlier or spec.source.digest not in (None, revision.source_digest):
            continue
        rollback = spec.model_copy(update={"rollback_to": entry.number})
        if listing:
            wanted = revision.origin == listing.fingerprint != record.current.origin
        else:  # A source that cannot be seen counts as unchanged, so a rollback that has begun goes on.
            wanted = any(each and was_made_for(each, rollback) for each in under_way)
        if wanted:
            return resource.model_copy(update={"spec": rollback})
    return resource
