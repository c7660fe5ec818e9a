"""Tries a change on one replica, under a name that no client uses, before anything is published.

Each version that the change will load is tried on its own, because Triton can segfault when one version of a model
fails while another loads. The tests of each ensemble that uses the version then run on a copy of that ensemble.

An evaluation asks the served version through a copy too, so that no client waits behind its requests, and no client's
requests count in its latency.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from triton_operator.api.spec import Check, Format, Spec
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError, shortened
from triton_operator.inspection.exchanges import Exchange, Exchanges
from triton_operator.modelconfig import lenient_parse
from triton_operator.modelconfig.devices import is_on_cpu
from triton_operator.modelconfig.ensemble import LATEST
from triton_operator.repository import stored_tests
from triton_operator.repository.evaluation_report import Measurement
from triton_operator.repository.record import Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.survey import compare
from triton_operator.rollout.attempts import Attempts, KillsServer
from triton_operator.rollout.callees import absent_callee
from triton_operator.rollout.ensembles import ParentEnsemble, rewired
from triton_operator.rollout.evaluation.task import EvaluationTask, ShowProgress
from triton_operator.rollout.leftovers import end_trials
from triton_operator.rollout.trial.decoder import answerable
from triton_operator.rollout.trial.loader import TrialLoader
from triton_operator.rollout.trial.probes import probe_on_triton
from triton_operator.rollout.trial.replay import TrialModel, replay
from triton_operator.rollout.trial_plan import TrialPlan, plan_trial
from triton_operator.rollout.warmup import own_warmup, without_warmup
from triton_operator.triton.errors import (
    Busy,
    Refused,
    Unreachable,
    failed_import,
    pending,
    unsuited_packages,
)
from triton_operator.triton.fleet import Fleet
from triton_operator.triton.inference import run_tests
from triton_operator.triton.load_queue import MAX_TRIALS
from triton_operator.triton.replica import Replica

_MAX_NOTE = 1000
_IMPORT_ADVICE = (
    " List the packages that the model imports in spec.requirements,"
    " or name their file, such as requirements.txt, in spec.requirementsFile."
)
_LOAD_ADVICE = (
    " In its trial, a model has another name and folder, and a dummy config.pbtxt."
    " If it relies on one of those, add Trial to spec.skipChecks."
    " If it reads a version's folder by number, set spec.versioning to Source."
)


@dataclass(frozen=True)
class TrialResult:
    """What a trial that passed has shown."""

    note: str
    """A summary, for status.notes."""
    takes_zeros: bool
    """Every version that loaded answered the request that the operator's warm-up would send."""
    answered: str | None
    """The kind of requests that a model which only Triton can run answered without a fault."""
    unfit: dict[int, StallingError]
    """The older versions that do not load under the new config, each with Triton's error."""
    measurements: tuple[Measurement, ...] = ()

    def together_with(self, other: "TrialResult") -> "TrialResult":
        """Combines the results from two servers into what holds on both."""
        answered = self.answered if self.answered == other.answered else None
        return TrialResult(
            self.note,
            self.takes_zeros and other.takes_zeros,
            answered,
            other.unfit | self.unfit,
            self.measurements + other.measurements,
        )


@dataclass(frozen=True)
class Evaluations:
    """The evaluations that are part of a trial."""

    tasks: Sequence[EvaluationTask]
    served: Revision | None
    """The served revision, if the trial's volume has it."""
    show: ShowProgress


def _moves(old: Revision | None, target: Revision) -> bool:
    """Says whether a change may take the retained versions from the CPU to a GPU, where they have never answered."""
    return bool(old and is_on_cpu(lenient_parse(old.config)) and not is_on_cpu(lenient_parse(target.config)))


