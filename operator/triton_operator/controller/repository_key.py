"""Generates the key to Triton's repository API, in a Secret that the chart leaves empty.

A key that the chart made up would change whenever ArgoCD renders it. The volume keeps a copy, because a tool that
replaces the Secret empties it, while the pods that are running still ask for the old key.
"""

import base64
import secrets
from contextlib import suppress

from triton_operator.controller.kube import ApiError, Kube
from triton_operator.repository.volume import Volume
from triton_operator.serving.fleet import Fleet

HEADER = "triton-operator-key"
_FIELD = "key"


class RepositoryKey:
    def __init__(self, kube: Kube, secret: str, volume: Volume, fleet: Fleet) -> None:
        """`secret` is NAMESPACE/NAME."""
        self._kube, self._secret, self._headers = kube, secret, fleet.headers
        self._copy = volume.state / "repository-key"

    def ensure(self) -> None:
        """Fills the Secret if it is empty. The first call also gives the fleet the key, which it then keeps."""
        path = "/api/v1/namespaces/{}/secrets/{}".format(*self._secret.split("/"))
        body = self._kube.find(path)
        if body is None:
            raise ApiError(
                None, f"The Secret {self._secret}, for the key to Triton's repository API, is missing."
            )
        stored = base64.b64decode(body.get("data", {}).get(_FIELD) or "").decode(errors="replace").strip()
        copy = self._read_copy()
        key = self._headers.get(HEADER) or stored or copy or secrets.token_hex(24)
        if not stored:
            patch = [
                {
                    "op": "replace",
                    "path": "/metadata/resourceVersion",
                    "value": body["metadata"]["resourceVersion"],
                },
                {"op": "add", "path": "/data", "value": {_FIELD: base64.b64encode(key.encode()).decode()}},
            ]
            self._kube.call("PATCH", path, patch)
        self._headers[HEADER] = key
        if copy != key:
            with suppress(OSError):  # Each pass tells its resource what is wrong with the volume.
                self._copy.touch(0o600)
                self._copy.write_text(key, encoding="utf-8")

    def _read_copy(self) -> str | None:
        with suppress(OSError):
            return self._copy.read_text(encoding="utf-8")
        return None
