"""One Triton server, through its API."""

import json
import math
import re
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

import urllib3
from urllib3.connection import HTTPConnection

from triton_operator.inspection.findings import Port
from triton_operator.triton.errors import Busy, Down, Refused, Unreachable
from triton_operator.triton.grpc_loader import GrpcLoader
from triton_operator.triton.load_queue import Load, LoadQueue
from triton_operator.triton.state import Pod

_QUICK_TIMEOUT = 2.0
# A connection can land on the thread that a load is blocking; the next one lands on another.
_QUICK_RETRIES = urllib3.Retry(total=2, connect=0, redirect=False, allowed_methods=None)
_SILENCE_SECONDS = 5.0
_CONNECT_TIMEOUT = 2.0
# The call of a load has no timeout, and must still end if the server's node vanishes.
_SOCKET_OPTIONS = [
    *HTTPConnection.default_socket_options,
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60),
]
# Longer than any model name that the operator accepts, so that unloading it changes nothing.
_NO_SUCH_MODEL = "triton-operator-probe".ljust(250, "-")


class FolderNotSeen(Unreachable):
    """A load failed because the server's repository lacks the model's folder. That says nothing about the model."""


@dataclass(frozen=True)
class VersionState:
    """A row of Triton's repository index."""

    state: str
    reason: str = ""

    @property
    def failed(self) -> bool:
        return self.state == "UNAVAILABLE" and self.reason not in ("", "unloaded")


@dataclass(frozen=True)
class Usage:
    """Triton's statistics for one version, since it was loaded."""

    successes: int = 0
    failures: int = 0
    failed_seconds: float = 0
    """The total duration of the requests that failed."""
    memory: tuple[tuple[str, int], ...] = ()
    """The bytes that its load took on each device, such as CPU or GPU. Only some backends say."""


