"""Notices a change of the trusted keys, so that a withdrawn key is reported before spec.interval has passed.

The operator may not watch Secrets, so each Secret of keys is read again, once for all the resources that name it.
"""

from contextlib import suppress
from pathlib import Path

from triton_operator.api.resource import TritonModel
from triton_operator.controller.kube import ApiError, Kube
from triton_operator.sources.signatures.keys import trust_in_folder

MAX_READS = 50
"""How many Secrets one call reads. If there are more, they take turns, which bounds the load on the API server."""


class KeyWatch:
    """Remembers the last seen state of the folder of --trusted-keys, and of each Secret of source.verify."""

    def __init__(self, kube: Kube, folder: Path | None) -> None:
        self._kube, self._folder = kube, folder
        self._in_folder = folder and trust_in_folder(folder)
        self._secret_of: dict[str, str] = {}
        """The API path of each resource's Secret, by the resource's namespace/name."""
        self._versions: dict[str, str | None] = {}
        """The resourceVersion of each Secret, by its path. None stands for a Secret that does not exist."""
        self._unread: list[str] = []
        """The paths of the Secrets whose turn is yet to come."""

    def follow(self, resource: TritonModel) -> None:
        """Notes a resource's Secret. Call it before the pass reads the Secret, so that no later change is missed."""
        metadata, reference = resource.metadata, resource.spec.keys_secret
        if not reference:
            self.forget(metadata.owner)
            return
        path = self._secret_of[metadata.owner] = (
            f"/api/v1/namespaces/{metadata.namespace}/secrets/{reference.name}"
        )
        if path not in self._versions:
            with suppress(ApiError):  # the pass reports it
                self._versions.setdefault(path, self._version(path))

    def forget(self, owner: str) -> None:
        self._secret_of.pop(owner, None)

    def changed_resources(self) -> list[str] | None:
        """Lists the resources whose keys have changed since the last call. None stands for all resources."""
        if self._folder and (trust := trust_in_folder(self._folder)) != self._in_folder:
            self._in_folder = trust
            return None
        followed, changed = dict(self._secret_of), set()
        for path in set(self._versions) - set(followed.values()):
            del self._versions[path]
        self._unread = self._unread or list(set(followed.values()))
        turn, self._unread = self._unread[:MAX_READS], self._unread[MAX_READS:]
        for path in turn:
            with suppress(ApiError):
                if (version := self._version(path)) != self._versions.get(path, ""):
                    self._versions[path] = version
                    changed.add(path)
        return [owner for owner, path in followed.items() if path in changed]

    def _version(self, path: str) -> str | None:
        secret = self._kube.find(path)
        return secret["metadata"]["resourceVersion"] if secret else None
