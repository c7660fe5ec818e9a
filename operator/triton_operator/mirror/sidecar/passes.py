"""One pass of a mirror over one model: follow what is published, and then carry out any order.

The work is done by the parts that the operator uses on its own volume: rollout/volume_pass.py, the Publisher, the
trial and DirectReplicas. A mirror differs in two ways only. Its revisions come from the feed, and it reports a refusal
to the operator instead of remembering it.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.mirror.messages import (
    ErrorReport,
    MirrorOrder,
    ModelReport,
    ModelSummary,
    Offer,
    OrderResult,
    TrialReport,
    copies_for_tests,
    settings_digest,
)
from triton_operator.mirror.sidecar.client import FeedClient
from triton_operator.mirror.sidecar.staging import fetch_test_files, stage
from triton_operator.modelconfig import lenient_parse, members
from triton_operator.replicas.direct import DirectReplicas
from triton_operator.repository import evaluation_files, journal, network_folders, stored_tests
from triton_operator.repository.record import Record, Revision
from triton_operator.repository.volume import Volume
from triton_operator.rollout import volume_pass
from triton_operator.rollout.attempts import suspect_of
from triton_operator.rollout.compatibility import without_policy
from triton_operator.rollout.ensembles import ParentEnsemble
from triton_operator.rollout.evaluation.task import ShowProgress
from triton_operator.rollout.order import Change, plan_change
from triton_operator.rollout.publisher import WithdrawalDelayed, expectation
from triton_operator.rollout.trial.names import unique_name
from triton_operator.rollout.trial.run import Evaluations, Trial
from triton_operator.rollout.trial_plan import plan_trial
from triton_operator.rollout.volume_pass import Repair, Resume, Withdraw
from triton_operator.steplog import StepLog
from triton_operator.triton import loading
from triton_operator.triton.errors import Unreachable, pending
from triton_operator.triton.fleet import Fleet

# A mirror knows no resources, so the `owner` in its record says why it has the model: the operator has published it,
# or has only ordered it to be tried. For a retained model the owner is the ID of the operator's volume, which lets the
# mirror tell a model that was removed from that volume from one that was lost with it.
_PUBLISHED, _ON_ORDER = "published", "on order"
_OWN_VOLUME = " That is the mirror's own volume: in the chart, triton.localVolume."


@dataclass(frozen=True)
class DesiredModel:
    """One model's part of a DesiredState. The default, for when the operator is down, leaves the model as it is."""

    published: ModelSummary | None = None
    order: str | None = None
    held: bool = True
    volume: str | None = None
    upload: str | None = None

    @property
    def identity(self) -> str | None:
        return self.published.identity if self.published else None


def is_an_operators(volume: Volume) -> bool:
    """Says whether a volume is an operator's, which shows in records whose owner is a resource."""
    with suppress(StallingError, OSError):
        records = (volume.store(model).read() for model in volume.recorded_models()[:10])
        return any(record and "/" in record.owner for record in records)
    return False


