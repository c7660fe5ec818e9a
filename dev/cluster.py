"""A real etcd and kube-apiserver on loopback. No pod runs unless nodes are added, as dev/cluster_test does."""

import hashlib
import json
import secrets
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from dev import ROOT, certificates
from dev.kubectl import Kubectl
from dev.process import HOST, Process, answers, free_port, wait_until
from dev.tools import binary

if TYPE_CHECKING:
    from kubernetes.client import ApiClient

KUBERNETES_SERVICE = "10.96.0.1"
_CONTROLLERS = "job,garbagecollector,serviceaccount,clusterrole-aggregation"
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived", "ResponseStarted"],
    "rules": [{"level": "None", "users": ["system:apiserver"]}, {"level": "Metadata"}],
}


class Cluster(Kubectl):
    """A running control plane, with kubectl and Helm pointed at it."""

    def __init__(self, folder: Path, address: str = HOST) -> None:
        """Only inside a network namespace of its own may it be given another `address`, for nodes to reach."""
        with_nodes = address != HOST
        self.folder = folder
        self.port = free_port()
        self.url = f"https://{address}:{self.port}"
        tls = certificates.issue(folder / "certs", [address, KUBERNETES_SERVICE])
        self.ca_file = tls.ca
        self._tokens = {user: secrets.token_hex(16) for user in ("admin", "operator", "controller-manager")}
        super().__init__(self.kubeconfig_for(self._tokens["admin"]), folder / "home")
        self.operator_kubeconfig = self.kubeconfig_for(self._tokens["operator"])
        (folder / "tokens.csv").write_text(
            "".join(f"{token},{user},{user},system:masters\n" for user, token in self._tokens.items())
        )
        (folder / "audit-policy.json").write_text(json.dumps(AUDIT_POLICY))

        self._etcd_url, peer_url = (f"http://{HOST}:{free_port()}" for _ in range(2))
        self._etcd = self._server(
            "etcd",
            f"--data-dir={folder / 'etcd'}",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--heartbeat-interval=50",  # a lone member waits out an election before it serves
            "--election-timeout=250",
        )
        self._apiserver = self._server(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--bind-address={address}",
            f"--advertise-address={address}",
            f"--secure-port={self.port}",
            f"--tls-cert-file={tls.certificate}",
            f"--tls-private-key-file={tls.key}",
            f"--endpoint-reconciler-type={'lease' if with_nodes else 'none'}",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--service-account-key-file={tls.key}",
            f"--service-account-signing-key-file={tls.key}",
            f"--service-account-issuer={self.url}",
            f"--token-auth-file={folder / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--audit-policy-file={folder / 'audit-policy.json'}",
            f"--audit-log-path={folder / 'audit.log'}",
            "--audit-log-maxsize=10000",
        )
        self._controller_manager = self._server(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig_for(self._tokens['controller-manager'])}",
            f"--controllers={'*' if with_nodes else _CONTROLLERS}",
            f"--root-ca-file={tls.ca}",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def start(self) -> Self:
        self._etcd.start().wait_until_ready(lambda: answers(f"{self._etcd_url}/health"))
        self.start_apiserver()
        return self

    def stop(self) -> None:
        for process in (self._controller_manager, self._apiserver, self._etcd):
            process.kill()

    def start_apiserver(self) -> None:
        headers = {"Authorization": f"Bearer {self._tokens['admin']}"}
        self._apiserver.start().wait_until_ready(lambda: answers(f"{self.url}/readyz", self.ca_file, headers))

    def stop_apiserver(self) -> None:
        self._apiserver.kill()

    def start_controller_manager(self) -> None:
        """Runs Jobs, garbage collection, default service accounts and role aggregation. Idempotent."""
        if not self._controller_manager.alive:
            self._controller_manager.start().wait_until_ready(
                lambda: self.kubectl("get", "serviceaccount", "default", check=False).returncode == 0
            )

    def install_crd(self) -> None:
        crds = str(ROOT / "deploy" / "crds")
        self.kubectl("apply", "--server-side", "-f", crds)
        # kubectl fails at once while the CRD has no conditions at all.
        established = ("wait", "--for=condition=Established", "-f", crds)
        wait_until(lambda: self.kubectl(*established, check=False).returncode == 0, 120, "the CRD")

    @cached_property
    def api(self) -> "ApiClient":
        from kubernetes.config import new_client_from_config

        client: ApiClient = new_client_from_config(str(self.kubeconfig))
        return client

    def audit(self) -> list[dict[str, Any]]:
        """Completed requests, oldest first, except the API server's own."""
        *lines, _unfinished = (self.folder / "audit.log").read_text().split("\n")
        return [json.loads(line) for line in lines]

    def kubeconfig_for(self, token: str) -> Path:
        path = self.folder / f"kubeconfig-{hashlib.sha256(token.encode()).hexdigest()[:8]}"
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "local", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "local"}}],
            "current-context": "local",
        }
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def _server(self, program: str, *flags: str) -> Process:
        return Process([binary(program), *flags], self.folder / f"{program}.log")

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()
