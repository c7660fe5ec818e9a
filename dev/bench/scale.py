"""The operator with thousands of models, and with small ones among large downloads.

`scale:PART` runs one of PARTS alone.
"""

import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from kubernetes.client import CustomObjectsApi

from dev.cluster import Cluster
from dev.minio import Minio
from dev.process import wait_until
from dev.proxy import Proxy
from dev.running import Mirror, Operator
from dev.samples import model_manifest, python_scaler, secret_manifest, torchscript_scaler, upload
from triton_operator.api.resource import GROUP, PLURAL, VERSION
from triton_operator.api.status import Status

# Long enough that every model has had a pass at the default interval.
IDLE_SECONDS = int(os.environ.get("IDLE_SECONDS", 330))
CPU = "process_cpu_seconds_total"


class Bench:
    def __init__(self, stack: ExitStack) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.cluster = stack.enter_context(Cluster(self.folder / "cluster"))
        self.cluster.install_crd()
        self.minio = stack.enter_context(Minio(self.folder / "minio"))
        self.bucket = self.minio.create_bucket("models")
        self.api = CustomObjectsApi(self.cluster.api)

    def namespace(self, name: str, **secret: str) -> None:
        self.cluster.kubectl("create", "namespace", name)
        self.cluster.apply(secret_manifest(self.minio, name, "s3", **secret))

    def create(self, namespace: str, name: str, uri: str) -> None:
        self.api.create_namespaced_custom_object(
            GROUP, VERSION, namespace, PLURAL, model_manifest(name, uri, namespace)
        )

    def edit(self, namespace: str, name: str, uri: str) -> None:
        patch = [{"op": "replace", "path": "/spec/source/uri", "value": uri}]
        self.api.patch_namespaced_custom_object(
            GROUP, VERSION, namespace, PLURAL, name, patch, _content_type="application/json-patch+json"
        )

    def operator(self, namespace: str, more_flags: Sequence[str] = ()) -> Operator:
        flags = [f"--namespace={namespace}", *more_flags]
        return Operator(
            self.cluster.operator_kubeconfig, self.folder / namespace, self.folder / "operator.log", flags
        )

    def status(self, namespace: str, name: str) -> dict[str, object]:
        return dict(self.api.get_namespaced_custom_object(GROUP, VERSION, namespace, PLURAL, name)["status"])

    def writes(self) -> int:
        mine = (entry for entry in self.cluster.audit() if entry["user"]["username"] == "operator")
        return sum(entry["verb"] not in ("get", "list", "watch") for entry in mine)


def megabytes(running: Operator | Mirror, field: str) -> float:
    status = Path(f"/proc/{running.process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def until_ready(operator: Operator, count: int) -> None:
    wait_until(
        lambda: operator.metric("triton_operator_models", state="ready") >= count, 900, f"{count} models"
    )


def _changes(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_ctime_ns for path in folder.rglob("*")}


def _python_model(bench: Bench, index: int) -> str:
    return upload(bench.bucket, f"python-{index}", python_scaler(index))


def _traced_model(bench: Bench, index: int) -> str:
    bench.bucket.put(f"traced-{index}.pt", torchscript_scaler(index + 1))
    return bench.bucket.uri(f"traced-{index}.pt")


def _apply_many(bench: Bench, namespace: str, uris: Sequence[str]) -> None:
    bench.namespace(namespace)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: bench.create(namespace, f"m{index}", uris[index]), range(len(uris))))


@contextmanager
def _cold_start(
    bench: Bench, kind: str, count: int, source: Callable[[Bench, int], str]
) -> Iterator[Operator]:
    namespace = f"{kind.lower()}-{count}"
    _apply_many(bench, namespace, [source(bench, index) for index in range(count)])
    started = time.monotonic()
    with bench.operator(namespace) as operator:
        until_ready(operator, count)
        seconds, peak = time.monotonic() - started, megabytes(operator, "VmHWM")
        print(
            f"| {count:,} {kind} models to Ready | "
            f"{seconds:.1f} s, {seconds / count * 1000:.0f} ms each, "
            f"{operator.metric(CPU) / count * 1000:.1f} ms of CPU each, {peak:.0f} MB |"
        )
        yield operator


