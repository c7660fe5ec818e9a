"""Generates a key and stores it in a Secret that the chart leaves empty: the repository key, or the feed's token.

The chart cannot generate the key, because it would change each time that ArgoCD renders the chart. The volume keeps a
copy, because a tool that replaces the Secret empties it, while the running pods still require the old key.
"""

import base64
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from triton_operator.controller.kube import ApiError, Kube

REPOSITORY_HEADER = "triton-operator-key"
_FIELD = "key"


class GeneratedKey:
    """A random key that is kept in a Secret, with a copy on the volume."""

    def __init__(
        self, kube: Kube, secret: str, copy: Path, use: Callable[[str], None] = lambda key: None
    ) -> None:
        """`secret` is NAMESPACE/NAME, `copy` is the file on the volume, and `use` is called with the key."""
        self._kube, self._secret, self._copy, self._use = kube, secret, copy, use
        self.value: str | None = None

    def ensure(self) -> None:
        """Fills the Secret if it is empty. The first call chooses the key, and later calls restore that same key."""
        path = "/api/v1/namespaces/{}/secrets/{}".format(*self._secret.split("/"))
        body = self._kube.find(path)
        if body is None:
            raise ApiError(
                None, f"The Secret {self._secret}, for the generated {self._copy.name}, is missing."
            )
        stored = base64.b64decode(body.get("data", {}).get(_FIELD) or "").decode(errors="replace").strip()
        copy = self._read_copy()
        key = self.value or stored or copy or secrets.token_hex(24)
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
        self.value = key
        self._use(key)
        if copy != key:
            with suppress(OSError):  # Each pass tells its resource what is wrong with the volume.
                self._copy.touch(0o600)
                self._copy.write_text(key, encoding="utf-8")

    def _read_copy(self) -> str | None:
        with suppress(OSError):
            return self._copy.read_text(encoding="utf-8")
        return None
