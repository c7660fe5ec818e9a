"""The operator with a thousand models, and with small ones among large downloads."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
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

IDLE_SECONDS = int(
    os.environ.get("IDLE_SECONDS", 330)
)  # so that every model has had a pass at the default interval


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
        lambda: operator.metric("triton_operator_models", state="ready") == count, 900, f"{count} models"
    )


def _changes(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_ctime_ns for path in folder.rglob("*")}


@contextmanager
def _cold_start(bench: Bench, kind: str, count: int, source: Callable[[int], str]) -> Iterator[Operator]:
    namespace = f"{kind.lower()}-{count}"
    bench.namespace(namespace)
    uris = [source(index) for index in range(count)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: bench.create(namespace, f"m{index}", uris[index]), range(count)))
    started = time.monotonic()
    with bench.operator(namespace) as operator:
        until_ready(operator, count)
        seconds, peak = time.monotonic() - started, megabytes(operator, "VmHWM")
        print(
            f"| {count:,} {kind} models to Ready | "
            f"{seconds:.1f} s, {seconds / count * 1000:.0f} ms each, {peak:.0f} MB |"
        )
        yield operator


def _many(bench: Bench) -> None:
    def python(index: int) -> str:
        return upload(bench.bucket, f"python-{index}", python_scaler(index))

    def traced(index: int) -> str:
        bench.bucket.put(f"traced-{index}.pt", torchscript_scaler(index + 1))
        return bench.bucket.uri(f"traced-{index}.pt")

    for kind, count, source in (
        ("TorchScript", 100, traced),
        ("TorchScript", 1000, traced),
        ("Python", 100, python),
    ):
        with _cold_start(bench, kind, count, source):
            pass
    repository = bench.folder / "python-1000" / "repository"
    with _cold_start(bench, "Python", 1000, python) as operator:
        time.sleep(5)
        names = (
            "process_cpu_seconds_total",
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
        patch = [{"op": "replace", "path": "/spec/source/uri", "value": small}]
        return _timed(
            lambda: bench.api.patch_namespaced_custom_object(
                GROUP, VERSION, space, PLURAL, name, patch, _content_type="application/json-patch+json"
            ),
            lambda: ready(name),
        )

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


def run() -> None:
    with ExitStack() as stack:
        bench = Bench(stack)
        print("| Work | Result |\n|---|---|")
        # The cap keeps the large downloads going for as long as the measurements take.
        with Proxy(bench.minio.endpoint, bytes_per_second=4e6) as proxy:
            _among_large_downloads(bench, proxy)
        _many(bench)
