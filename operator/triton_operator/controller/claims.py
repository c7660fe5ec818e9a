"""Tracks which resources claim each model name, so that a pass can settle a conflict without an API call."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from triton_operator.controller.kube import Json


def key_of(body: Json) -> str:
    return f"{body['metadata']['namespace']}/{body['metadata']['name']}"


@dataclass(frozen=True, order=True)
class _Claim:
    """One resource's claim to a model name."""

    created: str
    owner: str
    deleting: bool


class Claims:
    """The model name of every watched resource, as last seen. Any thread may use it."""

    def __init__(self, namespaces: Sequence[str]) -> None:
        self._namespaces = namespaces
        self._lock = threading.Lock()
        self._models: dict[str, str] = {}
        self._claims: dict[str, dict[str, _Claim]] = {}

    def note(self, body: Json) -> None:
        metadata, key = body["metadata"], key_of(body)
        model = body.get("spec", {}).get("modelName") or metadata["name"]
        with self._lock:
            self._drop(key)
            self._models[key] = model
            claim = _Claim(metadata["creationTimestamp"], key, "deletionTimestamp" in metadata)
            self._claims.setdefault(model, {})[key] = claim

    def drop(self, key: str) -> None:
        with self._lock:
            self._drop(key)

    def _drop(self, key: str) -> None:
        if model := self._models.pop(key, None):
            del self._claims[model][key]
            if not self._claims[model]:
                del self._claims[model]

    def models(self) -> set[str]:
        """Returns the model names that are claimed by at least one resource that is not being deleted."""
        with self._lock:
            return {
                model
                for model, claims in self._claims.items()
                if not all(each.deleting for each in claims.values())
            }

    def is_claimed(self, owner: str, model: str) -> bool:
        """Says whether a watched resource claims a model's name, and is not being deleted."""
        with self._lock:
            claim = self._claims.get(model, {}).get(owner)
        return claim is not None and not claim.deleting

    def model_of(self, key: str) -> str | None:
        return self._models.get(key)

    def owners(self, model: str) -> list[str]:
        with self._lock:
            return list(self._claims.get(model, ()))

    def claimants(self, model: str, asker: str) -> list[str]:
        """Lists the resources that claim a name, oldest first. Apart from `asker`, those being deleted are left out."""
        with self._lock:
            claims = sorted(self._claims.get(model, {}).values())
        return [claim.owner for claim in claims if not claim.deleting or claim.owner == asker]

    def still_claims(self, owner: str, model: str) -> bool:
        """Says whether a resource still claims a name. A resource of an unwatched namespace is assumed to."""
        unwatched = bool(self._namespaces) and owner.partition("/")[0] not in self._namespaces
        return unwatched or self._models.get(owner) == model