class MirrorPass:
    """Brings one model on a mirror's volume, and on its Triton, to the desired state."""

    def __init__(
        self,
        feed: FeedClient,
        volume: Volume,
        fleet: Fleet,
        model: str,
        cancel: Cancellation,
        show_progress: ShowProgress = lambda progress: None,
    ) -> None:
        self._show_progress = show_progress
        self._feed, self._volume, self._fleet, self._cancel = feed, volume, fleet, cancel
        self._store, self._log = volume.store(model), StepLog(model)
        self._replicas = DirectReplicas(volume, fleet)
        self._publisher = self._replicas.publisher(volume, self._store, cancel, self._log)
        self._damaged = frozenset[str]()

    def run(self, desired: DesiredModel, before: ModelReport) -> ModelReport | None:
        """Returns the model's state after the pass, or None if the mirror no longer has the model."""
        order, problem, asked = None, None, desired.order or desired.upload
        result = before.result if before.result and before.result.order == asked else None
        try:
            self._volume.open()
            if self._is_unwanted(desired):
                self._remove()
                return None
            order = self._feed.order(self._store.name) if desired.order else None
            self._follow(desired, order)
        except (ModelError, OSError) as error:
            problem = self._report_of(error)
        # A preview must last, so each pass makes sure of it. A restart of Triton or a repair would have ended it.
        if asked and (not result or (order and order.task == "preview" and not result.problem)):
            result = (
                OrderResult(asked, problem) if desired.order and not order else self._result_of(asked, order)
            )
        report = replace(before, wanted=desired.identity, problem=problem, result=result, suspect_of=None)
        with suppress(Unreachable, ModelError, OSError):
            record = self._read()
            stored = record.current.identity if record.current else None
            report = replace(
                report,
                suspect_of=suspect_of(self._store),
                stored=stored,
                trying=bool(desired.order or record.rollout),
            )
            report = replace(
                report, served=stored if self._is_served(record) else None, incident=self._incident(record)
            )
            if report.served and record.current and not record.rollout:
                wanted = expectation(self._volume, self._store, record.current)
                report = replace(report, devices=self._fleet.devices_on(self._fleet.replicas[0], wanted))
        return report

    def _read(self) -> Record:
        return self._store.read() or Record(_ON_ORDER)

    def _is_unwanted(self, desired: DesiredModel) -> bool:
        if desired.published or desired.order or desired.volume is None:
            return False
        record = self._read()
        if not record.current or record.owner == _ON_ORDER:
            return True
        return not desired.held and record.owner in (_PUBLISHED, desired.volume)

    def _remove(self) -> None:
        store, record = self._store, self._read()
        self._publisher.end_trials()
        if store.exists():
            with self._log.timed("rollout", "remove the model"):
                # A directory without a record may be somebody's only copy, and is set aside.
                self._publisher.remove(
                    {entry.name for entry in store.live.glob("*")} if record.revisions else set()
                )
        store.discard(store.staging)
        if record.revisions or store.tests.exists():
            store.forget()
        self._publisher.retire_networks()

    def _follow(self, desired: DesiredModel, order: MirrorOrder | None) -> None:
        """Brings the directory and Triton to the published revision, unless they have the order's candidate."""
        ordered = order.offer.revision.identity if order else None
        rollout = self._read().rollout
        if rollout and rollout.target.identity == ordered and not rollout.undoing:
            return  # the order decides what becomes of this rollout
        record = self._put_in_order(desired.identity)
        has = record.current.identity if record.current and not self._damaged else None
        try:
            if published := desired.published:
                owner = (desired.volume or "") if published.retained else _PUBLISHED
                if record.owner != owner and record.current:
                    self._store.write(replace(record, owner=owner))
                record = replace(record, owner=owner)
                if not has or has not in (published.identity, ordered):
                    self._apply(record, self._feed.offer(self._store.name), after_trial=True)
                elif has != ordered:
                    self._update_settings(record, published)
        finally:
            # Also after a failure: the old version must go on serving, on a Triton that has restarted too.
            failure = self._keep_served()
        if failure:
            raise failure
        if not order and self._store.staging.exists():
            self._publisher.end_trials()
            self._store.discard(self._store.staging)

    def _put_in_order(self, wanted: str | None) -> Record:
        """Repairs the directory, and finishes an interrupted rollout if it leads to `wanted` or else withdraws it."""
        state = None
        while True:
            state = volume_pass.observe_directory(self._store, self._store.read(), state, self._cancel)
            self._damaged = state.drift.damaged
            decision = volume_pass.plan_directory(
                state, lambda target: None if target.identity == wanted else "is no longer wanted"
            )
            if not decision:
                return state.record or Record(_ON_ORDER)
            self._log.write("plan", f"{type(decision).__name__}: {decision.why}", 0)
            match decision:
                case Resume(record=record):
                    self._publisher.finish(record)
                case Withdraw(record=record):
                    self._publisher.withdraw(record)
                case Repair():
                    volume_pass.repair(self._publisher, state, decision)

    def _update_settings(self, record: Record, published: ModelSummary) -> None:
        """Stores the published revision's tests and other settings, where its files and config are here already."""
        current = record.current
        assert current
        if settings_digest(current) == published.settings and not stored_tests.lacks_copies(
            self._store, current.tests
        ):
            return
        offered = self._feed.offer(self._store.name).revision
        if offered.identity != current.identity:
            return
        self._fetch_tests(offered)
        versions = {n: replace(each, files=current.versions[n].files) for n, each in offered.versions.items()}
        updated = replace(offered, versions=versions, shared=current.shared, marker=current.marker)
        if updated != current:
            stored_tests.prune_copies(self._store, self._store.write(replace(record, current=updated)))

    def _fetch_tests(self, revision: Revision) -> None:
        if stored_tests.lacks_copies(self._store, revision.tests):
            wanted = copies_for_tests(self._store.name, revision)
            fetch_test_files(self._feed, self._volume, self._store, wanted, self._cancel)

    def _apply(self, record: Record, offer: Offer, *, after_trial: bool) -> None:
        """Fetches a revision and rolls it out on this mirror's Triton."""
        self._require_present(offer.revision.members)
        self._publisher.end_trials()
        change = self._stage(record, offer, after_trial=after_trial)
        self._publisher.finish(self._publisher.begin(record, change, retain=1))
        self._damaged = frozenset()
        self._store.attempts.unlink(missing_ok=True)

    def _stage(self, record: Record, offer: Offer, *, after_trial: bool = True) -> Change:
        """Plans the change to an offered revision, and fetches the files that it puts in."""
        old, new = record.current, offer.revision
        # The operator may have dropped a version because it fails under the new config.
        same = not old or without_policy(lenient_parse(old.config)) == without_policy(
            lenient_parse(new.config)
        )
        unfit = old.versions.keys() - new.versions.keys() if old and not same else ()
        mode = self._publisher.control_mode()
        change = plan_change(old, new, self._damaged, 1, mode, proven=after_trial, unfit=unfit)
        names = {name for step in change.steps for name in step.put}
        names = set(change.target.entries()) if journal.WHOLE in names else names
        with self._log.timed("prepare", f"fetch {', '.join(sorted(names)) or 'nothing'}"):
            self._fetch_tests(new)
            target = stage(self._feed, self._store, offer, change.target, names, old, self._cancel)
        return replace(change, target=target)

    def _result_of(self, asked: str, order: MirrorOrder | None) -> OrderResult:
        """Carries out the order with the ID `asked`, or if there is no order, the upload with that ID."""
        try:
            if not order:
                return OrderResult(asked, uploaded=self._upload())
            return OrderResult(order.id, findings=self._carry_out(order))
        except (ModelError, OSError) as error:
            # The operator remembers the refusal, and may ask again later.
            if isinstance(error, StallingError):
                self._store.attempts.unlink(missing_ok=True)
            return OrderResult(order.id if order else asked, self._report_of(error))

    def _carry_out(self, order: MirrorOrder) -> TrialReport | None:
        offer, rollout = order.offer, self._read().rollout
        if order.task == "fetch" and rollout and rollout.target.identity == offer.revision.identity:
            return None
        record = self._put_in_order(offer.revision.identity if order.task == "rollout" else None)
        if order.task == "fetch":
            self._stage(record, offer)
            return None
        self._publisher.require_loadable(offer.revision)
        if order.task == "trial":
            return self._try_out(record, order)
        if order.task == "preview":
            self._preview(record, offer)
        else:
            self._apply(record, offer, after_trial=order.proven)
        return None

    def _preview(self, record: Record, offer: Offer) -> None:
        store, revision = self._store, offer.revision
        name = unique_name(store.name, revision, revision.number)
        if store.prepared.exists() and self._fleet.replicas[0].ready_versions(name):
            return
        self._require_present(revision.members)
        target = self._stage(record, offer).target
        store.prepared.touch()  # or the sweep would end the preview
        for problem in self._replicas.preview(store, record.current, target, self._cancel):
            raise problem

    def _try_out(self, record: Record, order: MirrorOrder) -> TrialReport:
        assert order.trial
        fetch_test_files(self._feed, self._volume, self._store, order.test_files, self._cancel)
        trial, target = order.trial, self._stage(record, order.offer).target
        parents = [
            ParentEnsemble(
                each.name,
                each.owner,
                each.version,
                lenient_parse(each.config),
                stored_tests.with_files(self._volume.store(each.name), each.tests),
            )
            for each in trial.users
        ]
        others = {name for parent in parents for name in members(parent.config)} - {self._store.name}
        self._require_present([*target.members, *others])
        plan = replace(plan_trial(record.current, target, self._damaged), versions=trial.versions)
        has_old = record.current and trial.old and record.current.identity == trial.old.identity
        evaluations = Evaluations(trial.evaluations, record.current if has_old else None, self._show_progress)
        if not trial.evaluations:
            evaluation_files.remove(self._store)
        self._store.prepared.touch()  # or the sweep would end a trial that has no result yet
        with self._log.timed("trial", f"load and ask {list(plan.versions)}"):
            run = Trial(self._store, self._fleet, trial.spec, target, plan, evaluations, self._cancel).run
            return TrialReport.of(run(trial.old, trial.exchanges, parents))

    def _upload(self) -> Revision | None:
        """Sends the operator each file of this mirror's revision, if all are intact, and returns the revision."""
        record = self._read()
        if not record.current or record.rollout or self._damaged:
            return None
        files = {
            entry.digest: (entry, path)
            for each in record.current.entries().values()
            for path, entry in each.items()
        }
        with self._log.timed("prepare", "send the model back to the operator"):
            for entry, path in files.values():
                self._cancel.check()
                self._feed.upload(self._store.name, entry, self._store.live / path)
            for test in record.current.tests:
                if test.file and not stored_tests.lacks_copies(self._store, [test]):
                    self._feed.upload(
                        self._store.name, test.file, self._store.tests / stored_tests.copy_name(test.file)
                    )
        return record.current

    def _require_present(self, models: Iterable[str]) -> None:
        """Raises LoadPending if this mirror lacks one of the models, so that no other model is refused for that."""
        if lacking := sorted(name for name in models if not self._volume.store(name).exists()):
            raise pending(f"It does not have {', '.join(lacking)} yet")

    def _keep_served(self) -> ModelError | None:
        """Has Triton load and test the volume's revision, if that is intact. Returns why Triton does not serve it."""
        record = self._read()
        if not record.current or record.rollout or self._damaged:
            return None
        network_folders.provide(self._store, record.current, self._cancel)
        return self._replicas.status(self._store, record.current, self._cancel, load=True).replicas[0].problem

    def _is_served(self, record: Record) -> bool:
        replica = self._fleet.replicas[0]
        if not record.current or self._store.name in replica.failing:
            return False
        if record.rollout:  # either of the two versions may be the one that answers
            return bool(replica.ready_versions(self._store.name))
        return loading.serves(replica, expectation(self._volume, self._store, record.current))

    def _incident(self, record: Record) -> str | None:
        networks = network_folders.needed_by(self._store.name, record.current) if record.current else {}
        return self._fleet.processes_of(self._fleet.replicas[0]).incident([self._store.name, *networks])

    def _report_of(self, caught: ModelError | OSError) -> ErrorReport:
        error = self._volume.explain(caught) if isinstance(caught, OSError) else caught
        if isinstance(error, WithdrawalDelayed):
            error = error.refusal
        if error.reason in (Reason.INSUFFICIENT_SPACE, Reason.VOLUME_NOT_WRITABLE):
            error = StallingError(error.reason, error.message + _OWN_VOLUME)
        return ErrorReport.of(error)
