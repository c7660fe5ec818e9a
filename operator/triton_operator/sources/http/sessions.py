"""A requests.Session that sends through our Client, for the stores' libraries that are built on requests."""

import io
from typing import Any

import requests
import urllib3

from triton_operator.sources.http.client import Client


class Session(requests.Session):
    """A session for libraries that use requests, which sends through our Client."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self.trust_env = False  # otherwise requests would add the operator's .netrc
        self._client = client

    def send(self, request: requests.PreparedRequest, **_: Any) -> requests.Response:
        headers = {name: str(value) for name, value in request.headers.items()} | {
            "Accept-Encoding": "identity"
        }
        reply = self._client.request(request.method or "GET", request.url or "", headers, request.body)
        body = io.BytesIO(reply.document())
        raw = urllib3.HTTPResponse(
            body, reply.headers, reply.status, preload_content=False, request_method=request.method
        )
        return requests.adapters.HTTPAdapter().build_response(request, raw)