def _torchscript(bench: Bench) -> None:
    for count in (100, 1000):
        with _cold_start(bench, "TorchScript", count, _traced_model):
            pass


def _python(bench: Bench) -> None:
    with _cold_start(bench, "Python", 100, _python_model):
        pass
    repository = bench.folder / "python-1000" / "repository"
    with _cold_start(bench, "Python", 1000, _python_model) as operator:
        time.sleep(5)
        names = (
            CPU,
            "triton_operator_downloaded_bytes_total",
            "triton_operator_passes_total",
        )
        writes, memory, before = (
            bench.writes(),
            megabytes(operator, "VmRSS"),
            [operator.metric(name) for name in names],
        )
        time.sleep(IDLE_SECONDS)
        cpu, downloaded, passes = (
            operator.metric(name) - old for name, old in zip(names, before, strict=True)
        )
        print(
            f"| Idle at 1,000 for {IDLE_SECONDS} s | {passes:.0f} passes, {bench.writes() - writes} API writes, "
            f"{downloaded:.0f} bytes downloaded, {cpu / IDLE_SECONDS:.1%} of a core, "
            f"{cpu / max(passes, 1) * 1000:.1f} ms of CPU a pass, "
            f"{memory:.0f} MB to {megabytes(operator, 'VmRSS'):.0f} MB |"
        )
    writes, files, started = bench.writes(), _changes(repository), time.monotonic()
    with bench.operator("python-1000") as operator:
        until_ready(operator, 1000)
        seconds, touched = time.monotonic() - started, len(dict(files.items() ^ _changes(repository).items()))
        print(
            f"| Restart at 1,000 | {seconds:.1f} s, {operator.metric(names[1]):.0f} bytes downloaded, "
            f"{touched} files touched, {bench.writes() - writes} API writes |"
        )


def _pass_starts(bench: Bench, namespace: str, audit_offset: int) -> dict[str, list[float]]:
    """Gives the times at which each resource's passes began. A pass begins by reading its resource."""
    starts = defaultdict(list)
    with (bench.cluster.folder / "audit.log").open() as audit:
        audit.seek(audit_offset)
        _, *lines, _ = audit.read().split("\n")  # the first and the last line may be incomplete
    for entry in (json.loads(line) for line in lines if f"/{namespace}/{PLURAL}/" in line):
        if (entry["verb"], entry["user"]["username"]) == ("get", "operator"):
            received = datetime.fromisoformat(entry["requestReceivedTimestamp"])
            starts[entry["objectRef"]["name"]].append(received.timestamp())
    return starts


def _waits(bench: Bench, namespace: str, operator: Operator, label: str, first_edited: int) -> str:
    """Edits a model and applies a new one each second, beside a model that fails. Says how long their passes waited."""
    offset = (bench.cluster.folder / "audit.log").stat().st_size
    uri, failing = bench.bucket.uri("python-0/"), f"{label}-failing"
    edits, additions = dict[str, float](), dict[str, float]()
    for index in range(8):
        edits[edited := f"m{first_edited + index}"] = time.time()
        bench.edit(namespace, edited, uri)
        additions[added := f"{label}-{index}"] = time.time()
        bench.create(namespace, added, uri)
        if not index:
            bench.create(namespace, failing, bench.bucket.uri("missing/"))
        time.sleep(1)
    passes = operator.metric("triton_operator_passes_total")
    while True:
        starts = _pass_starts(bench, namespace, offset)
        waits = {
            name: next((start - asked for start in starts[name] if start > asked), None)
            for name, asked in (edits | additions).items()
        }
        if None not in waits.values() and len(starts[failing]) > 3:
            break
        time.sleep(5)
    bench.api.delete_namespaced_custom_object(GROUP, VERSION, namespace, PLURAL, failing)
    # The first retries are due after 1, 2 and 4 s. What is left includes the failed pass, and a jitter of up to 10%.
    late = [after - before - 2**index for index, (before, after) in enumerate(pairwise(starts[failing][:4]))]

    def summary(seconds: Sequence[float]) -> str:
        return f"median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s"

    return (
        f"an edit: {summary([waits[name] or 0 for name in edits])}; "
        f"a new model: {summary([waits[name] or 0 for name in additions])}; "
        f"a due retry: {summary(late)}; {passes:,.0f} passes had ended"
    )


