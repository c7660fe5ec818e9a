"""Calls the Kubernetes API with plain JSON, which takes far less CPU and memory than the client's typed models."""

import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import urllib3
import yaml
from kubernetes import client, config

from triton_operator.api.resource import API_VERSION, PLURAL

logger = logging.getLogger(__name__)

Json = dict[str, Any]

_TIMEOUTS = (5, 20)
_CONCURRENT_CALLS = 16
_WATCH_SECONDS = 10
PAGE_SIZE = 250
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ApiError(Exception):
    """A call to the API server failed."""

    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or None if the API server did not answer."""


def models_path(namespace: str | None, name: str = "") -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/apis/{API_VERSION}{scope}/{PLURAL}/{name}".rstrip("/")


class Kube:
    """A client for any thread. It bounds the calls in flight, and logs in again when its token is refused."""

    def __init__(self) -> None:
        self._calls = threading.Semaphore(_CONCURRENT_CALLS)
        self._client = _log_in()

    def call(
        self, method: str, path: str, body: object = None, accept: str = "application/json", **query: str
    ) -> Json:
        with self._calls:
            status, data = self._send(method, path, body, accept, query)
            if status == 401:  # The token may have been rotated.
                self._client = _log_in()
                status, data = self._send(method, path, body, accept, query)
        try:
            answer: Json = json.loads(data)
        except ValueError:
            answer = {"message": data.decode(errors="replace").strip()}
        if status >= 300:
            raise ApiError(status, f"{method} {path}: {answer.get('message')}")
        return answer

    def _send(
        self, method: str, path: str, body: object, accept: str, query: dict[str, str]
    ) -> tuple[int, bytes]:
        with _expecting_an_answer(method, path):
            response = self._open(method, path, body, accept, query)
            return response.status, response.data

    def _open(
        self, method: str, path: str, body: object, accept: str, query: dict[str, str]
    ) -> urllib3.HTTPResponse:
        content_type = "application/json-patch+json" if method == "PATCH" else "application/json"
        request = self._client.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": accept, "Content-Type": content_type},
            auth_settings=["BearerToken"],
        )
        answer = self._client.call_api(*request[:3], body=body, _request_timeout=_TIMEOUTS)
        response: urllib3.HTTPResponse = answer.response
        return response

    def watch(self, path: str, since: str) -> Iterator[tuple[str, Json]]:
        """Yields the type and the body of each change after a resource version, for a few seconds."""
        query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": str(_WATCH_SECONDS)}
        with (
            _expecting_an_answer("GET", path),
            self._open("GET", path, None, "application/json", query) as response,
        ):
            if response.status != 200:
                raise ApiError(response.status, f"GET {path}: the watch was refused")
            for event in map(json.loads, response):
                if event["type"] == "ERROR":
                    raise ApiError(
                        event["object"].get("code"), f"GET {path}: {event['object'].get('message')}"
                    )
                yield event["type"], event["object"]

    def find(self, path: str) -> Json | None:
        try:
            return self.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def items(self, path: str, *, metadata_only: bool = False, **query: str) -> Iterator[Json]:
        accept = _METADATA_ONLY if metadata_only else "application/json"
        query["limit"] = str(PAGE_SIZE)
        while True:
            page = self.call("GET", path, None, accept, **query)
            yield from page["items"] or ()
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]


@contextmanager
def _expecting_an_answer(method: str, path: str) -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, client.ApiException, json.JSONDecodeError) as error:
        raise ApiError(None, f"{method} {path}: the API server did not answer: {error}") from None


def _log_in() -> Any:
    configuration = client.Configuration()
    try:
        config.load_incluster_config(configuration)
    except config.ConfigException:
        try:
            config.load_kube_config(client_configuration=configuration)
        except (config.ConfigException, yaml.YAMLError) as error:
            # A YAML error quotes the file, which holds credentials.
            cause = "Its file is not valid YAML." if isinstance(error, yaml.YAMLError) else error
            raise ApiError(
                401, f"No cluster is configured. Run in a pod, or set KUBECONFIG. ({cause})"
            ) from None
    configuration.connection_pool_maxsize = _CONCURRENT_CALLS
    configuration.retries = urllib3.Retry(total=1, redirect=False)
    return client.ApiClient(configuration)
