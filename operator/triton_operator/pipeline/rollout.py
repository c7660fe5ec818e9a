"""Takes a planned change live, stage by stage, and takes it back if Triton refuses it."""

from dataclasses import replace
from functools import partial

from triton_operator.api.tensors import ModelTest
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.modelconfig import served_versions
from triton_operator.pipeline.compatibility import lenient_parse, signature_digest
from triton_operator.pipeline.context import Runtime, Surroundings
from triton_operator.pipeline.ensembles import members_identity, protect_ensembles
from triton_operator.pipeline.removal import taking_away
from triton_operator.pipeline.steps import Audience, Change, alone
from triton_operator.repository import journal
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import MARKER_PARAMETER, Record, Revision, Rollout
from triton_operator.repository.store import ModelStore
from triton_operator.repository.survey import compare
from triton_operator.repository.swap import JournalMismatch
from triton_operator.serving.loading import Expectation, NotNoticed

ROLLED_BACK = "RolledBack"


class WithdrawalDelayed(TransientError):
    """The change has failed, but cannot be taken back yet."""

    def __init__(self, verdict: StallingError, delay: TransientError) -> None:
        super().__init__(delay.reason, f"{verdict} The change is being withdrawn. {delay}")
        self.verdict = verdict


class Publisher:
    def __init__(
        self,
        store: ModelStore,
        runtime: Runtime,
        surroundings: Surroundings,
        tests: tuple[ModelTest, ...],
        cancel: Cancellation,
    ) -> None:
        self._store, self._runtime, self._surroundings = store, runtime, surroundings
        self._fleet = runtime.fleet
        self._tests, self._cancel = tests, cancel
        self._guard = partial(taking_away, store, self._fleet)

    def audience(self) -> Audience:
        if not self._fleet:
            return Audience.NOBODY
        # A polling server's steps also suit an explicit one, but not the other way round.
        return Audience.EXPLICIT if self._fleet.polls() is False else Audience.POLLING

    def expectation(self, revision: Revision) -> Expectation:
        return Expectation(
            self._store.name,
            tuple(served_versions(lenient_parse(revision.config), revision.versions) or [revision.number]),
            hash_value([revision.identity, members_identity(self._runtime.volume, revision.members)]),
            (MARKER_PARAMETER, revision.marker) if revision.marker else None,
            self._tests,
        )

    def begin(self, record: Record, change: Change) -> Record:
        if self._fleet and not self._store.live.exists() and self._fleet.polls():
            # Something to exchange with, should the model be withdrawn: see ModelStore.take_down.
            self._store.live.touch()
        self._store.discard(self._store.download)
        return journal.begin(self._store, record, change.target, change.steps)

    def finish(self, record: Record, *, verify: bool = True) -> Record:
        """Goes on from the journal's stage. An error that is no verdict on the model leaves the journal open."""
        assert record.rollout
        rollout = record.rollout
        try:
            while True:
                journal.apply(self._store, rollout, self._guard)
                if verify:
                    self._verify(rollout)
                if rollout.stage == len(rollout.stages) - 1:
                    return self._commit(record, rollout.target)
                rollout = replace(rollout, stage=rollout.stage + 1)
                record = self._store.write(replace(record, rollout=rollout))
        except JournalMismatch:
            self.withdraw(record)
            raise TransientError(
                Reason.INTERNAL_ERROR, "The model's files were moved during a rollout, which starts again."
            ) from None
        except NotNoticed:
            raise
        except StallingError as error:
            try:
                # A second try must follow in this pass, so a slow replica is waited for.
                record = self.withdraw(record, patient=True)
            except TransientError as delay:
                raise WithdrawalDelayed(error, delay) from None
            if second_try := self._second_try(record, rollout):
                return self.finish(self.begin(record, second_try))
            self.announce_withdrawal(record, error.message)
            raise

    def announce_withdrawal(self, record: Record, cause: str) -> None:
        restored = f"version {record.current.number} is as before" if record.current else "nothing is served"
        self._surroundings.event(
            ROLLED_BACK, f"The change was withdrawn, and {restored}. {cause}", warning=True
        )

    def withdraw(self, record: Record, *, patient: bool = False) -> Record:
        if self._fleet:
            self._fleet.await_idle(self._store.name)
            if record.current is None:
                self._fleet.unload(self._store.name)
            self._fleet.forget(self._store.name)
        record = journal.undo(self._store, record, partial(self._guard, patient=patient))
        self._store.prune_originals(record)
        # Not cancellable, and not left to a later pass: a suspended or deleted resource has none.
        if self._fleet and record.current and record.current.number:
            _, drift = compare(self._store.live, record.current, rehash=False, cancel=Cancellation())
            if not drift:
                self._fleet.converge(
                    replace(self.expectation(record.current), tests=()), Cancellation(), load=True
                )
        return record

    def _verify(self, rollout: Rollout) -> None:
        stage, target = rollout.stages[rollout.stage], rollout.target
        if not self._fleet or not stage.serves:
            return
        wanted = self.expectation(target)
        last = not any(later.serves for later in rollout.stages[rollout.stage + 1 :])
        self._fleet.roll_out(
            replace(
                wanted,
                versions=stage.serves,
                identity=wanted.identity if last else f"{wanted.identity}/{rollout.stage}",
                marker=(MARKER_PARAMETER, stage.marker) if stage.marker else None,
                tests=wanted.tests if max(stage.serves) == target.number else (),
            ),
            self._cancel,
        )

    def _second_try(self, record: Record, failed: Rollout) -> Change | None:
        added_version = any(
            swap.name.isdigit() and swap.new.inode for swap in failed.stages[failed.stage].swaps
        )
        if not (record.current and added_version and self._store.staged.is_dir()):
            return None
        change = alone(record.current, failed.target, self.audience())
        try:
            if change:
                protect_ensembles(self._runtime.volume, self._surroundings, self._store.name, change.target)
        except TransientError:
            return None
        return change

    def _commit(self, record: Record, target: Revision) -> Record:
        previous = record.previous_signature
        if record.current and signature_digest(record.current) != signature_digest(target):
            previous = signature_digest(record.current)
        record = self._store.write(
            replace(record, current=target, rollout=None, failure=None, previous_signature=previous)
        )
        self._store.discard(self._store.staging)
        self._store.prune_originals(record)
        return record