def _queues(bench: Bench, count: int = 5000) -> None:
    """Measures how soon a pass starts while thousands of others wait: first those of new models, then routine ones."""
    namespace = "queues"
    _python_model(bench, 0)
    _apply_many(bench, namespace, [_python_model(bench, 1)] * count)
    for label, situation, first_edited in (
        ("cold", f"{count:,} new models", count // 2),
        ("restart", f"the passes of a restart with {count:,}", count // 2 + 100),
    ):
        started = time.monotonic()
        with bench.operator(namespace) as operator:
            start_up = time.monotonic() - started
            print(f"| Until a pass starts, behind {situation} | ", end="")
            print(f"{_waits(bench, namespace, operator, label, first_edited)} |")
            until_ready(operator, count)
            print(
                f"| All of {situation} | the operator is ready after {start_up:.1f} s, and the models after "
                f"{time.monotonic() - started:.0f} s; {operator.metric(CPU) / count * 1000:.1f} ms of CPU each, "
                f"{megabytes(operator, 'VmHWM'):.0f} MB |"
            )


def _timed(action: Callable[[], object], done: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    while not done():
        if time.monotonic() - started > 120:
            raise TimeoutError
        time.sleep(0.02)
    return time.monotonic() - started


def _among_large_downloads(bench: Bench, proxy: Proxy) -> None:
    space = "busy"
    bench.namespace(space, AWS_ENDPOINT_URL=proxy.endpoint)
    large = upload(bench.bucket, "large", python_scaler(1) | {"weights": os.urandom(1 << 30)})
    small = upload(bench.bucket, "small", python_scaler(2))

    def ready(name: str) -> bool:
        return Status.model_validate(bench.status(space, name)).holds("Ready")

    def to_ready(name: str, uri: str) -> float:
        return _timed(lambda: bench.create(space, name, uri), lambda: ready(name))

    def edit(name: str) -> float:
        return _timed(lambda: bench.edit(space, name, small), lambda: ready(name))

    def delete(name: str) -> float:
        selector = f"metadata.name={name}"
        return _timed(
            lambda: bench.api.delete_namespaced_custom_object(GROUP, VERSION, space, PLURAL, name),
            lambda: (
                not bench.api.list_namespaced_custom_object(
                    GROUP, VERSION, space, PLURAL, field_selector=selector
                )["items"]
            ),
        )

    def row(work: str, times: list[float]) -> None:
        print(
            f"| {work} | median {statistics.median(times):.2f} s, worst {max(times):.2f} s, of {len(times)} |"
        )

    with bench.operator(space):
        for factor in range(1, 7):
            bench.bucket.put(f"second-{factor}.pt", torchscript_scaler(-factor))
        first, *later = (
            to_ready(f"traced-{factor}", bench.bucket.uri(f"second-{factor}.pt")) for factor in range(1, 7)
        )
        print(f"| The first small traced model, apply to Ready | {first:.2f} s |")
        row("A later small traced model, apply to Ready", later)
        for index in range(8):
            bench.create(space, f"large-{index}", large)
        wait_until(lambda: all("progress" in bench.status(space, f"large-{index}") for index in range(8)))
        row(
            "A small model behind eight large downloads",
            [to_ready(f"small-{index}", small) for index in range(5)],
        )
        row("An edit during a large download, to Ready", [edit(f"large-{index}") for index in range(4)])
        row("A delete during a large download, to gone", [delete(f"large-{index}") for index in range(4, 8)])


def _downloads(bench: Bench) -> None:
    # The cap keeps the large downloads going for as long as the measurements take.
    with Proxy(bench.minio.endpoint, bytes_per_second=4e6) as proxy:
        _among_large_downloads(bench, proxy)


PARTS: dict[str, Callable[[Bench], None]] = {
    "downloads": _downloads,
    "torchscript": _torchscript,
    "python": _python,
    "queues": _queues,
}


def run(*parts: str) -> None:
    with ExitStack() as stack:
        bench = Bench(stack)
        print("| Work | Result |\n|---|---|")
        for part in parts or PARTS:
            PARTS[part](bench)
