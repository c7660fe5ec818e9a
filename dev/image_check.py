"""Builds the Dockerfile and has the image serve a model: `make image-check`.

The chart's operator container runs in the image, as the image's user, logged in with its service
account's token. A Triton under another UID reads what it publishes.

Needs root, buildah and debootstrap, but no Docker and no image registry: the base is a bootstrapped
Debian, and wheels are downloaded beforehand with this machine's pip settings.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dev import ROOT, tools
from dev.chart import Release
from dev.cluster import Cluster
from dev.minio import Minio
from dev.pods import Launch, Pod
from dev.process import HOST, Process, answers, free_port
from dev.triton import Triton

DEBIAN = ("bookworm", "python3,python3-venv,ca-certificates")
DEBIAN_PYTHON = "3.11"
TORCH = "torch==2.13.0+cpu"
TRITON_UID = 1000
# Not through /var/run: buildah follows that link out of the container when it makes the mount point.
SERVICE_ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"


@dataclass(frozen=True)
class Buildah:
    folder: Path

    def command(self, *args: str | Path) -> list[str]:
        storage = (f"--root={self.folder / 'root'}", f"--runroot={self.folder / 'run'}")
        return ["buildah", *storage, "--storage-driver=vfs", *map(str, args)]

    def __call__(self, *args: str | Path) -> str:
        return subprocess.run(
            self.command(*args), check=True, stdout=subprocess.PIPE, text=True
        ).stdout.strip()

    def process(self, container: str, launch: Launch, *flags: str) -> Process:
        options = [f"--volume={folder}:{path}" for path, folder in launch.mounts.items()]
        options += [f"--env={name}={value}" for name, value in launch.env.items()]
        command = self.command(
            "run", "--isolation=chroot", *options, *flags, container, "--", *launch.command
        )
        return Process(command, self.folder / f"{container}.log")


def build(buildah: Buildah) -> None:
    """Leaves the images "base" and "operator"."""
    wheels = buildah.folder / "wheels"
    download = ["download", "--quiet", "--only-binary=:all:", f"--python-version={DEBIAN_PYTHON}"]
    subprocess.run(
        [sys.executable, "-m", "pip", *download, "-d", wheels, TORCH, "hatchling", ROOT], check=True
    )

    base = buildah("from", "scratch")
    buildah("add", base, tools.install_once("debian", DEBIAN, _bootstrap), "/")
    buildah("config", "--env=PIP_NO_INDEX=1", "--env=PIP_FIND_LINKS=/wheels", base)
    buildah("commit", "--rm", "--quiet", base, "base")
    limits = ("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096")
    offline = ("--pull-never", "--build-arg=BASE=localhost/base", f"--volume={wheels}:/wheels:ro")
    subprocess.run(
        buildah.command("build", "--isolation=chroot", *limits, *offline, "--tag=operator", ROOT), check=True
    )


def _bootstrap(folder: Path, pins: Sequence[str]) -> None:
    suite, packages = pins
    subprocess.run(["debootstrap", "--variant=minbase", f"--include={packages}", suite, folder], check=True)


def operator_process(buildah: Buildah, pod: Pod) -> Process:
    launch = pod.launch(pod.spec["containers"][0])
    for writable in ("/models", "/tmp"):  # what fsGroup does
        os.chown(launch.mounts[writable], 0, pod.spec["securityContext"]["fsGroup"])
        launch.mounts[writable].chmod(0o2775)
    account = pod.folder / "account"
    account.mkdir()
    (account / "token").write_text(pod.token())
    (account / "namespace").write_text(pod.namespace)
    shutil.copy(pod.cluster.ca_file, account)
    env = {
        "KUBERNETES_SERVICE_HOST": HOST,
        "KUBERNETES_SERVICE_PORT": str(pod.cluster.port),
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    in_cluster = Launch(launch.command, launch.env | env, launch.mounts | {SERVICE_ACCOUNT: account})
    return buildah.process(buildah("from", "--pull-never", "localhost/operator"), in_cluster)


def triton_process(buildah: Buildah, triton: Triton, folders: Sequence[Path]) -> Process:
    """The local stack's Triton, in a container that sees `folders` and this Python where they are here."""
    container = buildah("from", "--pull-never", "localhost/base")
    buildah("run", "--isolation=chroot", container, "chmod", "755", "/root")  # Python may be installed below
    python = [Path(prefix) for prefix in (sys.base_prefix, sys.prefix) if prefix != "/usr"]
    mounts = {str(folder): folder for folder in (*python, tools.STACK, ROOT / "dev", *folders)}
    launch = Launch(triton.process.command, triton.process.env | {"HOME": "/tmp"}, mounts)
    return buildah.process(container, launch, f"--user={TRITON_UID}:{TRITON_UID}")


def check(buildah: Buildah, folder: Path, stack: ExitStack) -> None:
    import torch

    model, rows = torch.nn.Linear(4, 2).eval(), torch.rand(3, 4)
    torch.jit.trace(model, rows).save(folder / "model.pt")  # type: ignore[no-untyped-call]
    minio = stack.enter_context(Minio(folder / "minio"))
    bucket = minio.create_bucket("models")
    bucket.put("linear/model.pt", folder / "model.pt")

    cluster = stack.enter_context(Cluster(folder / "cluster"))
    cluster.apply(_manifest("v1", "Secret", "s3", {"stringData": minio.environment()}))
    release, port = Release(cluster, "default"), free_port()
    release.install(
        {
            "triton": {"enabled": True},
            "s3": {"secretName": "s3"},
            "sandbox": "required",
            "health": {"port": port},
        }
    )
    pod = release.pod("operator", folder)
    operator = stack.enter_context(operator_process(buildah, pod))
    operator.wait_until_ready(lambda: answers(f"http://{HOST}:{port}/readyz"))

    triton = Triton(pod.claim / "repository", folder / "triton")
    triton.process = triton_process(buildah, triton, [pod.claim, folder / "triton"])
    stack.enter_context(triton)
    release.route_triton_service_to(triton.port)

    spec = {"spec": {"source": {"uri": bucket.uri("linear/model.pt")}}}
    cluster.apply(_manifest("triton-operator.dev/v1alpha1", "TritonModel", "linear", spec))
    if cluster.kubectl(
        "wait", "tm/linear", "--for=condition=Ready", "--timeout=180s", check=False
    ).returncode:
        sys.exit(f"Not Ready: {json.dumps(cluster.get('tm/linear'), indent=2)}\n{operator.output()}")
    answer = triton.infer("linear", {"input": rows.numpy()})["output"]
    np.testing.assert_allclose(answer, model(rows).detach().numpy(), atol=1e-6)

    owners = {path.stat().st_uid for path in triton.repository.rglob("*")}
    if owners != {pod.spec["securityContext"]["runAsUser"]}:
        sys.exit(f"The published files belong to {owners}, which is not the chart's runAsUser")
    print(cluster.kubectl("get", "tm").stdout)
    print(f"The image published the model as UID {owners.pop()}, and Triton served it as UID {TRITON_UID}.")


def _manifest(api_version: str, kind: str, name: str, rest: Mapping[str, object]) -> dict[str, object]:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **rest}


def main() -> None:
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        sys.exit("This check needs root, and Debian's packages buildah and debootstrap.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="image-check-")))
        buildah = Buildah(folder / "buildah")
        build(buildah)
        check(buildah, folder, stack)


if __name__ == "__main__":
    main()
