"""What a pass sees of the volume, the source and Triton. It gathers in the outcome."""

from dataclasses import replace
from typing import Any

from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError
from triton_operator.limits import Limits
from triton_operator.managers.formats import manager_for
from triton_operator.managers.storage_info import ModelStorageInfo
from triton_operator.pipeline import ownership
from triton_operator.pipeline.context import Runtime, Surroundings
from triton_operator.pipeline.mending import plan_mending
from triton_operator.pipeline.outcome import Activity, Outcome
from triton_operator.pipeline.plan import spec_digest
from triton_operator.pipeline.rollout import Publisher
from triton_operator.repository.record import Record, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.survey import Drift, compare
from triton_operator.serving.fleet import Census
from triton_operator.sources.access import Access, AccessPolicy, resolve_access
from triton_operator.sources.listing import Listing, list_source


def look_at_source(
    resource: TritonModel,
    policy: AccessPolicy,
    limits: Limits,
    surroundings: Surroundings,
    cancel: Cancellation,
) -> tuple[Access, Listing] | tuple[None, None]:
    source = resource.spec.source
    if source is None:
        return None, None
    secret = surroundings.secret(source.secret_ref.name) if source.secret_ref else None
    access = resolve_access(source, secret, policy)
    return access, list_source(source, access, limits, cancel)


def is_deployed(store: ModelStore, revision: Revision) -> bool:
    info = ModelStorageInfo(store.repository, store.name, revision.number)
    artifacts = [*revision.versions[revision.number].files, *(f"../{path}" for path in revision.shared)]
    return manager_for(revision.format, info, artifacts=artifacts).is_model_deployed()


class Observer:
    def __init__(
        self, resource: TritonModel, runtime: Runtime, surroundings: Surroundings, cancel: Cancellation
    ) -> None:
        self.resource, self.runtime, self.surroundings, self.cancel = resource, runtime, surroundings, cancel
        self.name = resource.model_name
        self.store = runtime.volume.store(self.name)
        self.publisher = Publisher(self.store, runtime, surroundings, tuple(resource.spec.tests), cancel)
        self.spec_digest = spec_digest(resource.spec)
        self.requested = resource.metadata.requested_at not in (
            None,
            resource.status.last_handled_reconcile_at,
        )
        self.access: Access | None = None
        self.listing: Listing | None = None
        self.drift = Drift()
        self.observed = False
        census = Census(0, len(runtime.fleet.replicas)) if runtime.fleet else None
        self.outcome = Outcome(census=census, depends_on=frozenset([self.name]))

    @property
    def fingerprint(self) -> str | None:
        return self.listing.fingerprint if self.listing else None

    def _own_record(self) -> Record | None:
        record = self.store.read()
        return record if ownership.owns(self.resource, record) else None

    def observe_volume(self) -> Record | None:
        record = self._own_record()
        self.take_stock(load=False, record=record)
        if not record or not record.current or record.rollout:
            return record
        current, self.drift = compare(
            self.store.live, record.current, rehash=self.requested, cancel=self.cancel
        )
        if current != record.current:
            record = self.store.write(replace(record, current=current))
        if not self.drift:
            return record
        message = f"{', '.join(sorted(self.drift.damaged | self.drift.strays))} changed on the volume."
        if self.resource.status.holds("Ready"):
            self.surroundings.event("Damaged", message, warning=True)
            self.report(Activity("Repairing", message), urgent=True)
        if self.store.live.is_dir() and (mending := plan_mending(current, self.drift)):
            record = self.publisher.finish(self.publisher.begin(record, mending), verify=False)
            _, self.drift = compare(
                self.store.live, mending.target, rehash=self.requested, cancel=self.cancel
            )
            self.take_stock(load=False, record=record)
        if self.runtime.fleet:
            self.runtime.fleet.forget(self.name)
        return record

    def observe_source(self) -> None:
        policy, limits = self.runtime.policy, self.runtime.limits
        try:
            self.access, self.listing = look_at_source(
                self.resource, policy, limits, self.surroundings, self.cancel
            )
        except ModelError as error:
            self.note(source_error=error)
        self.note(source_seen=self.resource.spec.source is not None)

    def take_stock(self, *, load: bool, record: Record | None = None) -> None:
        """Notes what is on the volume and what Triton serves, whatever became of the work."""
        record = record or self._own_record()
        revision = record.revisions[0] if record and record.revisions else None
        if not record or not revision or not revision.number:
            self.note(published=None, deployed=False)
            return
        if record.rollout and not is_deployed(self.store, revision):
            revision = record.rollout.target
        deployed = is_deployed(self.store, revision)
        self.note(published=revision, deployed=deployed)
        if fleet := self.runtime.fleet:
            wanted = self.publisher.expectation(revision)
            if revision.spec_digest != self.spec_digest:
                wanted = replace(wanted, tests=())
            # Loading damaged files could hang the server, or replace a good copy that it still holds.
            safe = load and deployed and not self.drift and not record.rollout
            self.note(census=fleet.converge(wanted, self.cancel, load=safe))

    def note(self, **facts: Any) -> None:
        self.outcome = replace(self.outcome, **facts)

    def report(self, activity: Activity, *, urgent: bool = False) -> None:
        self.surroundings.report(replace(self.outcome, activity=activity), urgent=urgent)
