"""Serves a model on the local stack, updates it, and rolls a broken update back."""

import argparse
import signal
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import yaml

from dev import ROOT
from dev.cluster import Cluster
from dev.minio import Minio
from dev.process import wait_until
from dev.running import Operator
from dev.samples import ask, secret_manifest, torchscript_scaler
from dev.tools import binary, why_triton_cannot_run
from dev.triton import Triton

MANIFEST = Path("examples/quickstart.yaml")
MODEL = "scaler"
# A valid config, which only the server can refuse.
BROKEN_CONFIG = {"instanceGroup": [{"kind": "KIND_GPU", "gpus": [99]}]}


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def demo(stack: ExitStack, folder: Path) -> tuple[Cluster, Triton | None]:
    say("Starting etcd, kube-apiserver, MinIO, Triton and the operator on loopback")
    cluster = stack.enter_context(Cluster(folder / "cluster"))
    cluster.install_crd()
    minio = stack.enter_context(Minio(folder / "minio"))
    triton = None
    if reason := why_triton_cannot_run():
        print(f"Going on without Triton: {reason}")
    else:
        triton = stack.enter_context(Triton(folder / "volume" / "repository", folder / "triton"))
    flags = ["--namespace=default", *([f"--triton-url={triton.url}"] if triton else [])]
    stack.enter_context(
        Operator(cluster.operator_kubeconfig, folder / "volume", folder / "operator.log", flags)
    )
    cluster.apply(secret_manifest(minio, name="minio"))
    bucket = minio.create_bucket("models")

    def kubectl(*arguments: str) -> None:
        print(f"$ kubectl {' '.join(arguments)}", flush=True)
        print(cluster.kubectl(*arguments).stdout, end="", flush=True)

    def show(condition: str) -> None:
        kubectl("wait", f"tm/{MODEL}", f"--for=condition={condition}", "--timeout=180s")
        kubectl("get", "tm")
        if triton:
            print(f"Triton answers 1 with {ask(triton, MODEL):g}")

    def edit(**spec: object) -> None:
        manifest = yaml.safe_load((ROOT / MANIFEST).read_text())
        manifest["spec"]["source"]["uri"] = bucket.uri("scaler/triple.pt")
        manifest["spec"] |= spec
        cluster.apply(manifest)

    say("Uploading a traced model that doubles its input, and applying a manifest")
    bucket.put("scaler/model.pt", torchscript_scaler(2))
    print((ROOT / MANIFEST).read_text())
    kubectl("apply", "-f", str(ROOT / MANIFEST))
    show("Ready")
    say("The generated config.pbtxt")
    print((folder / "volume" / "repository" / MODEL / "config.pbtxt").read_text(), end="")

    say("An update: the URI now names a model that triples")
    bucket.put("scaler/triple.pt", torchscript_scaler(3))
    edit()
    show("Ready")

    if triton:
        say("A broken update: it asks for a GPU that Triton does not have")
        edit(config=BROKEN_CONFIG)
        show("Stalled")
        wait_until(lambda: cluster.get("events", "--field-selector=reason=RolledBack")["items"])
        kubectl(
            "get",
            "events",
            "-o",
            "custom-columns=REASON:.reason,MESSAGE:.message",
            "--sort-by=.lastTimestamp",
        )
    return cluster, triton


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dev.demo", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="stay up until Ctrl-C")
    keep = parser.parse_args().keep
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        cluster, triton = demo(stack, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="demo-"))))
        if keep:
            say("The stack stays up until Ctrl-C")
            print(f"export KUBECONFIG={cluster.kubeconfig} PATH={binary('kubectl').parent}:$PATH", flush=True)
            print(f"# Triton: {triton.url if triton else 'not running'}", flush=True)
            signal.pause()
        say("Cleaning up")


if __name__ == "__main__":
    main()
