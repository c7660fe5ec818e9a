"""One pass for one model: observe, plan, prepare, publish, roll out."""

from dataclasses import replace

from triton_operator.api import duration
from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.pipeline import ensembles, ownership
from triton_operator.pipeline.compatibility import refuse_breaking_change
from triton_operator.pipeline.context import Runtime, Surroundings
from triton_operator.pipeline.failures import FailureMemory
from triton_operator.pipeline.observe import Observer, is_deployed
from triton_operator.pipeline.outcome import Activity, Outcome
from triton_operator.pipeline.plan import Work, plan
from triton_operator.pipeline.prepare import PrepareRequest
from triton_operator.pipeline.rollout import WithdrawalDelayed
from triton_operator.pipeline.status import DIGEST_PREFIX
from triton_operator.pipeline.steps import plan_change
from triton_operator.repository.record import Record, Revision
from triton_operator.repository.survey import Drift, survey
from triton_operator.serving.loading import NotNoticed

_SOURCE_REASONS = (Reason.SOURCE_NOT_FOUND, Reason.SOURCE_UNREACHABLE, Reason.ACCESS_DENIED)
# These say nothing against what was downloaded so far.
_RESUMABLE = (*_SOURCE_REASONS, Reason.JOB_FAILED)


def reconcile(
    resource: TritonModel, runtime: Runtime, surroundings: Surroundings, cancel: Cancellation
) -> Outcome:
    """Every failure of the model is in the outcome. Those of the operator, and Cancelled, are raised."""
    return _Pass(resource, runtime, surroundings, cancel).run()


class _Pass(Observer):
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
                        self.take_stock(load=self.observed)
        except ModelError as error:
            self.note(error=error)
            if error.reason in _SOURCE_REASONS:
                self.note(source_error=error)
        except OSError as error:
            self.note(error=self.runtime.volume.explain(error))
        return replace(self.outcome, finished=True)

    def _converge(self) -> None:
        self.runtime.volume.open()
        ownership.refuse_rival(self.resource, self.store.read(), self.surroundings)
        record = self.observe_volume()
        self.observed = True
        self.observe_source()
        failures = FailureMemory(self.resource, self.fingerprint, self.store, self.runtime)
        if record and record.rollout:
            self._resume(record, failures)
            record = self.observe_volume()

        current = record.current if record else None
        intact = self.outcome.deployed and not self.drift
        work = plan(current, self.spec_digest, self.fingerprint, intact=intact)
        source_error = self.outcome.source_error
        if source_error and work is Work.NONE:
            failures.uphold(record, source_error)
        if current and work is Work.NONE:
            self.note(up_to_date=True, depends_on=self.outcome.depends_on | set(current.members))
            if not source_error:
                self.runtime.settling.forget(self.name)
                self._reclaim_staging()
            ensembles.check_members(self.runtime.volume, current)
            return
        if source_error:
            raise source_error
        if work is Work.NEW_SOURCE and self._upload_in_progress():
            self.note(up_to_date=intact)
            return
        stored = self.store.read()
        if stored and stored.failure:
            self.note(depends_on=self.outcome.depends_on | set(stored.failure.members))
        failures.recall(stored)
        self._publish(record, failures)

    def _upload_in_progress(self) -> bool:
        """S3 writes one object atomically, so only a prefix can be caught half-way."""
        if not self.listing or self.listing.single_object or self.requested:
            return False
        interval = duration.seconds(self.resource.spec.interval)
        wait = self.runtime.settling.remaining(self.name, self.listing.fingerprint, interval)
        if wait:
            message = "The source changed. It is pulled once its listing has stopped changing."
            self.note(retry_after=wait, activity=Activity(Reason.SOURCE_CHANGING, message))
        return wait > 0

    def _resume(self, record: Record, failures: FailureMemory) -> None:
        """Finishes a rollout that is still wanted, and undoes one that is not."""
        rollout = record.rollout
        assert rollout
        target = rollout.target
        wanted = target.spec_digest == self.spec_digest and self.fingerprint in (None, target.origin)
        vanished = not record.current and not is_deployed(self.store, target)
        if wanted and not rollout.undoing and not vanished:
            self._roll_out(record, failures)
        else:
            self.publisher.withdraw(record)
            if record.failure:
                self.publisher.announce_withdrawal(record, record.failure.message)

    def _publish(self, record: Record | None, failures: FailureMemory) -> None:
        try:
            record, new = self._prepare(record)
            refuse_breaking_change(record, new, self.resource.spec)
        except StallingError as error:
            self._give_up(error, failures)
            raise
        self.note(
            depends_on=self.outcome.depends_on
            | {*new.members, *self.runtime.volume.ensembles_using(self.name)}
        )
        ensembles.check_members(self.runtime.volume, new)
        retain = self.resource.spec.retain_versions
        change = plan_change(record.current, new, self.drift.damaged, retain, self.publisher.audience())
        ensembles.protect_ensembles(self.runtime.volume, self.surroundings, self.name, change.target)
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
        self.report(Activity("Preparing", "Pulling and checking the model."))
        prepared = self.runtime.executor.prepare(
            request,
            self.access,
            lambda done, total: self.report(
                Activity("Pulling", "Pulling the model.", (done, total))
                if done < total
                else Activity("Inspecting", "Checking the model.")
            ),
            lambda message: self.report(Activity("Preparing", message)),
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
        self.note(depends_on=self.outcome.depends_on | set(target.members))
        self.report(Activity("RollingOut", f"Waiting for Triton to serve version {target.number}."))
        try:
            self.publisher.finish(record)
        except NotNoticed:
            raise
        except WithdrawalDelayed as delayed:
            failures.remember(delayed.verdict, target.members)
            raise
        except StallingError as error:
            self._give_up(error, failures, target.members)
            raise
        self.drift = Drift()
        self.note(up_to_date=True)
        if changes:
            self.surroundings.event("RolledOut", f"Version {target.number} is published.")

    def _give_up(self, error: StallingError, failures: FailureMemory, members: tuple[str, ...] = ()) -> None:
        if error.reason not in _RESUMABLE:
            self._reclaim_staging()
        failures.remember(error, members)

    def _reclaim_staging(self) -> None:
        if self.store.staging.exists():
            self.runtime.executor.release(self.store)
            self.store.discard(self.store.staging)
