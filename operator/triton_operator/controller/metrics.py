"""The operator's Prometheus metrics: its passes, its volume, and the state of each resource."""

import shutil
import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from triton_operator.api.resource import TritonModel
from triton_operator.api.status import EvaluationStatus
from triton_operator.errors import Reason

_PREFIX = "triton_operator"
_STATES = ("ready", "reconciling", "stalled", "suspended")


@dataclass(frozen=True)
class _ResourceState:
    """What the metrics say of one resource, as of the end of its last pass."""

    model: str
    state: str
    problem: Reason | None
    version: int | None
    evaluation: EvaluationStatus | None
    awaits_approval: bool


class Metrics(Collector):
    """The registry behind /metrics, and the values that it reports."""

    def __init__(self, volume: Path, downloaded_bytes: Callable[[], int]) -> None:
        self._volume, self._downloaded_bytes = volume, downloaded_bytes
        self._resources: dict[str, _ResourceState] = {}
        self._rollback_times: dict[str, float] = {}
        registry = self.registry = CollectorRegistry()
        self.passes = Counter(f"{_PREFIX}_passes", "Passes, by result.", ["result"], registry=registry)
        self.errors = Counter(f"{_PREFIX}_errors", "Failed passes, by reason.", ["reason"], registry=registry)
        self._rollbacks = Counter(f"{_PREFIX}_rollbacks", "Versions that were withdrawn.", registry=registry)
        self.durations = Histogram(
            f"{_PREFIX}_pass_duration_seconds",
            "How long passes took.",
            buckets=(0.05, 0.25, 1, 5, 30, 120, 600, 3600),
            registry=registry,
        )
        # A series that appears with its first error shows no increase.
        for reason in Reason:
            self.errors.labels(reason)
        for result in ("success", "error", "cancelled"):
            self.passes.labels(result)
        ProcessCollector(registry=registry)
        registry.register(self)

    def note_pass(self, resource: TritonModel, problem: Reason | None = None) -> None:
        """Takes a resource's series from the status that a pass has just written."""
        status = resource.status
        state = "stalled" if status.holds("Stalled") else "ready" if status.holds("Ready") else "reconciling"
        self._resources[resource.metadata.owner] = _ResourceState(
            resource.model_name,
            "suspended" if resource.spec.suspend and not resource.metadata.deletion_timestamp else state,
            problem,
            status.version if status.deployed else None,
            status.evaluation,
            status.candidate is not None,
        )

    def note_rollback(self, key: str) -> None:
        self._rollbacks.inc()
        self._rollback_times[key] = time.time()

    def forget(self, key: str) -> None:
        self._resources.pop(key, None)
        self._rollback_times.pop(key, None)

    def _collect_by_resource(self, resources: dict[str, _ResourceState]) -> Iterator[Metric]:
        def family(name: str, description: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"{_PREFIX}_{name}", description, labels=["resource", "model", *labels])

        states = family("model_state", "1 for the state that the resource is in.", "state")
        problems = family("model_problem", "1 for the reason with which the last pass failed.", "reason")
        versions = family("model_version", "The published version.")
        rollbacks = family("model_rollback_timestamp_seconds", "When a version was last withdrawn.")
        values = family("evaluation", "The figures of the last evaluation.", "metric", "ensemble", "of")
        passed = family("evaluation_passed", "Whether the last evaluation met every bound.")
        waiting = family("awaiting_approval", "1 while a candidate waits for approval.")
        for key, resource in resources.items():
            names = [key, resource.model]
            states.add_metric([*names, resource.state], 1)
            if resource.problem:
                problems.add_metric([*names, resource.problem], 1)
            if resource.version is not None:
                versions.add_metric(names, resource.version)
            if when := self._rollback_times.get(key):
                rollbacks.add_metric(names, when)
            if resource.awaits_approval:
                waiting.add_metric(names, 1)
            if resource.evaluation:
                passed.add_metric(names, resource.evaluation.passed)
                for each in resource.evaluation.metrics or ():
                    for side, value in (("evaluated", each.value), ("served", each.served)):
                        if value is not None:
                            values.add_metric([*names, each.metric, each.ensemble or "", side], value)
        yield from (states, problems, versions, rollbacks, values, passed, waiting)

    def collect(self) -> Iterator[Metric]:
        resources = self._resources.copy()
        models = GaugeMetricFamily(f"{_PREFIX}_models", "TritonModels, by state.", labels=["state"])
        tally = Tally(each.state for each in resources.values())
        for state in _STATES:
            models.add_metric([state], tally[state])
        yield models
        yield from self._collect_by_resource(resources)
        yield CounterMetricFamily(
            f"{_PREFIX}_downloaded_bytes", "Bytes pulled from sources.", self._downloaded_bytes()
        )
        with suppress(OSError):
            usage = shutil.disk_usage(self._volume)
            yield GaugeMetricFamily(f"{_PREFIX}_volume_free_bytes", "Free space on the volume.", usage.free)
            yield GaugeMetricFamily(f"{_PREFIX}_volume_size_bytes", "The size of the volume.", usage.total)
