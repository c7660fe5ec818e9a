"""The operator as the transfer benchmark measures it: already running, and timed from apply to `Deployed`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Self

from kubernetes.client import CustomObjectsApi
from kubernetes.watch import Watch

from dev.bench.downloaders import Job, Sample, manifest, peak_mb
from dev.cluster import Cluster
from dev.process import wait_until
from dev.running import Operator
from triton_operator.api.resource import GROUP, PLURAL, VERSION

_MODELS = (GROUP, VERSION, "default", PLURAL)
_CPU = "process_cpu_seconds_total"
_TIMEOUT = 300


class RunningOperator:
    """An operator with no Triton, whose own store is the job's endpoint and whose volume is the job's target."""

    def __init__(self, cluster: Cluster, job: Job) -> None:
        self._api, self._volume = CustomObjectsApi(cluster.api), job.target
        self._names = (f"bench-{number}" for number in count())
        self.operator = Operator(
            cluster.operator_kubeconfig,
            job.target,
            job.target.with_name("operator.log"),
            ["--namespace=default", "--settle-time=30s"],  # the default, which Operator would turn off
            env=job.environment(),
        )

    def __enter__(self) -> Self:
        self.operator.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.operator.process.stop()

    @contextmanager
    def deployed(self, uri: str, size: int) -> Iterator[Sample]:
        """Applies a new model, and deletes it afterwards. Raises unless all its `size` bytes were downloaded."""
        name, downloaded = next(self._names), "triton_operator_downloaded_bytes_total"
        cpu_before, bytes_before = self.operator.metric(_CPU), self.operator.metric(downloaded)
        started = time.perf_counter()
        created = self._api.create_namespaced_custom_object(*_MODELS, manifest(name, uri))
        self._wait_until_deployed(name, created["metadata"]["resourceVersion"])
        seconds = time.perf_counter() - started
        cpu_seconds = self.operator.metric(_CPU) - cpu_before
        if (got := self.operator.metric(downloaded) - bytes_before) < size:
            raise RuntimeError(f"the operator downloaded {got:.0f} of {size} bytes")
        yield Sample(seconds, cpu_seconds, peak_mb(self.operator.process.pid))
        self._api.delete_namespaced_custom_object(*_MODELS, name)
        wait_until(self._is_empty, _TIMEOUT, f"{name} to be deleted")

    def _wait_until_deployed(self, name: str, resource_version: str) -> None:
        for event in Watch().stream(
            self._api.list_namespaced_custom_object,
            *_MODELS,
            field_selector=f"metadata.name={name}",
            resource_version=resource_version,
            timeout_seconds=_TIMEOUT,
        ):
            conditions = event["raw_object"].get("status", {}).get("conditions", ())
            holding = {each["type"]: each for each in conditions if each["status"] == "True"}
            if "Deployed" in holding:
                return
            if "Stalled" in holding:
                raise RuntimeError(f"{name} is stalled: {holding['Stalled']['message']}")
        raise TimeoutError(f"{name} was not deployed in {_TIMEOUT} s")

    def _is_empty(self) -> bool:
        if self._api.list_namespaced_custom_object(*_MODELS)["items"]:
            return False
        return not any(name.endswith(".bin") for _, _, names in os.walk(self._volume) for name in names)
