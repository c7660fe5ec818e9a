"""Serves a model on the local stack, updates it, and rolls a broken update back."""

import argparse
import shlex
import signal
import sys
import tempfile
import textwrap
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from dev import ROOT
from dev.cluster import Cluster
from dev.minio import Minio
from dev.progress import waiting
from dev.running import Operator
from dev.samples import ask, secret_manifest, torchscript_scaler
from dev.tools import STACK, binary, why_triton_cannot_run
from dev.triton import Triton
from triton_operator.api.status import Status

MANIFEST = Path("examples/quickstart.yaml")
MODEL = "scaler"
ENVIRONMENT = STACK / "demo.env"
_WIDTH = 100
# A valid config, which only the server can refuse.
BROKEN_CONFIG = {"instanceGroup": [{"kind": "KIND_GPU", "gpus": [99]}]}


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


@dataclass(frozen=True)
class Stack:
    cluster: Cluster
    minio: Minio
    triton: Triton | None


def start(running: ExitStack, folder: Path) -> Stack:
    volume, triton = folder / "volume", None
    cluster = running.enter_context(Cluster(folder / "cluster"))
    cluster.install_crd()
    minio = running.enter_context(Minio(folder / "minio"))
    if not why_triton_cannot_run():
        triton = running.enter_context(Triton(volume / "repository", folder / "triton"))
    flags = ["--namespace=default", *([f"--triton-url={triton.url}"] if triton else [])]
    running.enter_context(Operator(cluster.operator_kubeconfig, volume, folder / "operator.log", flags))
    cluster.apply(secret_manifest(minio, name="minio"))
    return Stack(cluster, minio, triton)


def tell_story(stack: Stack) -> None:
    cluster, triton, bucket = stack.cluster, stack.triton, stack.minio.create_bucket("models")
    manifest = yaml.safe_load((ROOT / MANIFEST).read_text())

    def apply(key: str, factor: int, until: str, **spec: object) -> Status:
        manifest["spec"]["source"]["uri"] = bucket.uri(key)
        with waiting("Waiting for the operator"):
            bucket.put(key, torchscript_scaler(factor))
            cluster.apply(manifest | {"spec": manifest["spec"] | spec})
            cluster.kubectl("wait", f"tm/{MODEL}", f"--for=condition={until}", "--timeout=180s")
        print(f"$ kubectl get tm\n{cluster.kubectl('get', 'tm').stdout}", end="")
        return Status.model_validate(cluster.get("tm", MODEL)["status"])

    def request() -> None:
        if triton:
            print(f"Asked for 1, Triton answers {ask(triton, MODEL):g}.", flush=True)

    say(f"A traced model that doubles its input is in the bucket. Apply {MANIFEST}:")
    print(yaml.safe_dump({"spec": manifest["spec"]}, sort_keys=False), end="", flush=True)
    signature = apply("scaler/model.pt", 2, "Ready").signature
    assert signature
    tensors = [
        f"{each.name} {each.data_type} {each.shape}" for each in (*signature.inputs, *signature.outputs)
    ]
    print(f"The operator ran the model to write its config.pbtxt: {' -> '.join(tensors)}.")
    request()

    say("An update: the URI now names a model that triples.")
    apply("scaler/triple.pt", 3, "Ready")
    request()

    if triton:
        say("A broken update: it asks for a GPU that Triton does not have.")
        stalled = apply("scaler/triple.pt", 3, "Stalled", config=BROKEN_CONFIG).condition("Stalled")
        assert stalled
        print(textwrap.fill(stalled.message, _WIDTH))
        request()


def stay_up(stack: Stack) -> None:
    """Writes a file that points a shell at the stack, and waits for Ctrl-C."""
    variables = stack.minio.environment() | {"KUBECONFIG": str(stack.cluster.kubeconfig)}
    variables |= {"TRITON_URL": stack.triton.url} if stack.triton else {}
    programs = f"{Path(sys.executable).parent}:{binary('kubectl').parent}"
    exports = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    ENVIRONMENT.write_text("".join([*exports, f'export PATH={shlex.quote(programs)}:"$PATH"\n']))
    say("The stack stays up until Ctrl-C. In another shell, in this folder, run:")
    print(f"source {ENVIRONMENT.relative_to(ROOT)}", flush=True)
    try:
        signal.pause()
    finally:
        ENVIRONMENT.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dev.demo", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="stay up until Ctrl-C")
    keep = parser.parse_args().keep
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as running:
        print("== A real API server, MinIO, Triton and the operator start on loopback.", flush=True)
        with waiting("Starting"):
            stack = start(running, Path(running.enter_context(tempfile.TemporaryDirectory(prefix="demo-"))))
        tell_story(stack)
        if keep:
            stay_up(stack)
        else:
            say("To serve a model of your own, follow docs/tutorial.md.")


if __name__ == "__main__":
    main()
