"""A stand-in for the scheduler and a kubelet: it runs the command of each pod in a namespace as a process.

There are no containers. An image is "pulled" if its name is in `images`, and a memory limit is enforced by
watching the process.
"""

import json
import threading
import time
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any, Self

from kubernetes.client import ApiException, CoreV1Api
from kubernetes.utils import parse_quantity

from dev.cluster import Cluster
from dev.pods import Manifest, Pod
from dev.process import Process
from dev.running import COMMAND

NAME = "stand-in"
IMAGE = "triton-model-operator:0.2.0"


class Node:
    """Runs the pods of one namespace, and writes their status."""

    def __init__(self, cluster: Cluster, namespace: str, volume: Path, folder: Path) -> None:
        self._cluster, self._namespace, self._volume, self._folder = cluster, namespace, volume, folder
        self._api = CoreV1Api(cluster.api)
        self._processes: dict[str, Process] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.images = {IMAGE}
        self.started: list[Manifest] = []
        self.most_at_once = 0
        self.terminating = True
        """While False, a deleted pod keeps running, as during a long grace period."""

    def __enter__(self) -> Self:
        self._cluster.start_controller_manager()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        for process in self._processes.values():
            process.kill()

    def _run(self) -> None:
        while not self._stopping.wait(0.1):
            with suppress(ApiException):
                listed = self._api.list_namespaced_pod(self._namespace, _preload_content=False)
                for pod in json.loads(listed.data)["items"]:
                    self._tend(pod)

    def _tend(self, pod: Manifest) -> None:
        name, spec = pod["metadata"]["name"], pod["spec"]
        process = self._processes.get(name)
        ended = pod["status"]["phase"] in ("Succeeded", "Failed")
        if "deletionTimestamp" in pod["metadata"]:
            if not self.terminating:
                return
            if process:
                process.stop(spec["terminationGracePeriodSeconds"])
            if not ended:
                self._end(pod, 143, "Error")
            self._api.delete_namespaced_pod(name, self._namespace, grace_period_seconds=0)
        elif ended:
            return
        elif "nodeName" not in spec:
            self._schedule(pod)
        elif process is None:
            self._start(pod)
        elif process.returncode is not None:
            self._end(pod, process.returncode % 256, "Error" if process.returncode else "Completed")
        elif limit := spec["containers"][0]["resources"].get("limits", {}).get("memory"):
            resident = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096
            if resident > parse_quantity(limit):
                process.kill()
                self._end(pod, 137, "OOMKilled")

    def _schedule(self, pod: Manifest) -> None:
        name = pod["metadata"]["name"]
        if pod["spec"].get("nodeSelector"):
            message = "0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector."
            condition = {
                "type": "PodScheduled",
                "status": "False",
                "reason": "Unschedulable",
                "message": message,
            }
            self._api.patch_namespaced_pod_status(
                name, self._namespace, {"status": {"conditions": [condition]}}
            )
            return
        binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": NAME}}
        self._api.create_namespaced_pod_binding(name, self._namespace, binding, _preload_content=False)

    def _start(self, pod: Manifest) -> None:
        name, container = pod["metadata"]["name"], pod["spec"]["containers"][0]
        if container["image"] not in self.images:
            message = f'Back-off pulling image "{container["image"]}"'
            self._set(pod, "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": message}})
            return
        try:
            local = Pod(self._cluster, self._namespace, pod["spec"], self._folder / name, self._volume)
            launch = local.launch(container).on_host()
        except CalledProcessError:  # Its Secret is not there yet.
            self._set(pod, "Pending", {"waiting": {"reason": "ContainerCreating"}})
            return
        command = [COMMAND.with_name(launch.command[0]), *launch.command[1:]]
        env = dict(launch.env)
        if pod["spec"].get("automountServiceAccountToken", True):
            env["KUBECONFIG"] = str(self._cluster.kubeconfig_for(local.token()))
        self._processes[name] = Process(command, self._folder / f"{name}.log", env).start()
        self.started.append(pod)
        self.most_at_once = max(self.most_at_once, sum(each.alive for each in self._processes.values()))
        self._set(
            pod, "Running", {"running": {"startedAt": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}}
        )

    def _end(self, pod: Manifest, code: int, reason: str) -> None:
        self._set(
            pod, "Failed" if code else "Succeeded", {"terminated": {"exitCode": code, "reason": reason}}
        )

    def _set(self, pod: Manifest, phase: str, state: dict[str, Any]) -> None:
        container = pod["spec"]["containers"][0]
        status = {"name": container["name"], "image": container["image"], "imageID": "", "state": state}
        statuses = [status | {"ready": phase == "Running", "restartCount": 0}]
        patch = [
            {"op": "add", "path": "/status/phase", "value": phase},
            {"op": "add", "path": "/status/containerStatuses", "value": statuses},
        ]
        self._api.patch_namespaced_pod_status(pod["metadata"]["name"], self._namespace, patch)
