"""One Triton server, through its HTTP API."""

import json
import threading
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import urllib3

_QUICK_TIMEOUT = 2.0
# A connection can land on the thread that a load is blocking; the next one lands on another.
_QUICK_RETRIES = urllib3.Retry(total=2, connect=0, redirect=False, allowed_methods=None)
_SILENCE_SECONDS = 5.0
_CONNECT_TIMEOUT = 2.0
# A load occupies one of Triton's few HTTP threads, which also answer inference.
_CONCURRENT_LOADS = 2
# Longer than any model name that the operator accepts, so that unloading it changes nothing.
_NO_SUCH_MODEL = "triton-operator-probe".ljust(250, "-")


class Unreachable(Exception):
    """No answer, which says nothing about the model."""


class Busy(Unreachable):
    """The server is there, but has not come to a verdict on the change yet."""


class Refused(Exception):
    """Triton's own error."""


@dataclass(frozen=True)
class VersionState:
    state: str
    reason: str = ""

    @property
    def failed(self) -> bool:
        return self.state == "UNAVAILABLE" and self.reason not in ("", "unloaded")


class Replica:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.confirmed: dict[str, str] = {}
        """By model, the identity of what this server was last seen to load."""
        self.unanswered: dict[str, str] = {}
        """By model, the identity of a load that was still running when its call timed out."""
        self.commanded: bool | None = None
        """Whether it took commands when it was last reached."""
        self.seen_polling = False
        self._pool = urllib3.PoolManager(maxsize=32)
        self._silent_until = 0.0
        self._loads = threading.Semaphore(_CONCURRENT_LOADS)

    def request(
        self,
        method: str,
        path: str,
        *,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
        timeout: float | None = None,
    ) -> urllib3.BaseHTTPResponse:
        """Without a timeout, the call is one that Triton answers at once and that is safe to repeat."""
        unreachable = Unreachable(f"Triton at {self.url} is unreachable")
        if timeout is None and time.monotonic() < self._silent_until:
            raise unreachable
        started = time.monotonic()
        try:
            response = self._pool.request(
                method,
                f"{self.url}/v2/{path}",
                body=body,
                # A kept connection stays on one of Triton's threads, which a load may be blocking.
                headers={"Connection": "close", **(headers or {})},
                timeout=urllib3.Timeout(connect=_CONNECT_TIMEOUT, read=timeout or _QUICK_TIMEOUT),
                retries=False if timeout else _QUICK_RETRIES,
            )
        except urllib3.exceptions.ReadTimeoutError:
            raise Busy(f"Triton at {self.url} gave no answer in {timeout:g}s") from None
        except urllib3.exceptions.HTTPError:
            if timeout is None and time.monotonic() - started >= _QUICK_TIMEOUT:
                # Spares every other call of a pass the same wait.
                self._silent_until = time.monotonic() + _SILENCE_SECONDS
            raise unreachable from None
        if response.status == 200:
            return response
        try:
            message = str(json.loads(response.data)["error"]) if response.data else "not ready"
        except (ValueError, KeyError, TypeError):
            raise Unreachable(f"{self.url} answered {response.status}, and not as Triton does") from None
        if message.startswith(("Server not ready", "Server exiting")):
            raise Unreachable(f"Triton at {self.url} is starting or stopping")
        raise Refused(message)

    def _json(self, method: str, path: str) -> Any:
        try:
            return self.request(method, path).json()
        except ValueError:
            raise Unreachable(f"{self.url} does not answer as Triton does") from None

    def takes_commands(self) -> bool:
        """True in explicit mode. Poll mode and a server that never reloads refuse alike."""
        try:
            self.request("POST", f"repository/models/{_NO_SUCH_MODEL}/unload")
        except Refused as error:
            if "polling" not in str(error):
                raise Unreachable(f"Triton at {self.url} refuses its model repository API: {error}") from None
            self.commanded = False
        else:
            self.commanded = True
        return self.commanded

    def load(self, model: str, timeout: float) -> None:
        with self._loads:
            self.request("POST", f"repository/models/{quote(model)}/load", timeout=timeout)

    def unload(self, model: str) -> None:
        self.request("POST", f"repository/models/{quote(model)}/unload")

    def index(self) -> dict[str, dict[int, VersionState]]:
        try:
            rows = self._json("POST", "repository/index")
        except Refused as error:
            raise Unreachable(f"Triton at {self.url} refuses to list its models: {error}") from None
        models: dict[str, dict[int, VersionState]] = {}
        for row in rows:
            if "version" in row:
                state = VersionState(row.get("state", ""), row.get("reason", ""))
                models.setdefault(row["name"], {})[int(row["version"])] = state
        return models

    def versions(self, model: str) -> dict[int, VersionState]:
        return self.index().get(model, {})

    def ready_versions(self, model: str) -> set[int]:
        """Unlike the index, this costs the same however many models there are."""
        try:
            return {int(version) for version in self._json("GET", f"models/{quote(model)}")["versions"]}
        except Refused:
            return set()

    def parameter(self, model: str, version: int, key: str) -> str | None:
        try:
            config = self._json("GET", f"models/{quote(model)}/versions/{version}/config")
        except Refused:
            return None
        value: str | None = config.get("parameters", {}).get(key, {}).get("string_value")
        return value
