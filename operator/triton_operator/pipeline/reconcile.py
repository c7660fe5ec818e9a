"""One pass for one model: observe, plan, prepare, publish, roll out."""

from dataclasses import replace
from typing import Any

from triton_operator.api import duration
from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.limits import Limits
from triton_operator.managers.formats import manager_for
from triton_operator.managers.storage_info import ModelStorageInfo
from triton_operator.pipeline import ensembles, ownership
from triton_operator.pipeline.compatibility import refuse_breaking_change
from triton_operator.pipeline.context import Runtime, Surroundings
from triton_operator.pipeline.failures import FailureMemory, spec_digest
from triton_operator.pipeline.mending import plan_mending
from triton_operator.pipeline.outcome import Activity, Outcome
from triton_operator.pipeline.prepare import PrepareRequest
from triton_operator.pipeline.rollout import Publisher
from triton_operator.pipeline.status import DIGEST_PREFIX
from triton_operator.pipeline.steps import plan_change
from triton_operator.repository.record import Record, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.survey import Drift, compare, survey
from triton_operator.serving.fleet import Census
from triton_operator.serving.loading import NotNoticed
from triton_operator.sources.access import Access, AccessPolicy, resolve_access
from triton_operator.sources.listing import Listing, list_source

_SOURCE_REASONS = (Reason.SOURCE_NOT_FOUND, Reason.SOURCE_UNREACHABLE, Reason.ACCESS_DENIED)


def reconcile(
    resource: TritonModel, runtime: Runtime, surroundings: Surroundings, cancel: Cancellation
) -> Outcome:
    """Raises only Cancelled and VolumeBusy. Every failure of the model is in the outcome."""
    return _Pass(resource, runtime, surroundings, cancel).run()


def look_at_source(
    resource: TritonModel, policy: AccessPolicy, limits: Limits, surroundings: Surroundings
) -> tuple[Access, Listing] | tuple[None, None]:
    source = resource.spec.source
    if source is None:
        return None, None
    secret = surroundings.secret(source.secret_ref.name) if source.secret_ref else None
    access = resolve_access(source, secret, policy)
    return access, list_source(source, access, limits)


def is_deployed(store: ModelStore, revision: Revision) -> bool:
    info = ModelStorageInfo(store.repository, store.name, revision.number)
    artifacts = [*revision.versions[revision.number].files, *(f"../{path}" for path in revision.shared)]
    return manager_for(revision.format, info, artifacts=artifacts).is_model_deployed()


