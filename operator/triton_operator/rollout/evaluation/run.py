"""Carries out one EvaluationTask on models that a trial has loaded."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice

from triton_operator.api.evaluation import Metric
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError
from triton_operator.repository import evaluation_files
from triton_operator.repository.digest import hash_value
from triton_operator.repository.evaluation_report import Measurement
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.evaluation.answers import Answers
from triton_operator.rollout.evaluation.client import ModelClient
from triton_operator.rollout.evaluation.dataset import Dataset
from triton_operator.rollout.evaluation.latency import median_latencies
from triton_operator.rollout.evaluation.quality import Predictions, choose_outputs
from triton_operator.rollout.evaluation.tables import Array
from triton_operator.rollout.evaluation.task import EvaluatedModel, EvaluationTask, ShowProgress
from triton_operator.rollout.evaluation.verdict import missed_bounds
from triton_operator.rollout.trial.replay import TrialModel

_TIMED_ROWS = 32
_PROGRESS_SECONDS = 0.5
_DO_WITHOUT = " To do without it, require only min and max of a metric other than Agreement."


class _NotServed(Exception):
    """The replica has no served version to ask."""


class _Side:
    """The change or the served version. Its model is loaded only if its answers are not on the volume already."""

    def __init__(
        self, run: "EvaluationRun", role: str, subject: EvaluatedModel, load: Callable[[], TrialModel | None]
    ) -> None:
        self.role, self.subject = role, subject
        task = run.task
        self.key = hash_value([subject.content, task.data.digest, task.settings.target])

        @cache
        def connect() -> tuple[ModelClient, Dataset]:
            if not (model := load()):
                raise _NotServed
            client = ModelClient(model, mixes_rows=subject.mixes_rows)
            path = evaluation_files.data_path(run.store, task.data)
            return client, Dataset(path, task.settings, client.inputs, run.cancel)

        self.connect = connect


class EvaluationRun:
    """`store` is that of the task's model, and has the data."""

    def __init__(
        self, task: EvaluationTask, store: ModelStore, show: ShowProgress, cancel: Cancellation
    ) -> None:
        self.task, self.store, self._show, self.cancel = task, store, show, cancel

    def measure(
        self, changed: TrialModel, load_served: Callable[[], TrialModel | None], *, of_ensemble: bool
    ) -> Measurement:
        """Computes the metrics. Raises EvaluationFailed if the data does not fit a model that a bound needs."""
        task, settings = self.task, self.task.settings
        change = _Side(self, "the change", task.change, lambda: changed)
        served = task.served and _Side(self, "the served version", task.served, load_served)
        evaluation_files.keep_only(self.store, task.data, [side.key for side in (change, served) if side])
        model = f"ensemble {task.model!r}" if of_ensemble else "model"
        with self._explained(f"The {model}"):
            self._show(f"Reading {settings.shown}.")
            self._targets = change.connect()[1].targets()
            ours = self._predictions(change)
            figures = ours.quality() if ours else {}
            timed = [self._timed_call(change)] if Metric.LATENCY in settings.metrics else []
        served_figures = None
        optional = () if settings.needs_served_version else (StallingError,)
        if served:
            with (
                suppress(_NotServed, *optional),
                self._explained(f"The served version of the {model}", _DO_WITHOUT),
            ):
                theirs = self._predictions(served)
                found = theirs.quality() if theirs else {}
                if ours and theirs and Metric.AGREEMENT in settings.metrics:
                    figures[Metric.AGREEMENT] = ours.agreement_with(theirs)
                timed += [self._timed_call(served)] if timed else []
                served_figures = found
        if timed:
            self._show("Measuring the latency.")
            figures[Metric.LATENCY], *rest = median_latencies(
                timed, lambda *medians: not missed_bounds(settings, Metric.LATENCY, *medians), self.cancel
            )
            if rest and served_figures is not None:
                served_figures[Metric.LATENCY] = rest[0]
        return Measurement(task.model, self._targets.rows, figures, served_figures)

    @contextmanager
    def _explained(self, subject: str, advice: str = "") -> Iterator[None]:
        """Adds to an error which model and which file it is about."""
        try:
            yield
        except StallingError as error:
            if error.reason in (Reason.EVALUATION_FAILED, Reason.LIMIT_EXCEEDED):
                error.message = (
                    f"{subject} cannot be evaluated on {self.task.settings.shown}. {error.message}{advice}"
                )
            raise

    def _predictions(self, side: _Side) -> Predictions | None:
        """Returns a side's answers to all rows, or None if only its latency is required."""
        settings, labels = self.task.settings, side.subject.labels
        if settings.metrics == [Metric.LATENCY]:
            return None
        folder = evaluation_files.answers_folder(self.store, side.key)
        answers = Answers.load(folder)
        ports = answers.ports if answers else side.connect()[0].outputs
        needed = {port.name for port in choose_outputs(settings, ports, labels).values()}
        if not (answers and needed <= answers.names):
            answers = Answers.record(folder, ports, self._targets.rows, self._batches(side, needed))
        return Predictions(settings, answers, labels, self._targets)

    def _batches(self, side: _Side, outputs: set[str]) -> Iterator[dict[str, Array]]:
        (client, data), done, shown = side.connect(), 0, 0.0
        for rows, answer in client.answers(data, sorted(outputs), self.cancel):
            yield answer
            done += rows
            if time.monotonic() - shown > _PROGRESS_SECONDS:
                self._show(f"Evaluating {side.role}: {done} of {self._targets.rows} rows.")
                shown = time.monotonic()

    def _timed_call(self, side: _Side) -> Callable[[int], object]:
        """Returns a call that sends one of the first rows. Equal turns send equal rows to both sides."""
        client, data = side.connect()
        rows = ((block, row) for block in data.blocks() for row in range(block.rows))
        requests = [client.request(block, row, 1) for block, row in islice(rows, _TIMED_ROWS)]
        for index, request in enumerate(requests):
            client.ask(request, index + 1, 1)
        return lambda turn: client.ask(requests[turn % len(requests)], turn % len(requests) + 1, 1)