class Trial:
    """One trial of the revision `target`: chooses a replica, loads the planned versions there, and sends requests."""

    def __init__(
        self,
        store: ModelStore,
        fleet: Fleet,
        spec: Spec,
        target: Revision,
        plan: TrialPlan,
        evaluations: Evaluations,
        cancel: Cancellation,
    ) -> None:
        self._store, self._fleet, self._spec, self._cancel = store, fleet, spec, cancel
        self._evaluations, self._measured = evaluations, dict[str, Measurement]()
        self._target, self._plan = target, plan
        self._attempts = Attempts(store, target)
        self._loader = TrialLoader(store, fleet, target, plan, cancel)
        served = evaluations.served if evaluations.tasks else None
        self._served_loader = (
            TrialLoader(store, fleet, served, plan_trial(served, served, frozenset()), cancel)
            if served
            else None
        )

    def run(self, old: Revision | None, exchanges: Exchanges, users: list[ParentEnsemble]) -> TrialResult:
        """Returns the result if the change passes, and raises a StallingError if it fails.

        Raises LoadPending if there is no result yet. A slow load is then left running for the next pass to find.
        """
        self._attempts.require_recovery(self._fleet)
        names = frozenset(map(self._loader.name_of, self._plan.versions))
        if self._served_loader and self._evaluations.served:
            names |= set(map(self._served_loader.name_of, self._evaluations.served.served))
        rehearsal = self._loader.name_of(self._target.number, cold=True)
        end_trials(self._store, self._fleet, keep=names | {rehearsal})
        try:
            replica = self._choose_replica()
            if self._target.callees and self._target.number in self._plan.versions:
                self._rehearse_warmup(replica)
                end_trials(self._store, self._fleet, keep=names)
            result = self._try_versions(replica, old, exchanges, users)
        except Unreachable as error:
            raise pending(f"The trial has no result yet. {error}") from None
        except StallingError:
            end_trials(self._store, self._fleet)
            raise
        end_trials(self._store, self._fleet)  # before publishing, since unlinking a live file reloads it
        return result

    def _choose_replica(self) -> Replica:
        """Prefers the replica that died during this change before, and then one that has room for a load."""

        def rank(replica: Replica) -> tuple[bool, bool]:
            return replica.url != self._attempts.suspect, len(replica.loads.overdue()) >= MAX_TRIALS

        replica = min(self._fleet.able_to_verify(self._attempts.suspect), key=rank)
        if not replica.commanded:
            raise Busy(f"Triton at {replica.url} has just come up, and polls")
        return replica

    def _rehearse_warmup(self, replica: Replica) -> None:
        """Sends the user's warm-up as ordinary requests, to a copy of the model that has no warm-up.

        The warm-up fails while a model that it calls is absent, and a failing warm-up can kill the server.
        """
        version, requests = (
            self._target.number,
            own_warmup(lenient_parse(without_warmup(self._target.config))),
        )
        if not requests or (self._store.repository / self._loader.name_of(version)).exists():
            return
        with self._loaded(replica, version, cold=True) as model:
            for request, exact in requests:
                try:
                    model.ask(request)
                except Refused as error:
                    failure = model.failed(request, f"of its model_warmup fails: {error}", error)
                    if exact or absent_callee(failure, self._store.name):
                        raise failure from None

    def _try_versions(
        self, replica: Replica, old: Revision | None, exchanges: Exchanges, ensembles: list[ParentEnsemble]
    ) -> TrialResult:
        notes: list[str] = []
        takes_zeros, answered, unfit = True, old.answered if old else None, {}
        for version in self._plan.versions:
            newest = version == self._target.number
            try:
                with self._loaded(replica, version) as model:
                    if newest:
                        answered, notes = self._ask_newest(model, old, exchanges)
                    elif str(version) in self._plan.staged or _moves(old, self._target):
                        self._ask_older(model, old, exchanges)
                    copies = self._load_ensembles(model, self._target, ensembles, tested=True)
                    tested = [repr(each.name) for each in ensembles if each.name in copies and each.tests]
                    notes += [f"It passed the tests of the ensemble {', '.join(tested)}."] if tested else []
                    takes_zeros &= exchanges.zeros is not None and model.answers(exchanges.zeros)
                    self._evaluate(copies | ({self._store.name: model} if newest else {}), version, ensembles)
            except StallingError as error:
                if newest or error.reason is not Reason.LOAD_FAILED or isinstance(error, KillsServer):
                    raise
                unfit[version] = error
        note = " ".join(dict.fromkeys(["Passed a trial on Triton.", *notes]))
        return TrialResult(
            shortened(note, _MAX_NOTE), takes_zeros, answered, unfit, tuple(self._measured.values())
        )

    def _ask_newest(
        self, model: TrialModel, old: Revision | None, exchanges: Exchanges
    ) -> tuple[str | None, list[str]]:
        """Runs the tests and the other requests. Returns TrialResult.answered, and the sentences of the note."""
        spec, answered, note = self._spec, None, None
        tests = stored_tests.with_files(self._store, self._target.tests_to_pass(spec))
        run_tests(
            model.replica, model.name, model.version, tests, finite=Check.FINITE not in spec.skip_checks
        )
        if exchanges.requests:
            found = answerable(model, exchanges.requests, old)
            replay(model, found.requests, spec)
            compared = (
                " as it did in the operator" if any(each.outputs for each in exchanges.requests) else ""
            )
            answered, note = (
                found.answered,
                f"It answered {len(found.requests)} request(s){compared}.{found.note}",
            )
        elif spec.rollback_to:
            answered, note = self._target.answered, "It loaded, which is all that a rollback asks."
        elif not self._target.inspection_key:
            answered, note = probe_on_triton(model, spec, self._target, old)
        notes = [each for each in (f"It passed {len(tests)} test(s)." if tests else None, note) if each]
        return answered, notes or ["It loaded, but was sent no request: give it spec.tests."]

    def _ask_older(self, model: TrialModel, old: Revision | None, exchanges: Exchanges) -> None:
        """Requires any answer from an older version with new files or devices. Only the newest has expected ones."""
        if exchanges.requests:
            replay(model, [Exchange(exchanges.requests[0].inputs)], self._spec)
        elif not (self._target.inspection_key or self._spec.rollback_to):
            probe_on_triton(
                model, self._spec, self._target, old if old and model.version in old.versions else None
            )

    def _evaluate(
        self, changed: dict[str, TrialModel], version: int, ensembles: list[ParentEnsemble]
    ) -> None:
        """Measures each of these models that has an evaluation. They are `version` itself, or ensembles that use it."""
        for task in self._evaluations.tasks:
            if (model := changed.get(task.model)) and task.model not in self._measured:
                from triton_operator.rollout.evaluation.run import (
                    EvaluationRun,  # most operators never need numpy
                )

                run = EvaluationRun(
                    task, self._store.sibling(task.model), self._evaluations.show, self._cancel
                )
                served = partial(self._load_served, model.replica, task.model, version, ensembles)
                self._measured[task.model] = run.measure(
                    model, served, of_ensemble=task.model != self._store.name
                )

    def _load_served(
        self, replica: Replica, model: str, version: int, ensembles: list[ParentEnsemble]
    ) -> TrialModel | None:
        """Loads a copy of the served version of the trial's model, or of an ensemble that uses its `version`.

        If no copy can be made, returns the model that clients use, or None if the replica does not serve it.
        """
        served, loader = self._evaluations.served, self._served_loader
        if not (served and loader):
            return None
        number = version if version in served.served and version != self._target.number else served.number
        if not compare(self._store.live, served, rehash=False, cancel=self._cancel)[1].damaged:
            copy = TrialModel(replica, loader.name_of(number), number)
            with suppress(StallingError):
                loader.create_folder(replica, copy.name, number)
                # If the server dies now, the change's own attempt counts that.
                loader.load_version(replica, copy.name, number, None, cold=False)
                if model == self._store.name:
                    return copy
                if found := self._load_ensembles(copy, served, ensembles, tested=False).get(model):
                    return found
        ready = replica.ready_versions(model)
        return TrialModel(replica, model, max(ready)) if ready else None

    def _load_ensembles(
        self, member: TrialModel, revision: Revision, ensembles: list[ParentEnsemble], *, tested: bool
    ) -> dict[str, TrialModel]:
        """Loads a copy of each ensemble that uses a version of `revision`, wired to `member`, inner ensembles first.

        With `tested`, it also runs their tests. Returns the copies by the ensembles' names.
        """
        loaded = {}
        asked_as = [member.version, *([LATEST] if member.version == revision.number else [])]
        copies = {(self._store.name, version): member.name for version in asked_as}
        for ensemble in ensembles:
            if (config := rewired(ensemble.config, copies)) is None:
                continue
            name = self._loader.name_for([member.name, ensemble.name])
            try:
                self._loader.load_ensemble(member.replica, name, ensemble.version, config)
                run_tests(member.replica, name, ensemble.version, ensemble.tests if tested else ())
            except StallingError as error:
                raise StallingError(
                    Reason.TRIAL_FAILED,
                    f"This would break the ensemble {ensemble.name!r} (TritonModel {ensemble.owner}). "
                    f"{error.message.replace(name, ensemble.name)} If the new answers are right, change that "
                    "ensemble's tests; if they are right only once other members change too, remove them meanwhile.",
                    absent_models=error.absent_models,
                ) from None
            copies |= {(ensemble.name, version): name for version in (ensemble.version, LATEST)}
            loaded[ensemble.name] = TrialModel(member.replica, name, ensemble.version)
        return loaded

    @contextmanager
    def _loaded(self, replica: Replica, version: int, *, cold: bool = False) -> Iterator[TrialModel]:
        """Loads a version for the block, and counts a crash of the server meanwhile. `cold` omits the warm-up."""
        loader = self._loader
        name = loader.name_of(version, cold=cold)
        loader.create_folder(replica, name, version)
        try:
            with self._attempts.watching(name, replica, outlasts_call=True) as attempt:
                loader.load_version(replica, name, version, attempt, cold=cold)
                try:
                    yield TrialModel(replica, name, version)
                except Busy as error:
                    replica.takes_commands()  # raises if the server is paused, which says nothing about the model
                    raise StallingError(
                        Reason.TRIAL_FAILED, f"A request of the trial hangs: {error}."
                    ) from None
        except ModelError as error:
            error.message = error.message.replace(name, self._store.name)
            refused = error.reason is Reason.LOAD_FAILED and not isinstance(error, KillsServer)
            if failed_import(error.message) and self._target.format in (Format.PYTHON, Format.PYFUNC):
                error.message += _IMPORT_ADVICE
            elif refused and self._target.format is Format.PYTHON and not unsuited_packages(error.message):
                error.message += _LOAD_ADVICE
            raise