class _Pass:
    def __init__(
        self, resource: TritonModel, runtime: Runtime, surroundings: Surroundings, cancel: Cancellation
    ) -> None:
        self.resource, self.runtime, self.surroundings, self.cancel = resource, runtime, surroundings, cancel
        self.name = resource.model_name
        self.store = runtime.volume.store(self.name)
        self.publisher = Publisher(self.store, runtime, surroundings, tuple(resource.spec.tests), cancel)
        self.spec_digest = spec_digest(resource)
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

    def run(self) -> Outcome:
        try:
            ownership.check_name(self.name)
            # Before the lock too, which the owner may hold for a long download.
            ownership.refuse_rival(self.resource, self.store.read(), self.surroundings)
            with self.runtime.volume.exclusive(self.name, self.cancel):
                try:
                    self._converge()
                finally:
                    if not self.cancel.cancelled:
                        self._take_stock(load=self.observed)
        except ModelError as error:
            self._note(error=error)
            if error.reason in _SOURCE_REASONS:
                self._note(source_error=error)
        except OSError as error:
            self._note(error=self.runtime.volume.explain(error))
        return replace(self.outcome, finished=True)

    def _converge(self) -> None:
        self.runtime.volume.open()
        ownership.refuse_rival(self.resource, self.store.read(), self.surroundings)
        record = self._observe_volume()
        self.observed = True
        self._observe_source()
        failures = FailureMemory(self.resource, self._fingerprint, self.store, self.runtime)
        if record and record.rollout:
            self._resume(record, failures)
            record = self._observe_volume()

        current = record.current if record else None
        as_specified = current is not None and current.spec_digest == self.spec_digest
        intact = self.outcome.deployed and not self.drift
        source_error = self.outcome.source_error
        if current and as_specified and intact and (source_error or current.origin == self._fingerprint):
            self._note(up_to_date=True, depends_on=self.outcome.depends_on | set(current.members))
            if not source_error:
                self.runtime.settling.forget(self.name)
                self._reclaim_staging()
            ensembles.check_members(self.runtime.volume, current)
            return
        if source_error:
            raise source_error
        if current and as_specified and current.origin != self._fingerprint and self._upload_in_progress():
            self._note(up_to_date=intact)
            return
        stored = self.store.read()
        if stored and stored.failure:
            self._note(depends_on=self.outcome.depends_on | set(stored.failure.members))
        failures.recall(stored)
        self._publish(record, failures)

    @property
    def _fingerprint(self) -> str | None:
        return self.listing.fingerprint if self.listing else None

    def _own_record(self) -> Record | None:
        record = self.store.read()
        return record if ownership.owns(self.resource, record) else None

    def _observe_volume(self) -> Record | None:
        record = self._own_record()
        self._take_stock(load=False, record=record)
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
            self._report(Activity("Repairing", message), urgent=True)
        if self.store.live.is_dir() and (mending := plan_mending(current, self.drift)):
            record = self.publisher.finish(self.publisher.begin(record, mending), verify=False)
            _, self.drift = compare(
                self.store.live, mending.target, rehash=self.requested, cancel=self.cancel
            )
            self._take_stock(load=False, record=record)
        if self.runtime.fleet:
            self.runtime.fleet.forget(self.name)
        return record

    def _observe_source(self) -> None:
        policy, limits = self.runtime.policy, self.runtime.limits
        try:
            self.access, self.listing = look_at_source(self.resource, policy, limits, self.surroundings)
        except ModelError as error:
            self._note(source_error=error)
        self._note(source_seen=self.resource.spec.source is not None)

    def _upload_in_progress(self) -> bool:
        """S3 writes one object atomically, so only a prefix can be caught half-way."""
        if not self.listing or self.listing.single_object or self.requested:
            return False
        interval = duration.seconds(self.resource.spec.interval)
        wait = self.runtime.settling.remaining(self.name, self.listing.fingerprint, interval)
        if wait:
            message = "The source changed. It is pulled once its listing has stopped changing."
            self._note(retry_after=wait, activity=Activity(Reason.SOURCE_CHANGING, message))
        return wait > 0

    def _resume(self, record: Record, failures: FailureMemory) -> None:
        """Finishes a rollout that is still wanted, and undoes one that is not."""
        rollout = record.rollout
        assert rollout
        target = rollout.target
        wanted = target.spec_digest == self.spec_digest and self._fingerprint in (None, target.origin)
        vanished = not record.current and not is_deployed(self.store, target)
        if wanted and not rollout.undoing and not vanished:
            self._roll_out(record, failures)
        else:
            self._take_stock(load=True, record=self.publisher.withdraw(record))

    def _publish(self, record: Record | None, failures: FailureMemory) -> None:
        try:
            record, new = self._prepare(record)
            refuse_breaking_change(record, new, self.resource.spec)
        except StallingError as error:
            self._give_up(error, failures)
            raise
        self._note(
            depends_on=self.outcome.depends_on
            | {*new.members, *self.runtime.volume.ensembles_using(self.name)}
        )
        ensembles.check_members(self.runtime.volume, new)
        retain = self.resource.spec.retain_versions
        change = plan_change(record.current, new, self.drift.damaged, retain, self.publisher.audience())
        ensembles.protect_ensembles(self.runtime.volume, self.name, change.target)
        self.cancel.check()
        self._roll_out(self.publisher.begin(record, change), failures)

    def _prepare(self, record: Record | None) -> tuple[Record, Revision]:
        found = None
        if not record and self.store.exists():
            if self.store.live.is_symlink() or not self.store.live.is_dir():
                raise ownership.unowned(self.store)
            found = survey(self.store.live, self.cancel)
        published = record.current if record else found
        request = PrepareRequest(
            self.runtime.volume.root,
            self.runtime.volume.subpath,
            self.name,
            self.resource.spec,
            self.runtime.limits,
            self.listing,
            published,
            tuple(sorted(self.drift.damaged)),
            self._last_version(published),
        )
        self._report(Activity("Preparing", "Pulling and checking the model."))
        prepared = self.runtime.executor.prepare(
            request,
            self.access,
            lambda done, total: self._report(
                Activity("Pulling", "Pulling the model.", (done, total))
                if done < total
                else Activity("Inspecting", "Checking the model.")
            ),
            lambda message: self._report(Activity("Preparing", message)),
            self.cancel,
        )
        new = replace(prepared.revision, spec_digest=self.spec_digest)
        if found and not self.resource.metadata.adopts:
            found = ownership.recognise(found, new, self.store)
        return record or Record(self.resource.metadata.owner, found), new

    def _last_version(self, published: Revision | None) -> tuple[int, str] | None:
        if published and published.versions:
            return published.number, published.versions[published.number].digest
        status = self.resource.status
        return (
            (status.version, status.digest.removeprefix(DIGEST_PREFIX))
            if status.version and status.digest
            else None
        )

    def _roll_out(self, record: Record, failures: FailureMemory) -> None:
        assert record.rollout
        target, changes = record.rollout.target, any(stage.swaps for stage in record.rollout.stages)
        self._note(depends_on=self.outcome.depends_on | set(target.members))
        self._report(Activity("RollingOut", f"Waiting for Triton to serve version {target.number}."))
        try:
            self.publisher.finish(record)
        except NotNoticed:
            raise
        except StallingError as error:
            self._give_up(error, failures, target.members)
            raise
        self.drift = Drift()
        self._note(up_to_date=True)
        if changes:
            self.surroundings.event("RolledOut", f"Version {target.number} is published.")

    def _give_up(self, error: StallingError, failures: FailureMemory, members: tuple[str, ...] = ()) -> None:
        # Credentials that were refused half-way may be rotated in a moment; the download can then resume.
        if error.reason is not Reason.ACCESS_DENIED:
            self._reclaim_staging()
        failures.remember(error, members)

    def _reclaim_staging(self) -> None:
        if self.store.staging.exists():
            self.runtime.executor.release(self.name)
            self.store.discard(self.store.staging)

    def _take_stock(self, *, load: bool, record: Record | None = None) -> None:
        """Notes what is on the volume and what Triton serves, whatever became of the work."""
        record = record or self._own_record()
        revision = record.revisions[0] if record and record.revisions else None
        if not record or not revision or not revision.number:
            self._note(published=None, deployed=False)
            return
        if record.rollout and not is_deployed(self.store, revision):
            revision = record.rollout.target
        deployed = is_deployed(self.store, revision)
        self._note(published=revision, deployed=deployed)
        if fleet := self.runtime.fleet:
            wanted = self.publisher.expectation(revision)
            if revision.spec_digest != self.spec_digest:
                wanted = replace(wanted, tests=())
            # Loading damaged files could hang the server, or replace a good copy that it still holds.
            safe = load and deployed and not self.drift and not record.rollout
            self._note(census=fleet.converge(wanted, self.cancel, load=safe))

    def _note(self, **facts: Any) -> None:
        self.outcome = replace(self.outcome, **facts)

    def _report(self, activity: Activity, *, urgent: bool = False) -> None:
        self.surroundings.report(replace(self.outcome, activity=activity), urgent=urgent)
