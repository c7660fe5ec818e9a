"""The end of an Update, and all of a Resume: the canary, publishing, and the wait for the other replicas."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from triton_operator.api.resource import TritonModel
from triton_operator.errors import StallingError, TransientError
from triton_operator.reconcile import actions, refusals
from triton_operator.reconcile.entries import entry_for
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.observe import Observation
from triton_operator.repository import candidates
from triton_operator.repository.record import Entry, Record, Revision
from triton_operator.rollout.ensembles import protect_ensembles
from triton_operator.rollout.order import Change, early_removal, plan_second_try
from triton_operator.rollout.publisher import FailedUnderOldConfig, WithdrawalDelayed
from triton_operator.triton.polling import NotNoticed
from triton_operator.triton.releases import TooOld


@dataclass(frozen=True)
class RollingOut:
    """Takes a change to the model of `record` live. A change that a replica refuses is withdrawn and remembered."""

    resource: TritonModel
    env: Environment
    seen: Observation
    record: Record
    entry: Entry | None = None
    """What the commit adds to the history. A rollout that is resumed has this in its journal."""

    def start(self, change: Change, *, after_trial: bool) -> None:
        self._conclude(change.target, lambda: self._canary_and_publish(change, after_trial=after_trial))

    def resume(self) -> None:
        """Goes on with the rollout in the record's journal, which an earlier pass began."""
        assert self.record.rollout
        self._conclude(self.record.rollout.target, lambda: self._publish(self.record))

    def _canary_and_publish(self, change: Change, *, after_trial: bool) -> Record:
        resource, env, target = self.resource, self.env, change.target
        candidates.propose(env.store, resource.metadata.owner, target)
        self._show(target)
        env.replicas.canary(env.store, target, env.cancel, after_trial=after_trial)
        env.cancel.check()
        env.store.prepared.unlink(missing_ok=True)  # the journal takes the staged files over
        stored = env.store.read() or self.record
        record = replace(self.record, rollout=None, candidate=stored.candidate, evaluation=stored.evaluation)
        entry = self.entry or entry_for(resource, self.seen, target)
        return self._publish(env.publisher.begin(record, change, entry, resource.spec.retain_versions))

    def _publish(self, record: Record) -> Record:
        assert record.rollout
        self._show(record.rollout.target)
        return self.env.publisher.finish(record)

    def _conclude(self, target: Revision, publish: Callable[[], Record]) -> None:
        resource, env, seen = self.resource, self.env, self.seen
        try:
            try:
                published = publish().current
            except FailedUnderOldConfig:
                if not (alone := self._second_try(target)):
                    raise
                # With no other version to load, the new one may go in together with its config.
                published = self._canary_and_publish(alone, after_trial=True).current
        except (NotNoticed, TooOld):  # these say nothing about the model, and so are not remembered
            raise
        except WithdrawalDelayed as delayed:
            entry, needs = entry_for(resource, seen, target), (*target.members, *target.callees)
            refusals.remember(resource, env, seen.all_fingerprints, delayed.refusal, entry, needs)
            raise
        except StallingError as error:
            actions.announce_withdrawal(env, self.record, error.message)
            actions.give_up(resource, env, seen, error, target)
            raise
        assert published
        env.store.attempts.unlink(missing_ok=True)
        env.replicas.follow(env.store.name, published, env.cancel)
        old = self.record.current
        if not old or old.identity != published.identity or seen.drift:
            env.control_plane.event("RolledOut", f"Version {published.number} is published.")
        if removal := early_removal(
            old, published, resource.spec.versions_kept, seen.untrusted_versions(old)
        ):
            env.control_plane.event("VersionRemoved", removal, warning=True)

    def _second_try(self, target: Revision) -> Change | None:
        """Plans the new version again, with its own config and no older versions. None if that cannot be done."""
        old, env = self.record.current, self.env
        if (
            old
            and env.store.staged.is_dir()
            and (change := plan_second_try(old, target, env.publisher.control_mode()))
        ):
            with suppress(TransientError):
                protect_ensembles(
                    env.runtime.volume, env.control_plane.still_claims, env.store.name, change.target
                )
                return change
        return None

    def _show(self, target: Revision) -> None:
        message = f"Waiting for Triton to serve version {target.number}."
        actions.show(self.resource, self.env, self.seen, "RollingOut", message)
