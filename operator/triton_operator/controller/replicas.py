"""Follows the Triton replicas as they come, go and restart."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from triton_operator.controller.kube import Json, Kube
from triton_operator.serving.fleet import Fleet
from triton_operator.serving.replica import Replica, Unreachable

_HTTP_PORT = 8000

_Served = set[tuple[str, int]]


def urls_in(endpoint_slices: Sequence[Json]) -> list[str]:
    """Pods that are not ready count, since they may be waiting for their models."""
    urls: dict[str, str] = {}
    # A dual-stack Service lists each pod twice.
    for each in sorted(endpoint_slices, key=lambda each: str(each["addressType"])):
        port = _http_port(each.get("ports") or [])
        for endpoint in each.get("endpoints") or []:
            if port and not endpoint.get("conditions", {}).get("terminating"):
                address = endpoint["addresses"][0]
                url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
                urls.setdefault(endpoint.get("targetRef", {}).get("uid") or url, url)
    return list(urls.values())


def _http_port(ports: Sequence[Json]) -> int | None:
    def rank(port: Json) -> tuple[bool, ...]:
        name = port.get("name") or ""
        return (name == "http", port.get("port") == _HTTP_PORT, "metrics" not in name, "http" in name)

    return max(ports, key=rank).get("port") if ports else None


class ReplicaMonitor:
    def __init__(self, fleet: Fleet, kube: Kube, urls: Sequence[str], service: str | None) -> None:
        self._fleet, self._kube, self._urls, self._service = fleet, kube, urls, service
        self._served: dict[str, _Served | None] | None = None
        self._pool = ThreadPoolExecutor(16, "replicas")

    def discover(self) -> None:
        if self._service:
            namespace, name = self._service.split("/")
            path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
            found = list(self._kube.items(path, labelSelector=f"kubernetes.io/service-name={name}"))
            self._fleet.update([*self._urls, *urls_in(found)])

    def changed_models(self) -> set[str] | None:
        """The models that some replica has begun or ceased to serve. None means all of them."""
        replicas = self._fleet.replicas
        now = {
            replica.url: served
            for replica, served in zip(replicas, self._pool.map(_served, replicas), strict=True)
        }
        before, self._served = self._served, now
        if before is None:
            return set()
        if {url: served is None for url, served in before.items()} != {
            url: served is None for url, served in now.items()
        }:
            return None
        return {
            model for url, served in now.items() for model, _ in (served or set()) ^ (before[url] or set())
        }


def _served(replica: Replica) -> _Served | None:
    try:
        index = replica.index()
    except Unreachable:
        return None
    return {
        (model, number)
        for model, states in index.items()
        for number, each in states.items()
        if each.state == "READY"
    }