class Replica:
    """A client for one Triton server, which also remembers what the server was seen to load and to pass.

    A call raises Refused for an error of Triton's own, and Unreachable or a subclass if there was no usable answer.
    """

    def __init__(self, address: str, headers: Mapping[str, str] | None = None) -> None:
        """`address` is that of the HTTP port. It may end in ?grpc=PORT. `headers` open a restricted API."""
        self._headers = {} if headers is None else headers
        url, _, grpc_port = address.partition("?grpc=")
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        if "?" in url or (grpc_port and not (grpc_port.isdecimal() and 0 < int(grpc_port) < 1 << 16)):
            raise ValueError(f"Triton's address {address!r} may end only in ?grpc=PORT.")
        host = urlsplit(self.url).hostname or ""
        host = f"[{host}]" if ":" in host else host
        self._grpc = GrpcLoader(f"{host}:{grpc_port}", self._headers) if grpc_port else None
        self.loads = LoadQueue(self.url)
        self.loaded: dict[str, str] = {}
        """By model, the identity of what the server was last seen to load. Emptied when the server goes down."""
        self.tested: dict[str, str] = {}
        """By model, the digest of the tests that the server has passed since that load."""
        self.devices: dict[str, tuple[str, ...]] = {}
        """By model, the kinds of device that the server has run it on since that load."""
        self.failing: set[str] = set()
        """The published models that the server could not load, or whose tests it failed."""
        self.unanswered: dict[str, str] = {}
        """By model, the identity of a load that was still running when its call timed out."""
        self.load_seconds: dict[tuple[str, int], float] = {}
        """By model and version, how long the call took with which this process had the server load that version."""
        self.last_usage: dict[tuple[str, int], Usage] = {}
        """What `usage` last returned. Emptied when the server goes down."""
        self.commanded: bool | None = None
        """Whether the server took load commands when it was last reached."""
        self.seen_polling = False
        self.pod: Pod | None = None
        self.down_since: float | None = None
        """Since when the server has refused connections, while its container may have been running."""
        self._pool = urllib3.PoolManager(maxsize=32, socket_options=_SOCKET_OPTIONS)
        self._silent_until = 0.0

    @property
    def takes_traffic(self) -> bool:
        return self.pod is None or self.pod.takes_traffic

    @property
    def killed(self) -> str | None:
        return self.pod.killed if self.pod else None

    def request(
        self,
        method: str,
        path: str,
        *,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> urllib3.BaseHTTPResponse:
        """Calls /v2/`path`. Leave out `timeout` only if Triton answers at once and the call may be repeated."""
        unreachable = f"Triton at {self.url} is unreachable"
        if timeout is None and time.monotonic() < self._silent_until:
            raise Unreachable(unreachable)
        started, read = time.monotonic(), None if timeout == math.inf else timeout or _QUICK_TIMEOUT
        try:
            response = self._pool.request(
                method,
                f"{self.url}/v2/{path}".rstrip("/"),
                body=body,
                # A kept connection stays on one of Triton's threads, which a load may be blocking.
                headers={"Connection": "close", **self._headers, **(headers or {})},
                timeout=urllib3.Timeout(connect=_CONNECT_TIMEOUT, read=read),
                retries=False if timeout else _QUICK_RETRIES,
            )
        except urllib3.exceptions.ReadTimeoutError:
            raise Busy(f"Triton at {self.url} gave no answer in {timeout:g}s") from None
        except urllib3.exceptions.HTTPError:
            if timeout is None and time.monotonic() - started >= _QUICK_TIMEOUT:
                # Spares every other call of a pass the same wait.
                self._silent_until = time.monotonic() + _SILENCE_SECONDS
                raise Unreachable(unreachable) from None
            if self.down_since is None or (self.pod and self.pod.running is False):
                self.down_since = started
            self.loaded.clear()  # a server that restarts loads by itself, and must pass the tests again
            self.tested.clear()
            self.load_seconds, self.last_usage = {}, {}
            self.devices.clear()
            raise Down(unreachable) from None
        self.down_since = None
        if response.status != 200:
            raise self._error_in(response)
        return response

    def _error_in(self, response: urllib3.BaseHTTPResponse) -> Unreachable | Refused:
        body = response.data.removeprefix(b"data: ")  # a call for a stream gets its error as an event
        try:
            error = Refused(str(json.loads(body)["error"]) if body else "not ready")
        except (ValueError, KeyError, TypeError):
            return Unreachable(f"{self.url} answered {response.status}, and not as Triton does")
        if error.server_not_running:
            return Unreachable(f"Triton at {self.url} is starting or stopping")
        if response.status == 403:
            return Unreachable(
                f"Triton at {self.url} refuses the operator ({error}). Give it that header and its value: "
                "--triton-header, or in the chart, triton.repositoryKey. If the value changed, restart both"
            )
        return error

    def _json(self, method: str, path: str) -> Any:
        try:
            return self.request(method, path).json()
        except ValueError:
            raise Unreachable(f"{self.url} does not answer as Triton does") from None

    def version(self) -> tuple[int, ...]:
        """Gives the server's major and minor version, or nothing for a build that states none."""
        found = re.match(r"([1-9]\d*)\.(\d+)", str(self._json("GET", "").get("version")))
        return tuple(map(int, found.groups())) if found else ()

    def takes_commands(self) -> bool:
        """Says whether the server is in explicit mode. We cannot tell poll mode from a server that never reloads."""
        try:
            self.request("POST", f"repository/models/{_NO_SUCH_MODEL}/unload")
        except Refused as error:
            if not error.server_polls:
                raise Unreachable(f"Triton at {self.url} refuses its model repository API: {error}") from None
            self.commanded = False
        else:
            self.commanded = True
        return self.commanded

    def load(self, load: Load) -> None:
        """Has the server load a model, unless it is doing so already."""
        ours, index = self.loads.running(), self.index()
        loading = {
            model
            for model, states in index.items()
            if any(each.state == "LOADING" for each in states.values())
        }
        before = {number for number, each in index.get(load.model, {}).items() if each.state == "READY"}
        if load.model in loading:
            # A second call would only block another of its threads.
            raise Busy(f"Triton at {self.url} is still loading {load.model!r}")
        try:
            self.loads.run(
                load, partial(self._call_load, load, before), loading - ours - self.loads.running()
            )
        except Refused:
            if load.model in self.index():
                raise
            raise FolderNotSeen(
                f"Triton at {self.url} does not see the model's folder in its repository. Check that it mounts the "
                "operator's volume, and restart it if the repository's folder was deleted"
            ) from None

    def _call_load(self, load: Load, ready_before: set[int]) -> None:
        started = time.monotonic()
        if not (self._grpc and self._grpc.load(load.model, load.config)):
            body = json.dumps({"parameters": {"config": load.config}}).encode() if load.config else None
            self.request("POST", f"repository/models/{quote(load.model)}/load", body=body, timeout=math.inf)
        seconds = time.monotonic() - started
        with suppress(Unreachable):
            for version in self.ready_versions(load.model) - ready_before:
                self.load_seconds[load.model, version] = seconds

    def is_loading(self, model: str) -> bool:
        """Says whether a load is under way. The index does not show a reload, so our own open calls count too."""
        return model in self.loads.running() or bool(self.versions_loading(model))

    def versions_loading(self, model: str) -> set[int]:
        return {number for number, version in self.versions(model).items() if version.state == "LOADING"}

    def tensors(self, model: str, version: int) -> tuple[list[Port], list[Port]]:
        """Gives the inputs and outputs of a loaded version, which Triton may have completed by itself."""
        metadata = self._json("GET", f"models/{quote(model)}/versions/{version}")
        inputs, outputs = (
            [Port(each["name"], each["datatype"], tuple(each["shape"])) for each in metadata[role]]
            for role in ("inputs", "outputs")
        )
        return inputs, outputs

    def unload(self, model: str) -> None:
        self.request("POST", f"repository/models/{quote(model)}/unload")

    def index(self) -> dict[str, dict[int, VersionState]]:
        """Returns the state of each version, for every folder of the repository. A folder may have none."""
        try:
            rows = self._json("POST", "repository/index")
        except Refused as error:
            raise Unreachable(f"Triton at {self.url} refuses to list its models: {error}") from None
        models: dict[str, dict[int, VersionState]] = {}
        for row in rows:
            versions = models.setdefault(row["name"], {})
            if "version" in row:
                versions[int(row["version"])] = VersionState(row.get("state", ""), row.get("reason", ""))
        return models

    def versions(self, model: str) -> dict[int, VersionState]:
        return self.index().get(model, {})

    def ready_versions(self, model: str) -> set[int]:
        """Returns the versions that take requests. Unlike the index, its cost does not grow with the repository."""
        try:
            return {int(version) for version in self._json("GET", f"models/{quote(model)}")["versions"]}
        except Refused:
            return set()

    def config(self, model: str, version: int) -> dict[str, Any]:
        """Returns the config of a loaded version, as Triton has completed it."""
        return dict(self._json("GET", f"models/{quote(model)}/versions/{version}/config"))

    def parameter(self, model: str, version: int, key: str) -> str | None:
        try:
            config = self.config(model, version)
        except Refused:
            return None
        value: str | None = config.get("parameters", {}).get(key, {}).get("string_value")
        return value

    def usage(self) -> dict[tuple[str, int], Usage]:
        """Returns the statistics of every loaded version, by model and version."""
        timed = list(self.load_seconds)
        usages = self.last_usage = {
            (row["name"], int(row["version"])): Usage(
                row["inference_stats"]["success"]["count"],
                row["inference_stats"]["fail"]["count"],
                row["inference_stats"]["fail"]["ns"] / 1e9,
                tuple((each["type"], each["byte_size"]) for each in row.get("memory_usage", ())),
            )
            for row in self._json("GET", "models/stats")["model_stats"]
        }
        for unloaded in timed - usages.keys():
            self.load_seconds.pop(unloaded, None)
        return usages

    def explain(self, error: Unreachable) -> str:
        """Returns the error's text, with whatever the server's pod shows about the cause."""
        if self.killed:
            return f"{error}. {self.killed}"
        if isinstance(error, Down) and self.pod and "[" in self.url:
            return f"{error}. If that lasts, have it listen on IPv6: in the chart, triton.ipv6"
        return str(error)
