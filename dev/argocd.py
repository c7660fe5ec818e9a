"""ArgoCD's controller and repository server, and a Git repository for them to follow.

The controller's metrics port binds every address, so run this only under `dev.loopback_only`.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import yaml

from dev import ROOT
from dev.cluster import Cluster
from dev.loopback_only import INSIDE
from dev.process import HOST, Process, answers, free_port, wait_until
from dev.samples import Manifest
from dev.tools import binary

NAMESPACE = "argocd"


class GitRepository:
    """A repository in a local folder, to which a test commits manifests."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.url = folder, folder.as_uri()
        folder.mkdir()
        self._git("init", "--initial-branch=main")

    def commit(self, files: Mapping[str, Manifest | Path | None]) -> str:
        """Writes manifests, copies folders and deletes what is None. Returns the commit."""
        for name, content in files.items():
            (path := self.folder / name).parent.mkdir(exist_ok=True)
            if content is None:
                path.unlink()
            elif isinstance(content, Path):
                shutil.copytree(content, path)
            else:
                path.write_text(yaml.safe_dump(content))
        self._git("add", "--all")
        self._git("commit", "--allow-empty", "--message=Change the manifests")
        return self._git("rev-parse", "HEAD")

    def revert(self) -> str:
        self._git("revert", "--no-edit", "HEAD")
        return self._git("rev-parse", "HEAD")

    def _git(self, *arguments: str) -> str:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
        return subprocess.check_output(
            ["git", *author, *arguments], cwd=self.folder, env=env, text=True
        ).strip()


class ArgoCd:
    """A running ArgoCD that syncs to the local cluster."""

    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder, self._servers = cluster, folder, ExitStack()

    def __enter__(self) -> Self:
        if not os.environ.get(INSIDE):
            raise RuntimeError("ArgoCD may run only in a network namespace with nothing but loopback")
        self._install()
        redis, repositories, metrics = free_port(), free_port(), free_port()
        store = [binary("redis-server"), "--bind", HOST, "--port", str(redis), "--save", ""]
        with ExitStack() as servers:
            servers.enter_context(process := Process(store, self._folder / "redis.log"))
            process.wait_until_ready(lambda: "Ready to accept" in process.output())
            for name, port, flags in (
                ("repo-server", metrics, [f"--port={repositories}", f"--address={HOST}"]),
                ("application-controller", free_port(), [f"--repo-server={HOST}:{repositories}"]),
            ):
                command = [str(binary("argocd")), f"--redis={HOST}:{redis}", f"--metrics-port={port}", *flags]
                server = Process(command, self._folder / f"{name}.log", self._environment(name))
                servers.callback(server.kill)
                server.start().wait_until_ready(lambda port=port: answers(f"http://{HOST}:{port}/healthz"))
            self._servers = servers.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._servers.close()

    def application(self, name: str, namespace: str, source: Mapping[str, Any]) -> None:
        """Applies the documented example, with another name, destination and source."""
        manifest = yaml.safe_load((ROOT / "deploy/argocd/application.yaml").read_text())
        manifest["metadata"]["name"], manifest["spec"]["destination"]["namespace"] = name, namespace
        manifest["spec"]["source"] |= source
        self._cluster.apply(manifest)

    def status(self, name: str) -> dict[str, Any]:
        return dict(self._cluster.get("application", name, "-n", NAMESPACE).get("status", {}))

    def refresh(self, name: str) -> dict[str, Any]:
        """Has ArgoCD look at Git and the cluster now, as a webhook does. Returns the status that results."""
        key = "argocd.argoproj.io/refresh"
        self._cluster.kubectl(
            "annotate", "application", name, "-n", NAMESPACE, "--overwrite", f"{key}=normal"
        )

        def refreshed() -> dict[str, Any] | None:
            body = self._cluster.get("application", name, "-n", NAMESPACE)
            return None if key in body["metadata"].get("annotations", {}) else body["status"]

        return wait_until(refreshed, 300, f"the refresh of {name}")

    def wait_for(self, name: str, commit: str, health: str | None) -> dict[str, Any]:
        """Returns the status once the commit is synced with that health. A Degraded sync may still be retrying."""

        def reached() -> dict[str, Any] | None:
            status = self.refresh(name)
            synced = (status["sync"]["status"], status["sync"].get("revision")) == ("Synced", commit)
            ended = health == "Degraded" or status.get("operationState", {}).get("phase") == "Succeeded"
            return status if synced and ended and health in (None, status["health"]["status"]) else None

        try:
            return wait_until(reached, 300, f"{name} to be synced and {health}")
        except TimeoutError as error:
            error.add_note(json.dumps(self.status(name), indent=1))
            raise

    def _install(self) -> None:
        """Creates what ArgoCD's own manifests would, and installs the health script as the docs say."""
        kubectl, apply = self._cluster.kubectl, self._cluster.apply
        kubectl("create", "namespace", NAMESPACE)
        apply(_crd("Application"), _crd("AppProject"))
        established = ("wait", "--for=condition=Established", "crd", "--all")
        wait_until(lambda: kubectl(*established, check=False).returncode == 0, 120, "ArgoCD's CRDs")
        metadata = {"namespace": NAMESPACE, "labels": {"app.kubernetes.io/part-of": "argocd"}}
        anything = {
            "sourceRepos": ["*"],
            "destinations": [{"server": "*", "namespace": "*"}],
            "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
        }
        apply(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata | {"name": "argocd-cm"}},
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": metadata | {"name": "argocd-secret"},
                "stringData": {"server.secretkey": "for-tests"},
            },
            {
                "apiVersion": "argoproj.io/v1alpha1",
                "kind": "AppProject",
                "metadata": metadata | {"name": "default"},
                "spec": anything,
            },
        )
        patch = ROOT / "deploy/argocd/argocd-cm.yaml"
        kubectl("patch", "configmap", "argocd-cm", "-n", NAMESPACE, "--patch-file", patch)

    def _environment(self, program: str) -> dict[str, str]:
        (home := self._folder / program).mkdir(parents=True)
        config = json.loads(self._cluster.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = NAMESPACE
        (home / "kubeconfig").write_text(json.dumps(config))
        return {
            "ARGOCD_BINARY_NAME": f"argocd-{program}",
            "ARGOCD_FAKE_IN_CLUSTER": "true",
            "ARGOCD_GPG_ENABLED": "false",
            "ARGOCD_ASK_PASS_SOCK": "@argocd-ask-pass",  # abstract, so it belongs to the network namespace
            "ARGOCD_PLUGINSOCKFILEPATH": str(home),
            "KUBECONFIG": str(home / "kubeconfig"),
            "HOME": str(home),
            "TMPDIR": str(home),
            "PATH": os.pathsep.join([str(binary("helm").parent), os.environ["PATH"]]),
        }


def _crd(kind: str) -> Manifest:
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.argoproj.io"},
        "spec": {
            "group": "argoproj.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
            ],
        },
    }
