"""The Helm chart, installed in the local cluster."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dev import ROOT
from dev.cluster import Cluster
from dev.pods import Pod
from dev.process import HOST

CHART = ROOT / "deploy" / "helm"


@dataclass(frozen=True)
class Release:
    """One installation of the chart."""

    cluster: Cluster
    namespace: str
    name: str = "serving"

    def install(self, values: dict[str, Any], *flags: str) -> str:
        return self._helm("install", values, CHART, *flags)

    def upgrade(self, values: dict[str, Any], chart: Path = CHART) -> str:
        return self._helm("upgrade", values, chart)

    def roll_back(self, revision: int, *flags: str) -> None:
        self.cluster.helm("rollback", self.name, str(revision), "-n", self.namespace, *flags)

    def uninstall(self) -> None:
        self.cluster.helm("uninstall", self.name, "-n", self.namespace)

    def pod(self, component: str, folder: Path) -> Pod:
        """The pod of the operator's or Triton's Deployment. Pods of one `folder` share their claim."""
        label = f"app.kubernetes.io/component={component}"
        (deployment,) = self.cluster.get("deployments", "-n", self.namespace, "-l", label)["items"]
        spec = deployment["spec"]["template"]["spec"]
        return Pod(self.cluster, self.namespace, spec, folder / component, folder / "claim")

    def route_triton_service_to(self, port: int) -> None:
        """Does the EndpointSlice controller's part for a Triton on loopback."""
        service = f"{self.name}-triton"
        self.cluster.apply(
            {
                "apiVersion": "discovery.k8s.io/v1",
                "kind": "EndpointSlice",
                "metadata": {
                    "name": service,
                    "namespace": self.namespace,
                    "labels": {"kubernetes.io/service-name": service},
                },
                "addressType": "FQDN",  # an IPv4 slice cannot hold a loopback address
                "endpoints": [{"addresses": [HOST], "conditions": {"ready": True}}],
                "ports": [{"name": "http", "port": port}],
            }
        )

    def _helm(self, verb: str, values: dict[str, Any], chart: Path, *flags: str) -> str:
        """Returns what Helm printed: its notes, and the API server's warnings."""
        arguments = (verb, self.name, chart, "-n", self.namespace, "-f", "-", *flags)
        result = self.cluster.helm(*arguments, stdin=json.dumps(values))
        return result.stdout + result.stderr
