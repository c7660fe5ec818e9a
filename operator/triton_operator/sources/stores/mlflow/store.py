"""Finds a registered model's files, and reads those that lie behind MLflow's artifact proxy."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from triton_operator.api import uri as uris
from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError, invalid_artifact
from triton_operator.limits import MIB, Limits
from triton_operator.sources import paths
from triton_operator.sources.access import Access, AccessPolicy, RegistryVersion
from triton_operator.sources.http import guard
from triton_operator.sources.http.client import Client, HttpError, HttpResponse
from triton_operator.sources.store import RemoteFile, Resolved, Store
from triton_operator.sources.stores import logins
from triton_operator.sources.stores.mlflow import api
from triton_operator.sources.stores.mlflow.lookup import look_up

_READ = logins.picker(
    endpoint=("MLFLOW_TRACKING_URI",),
    token=("MLFLOW_TRACKING_TOKEN",),
    username=("MLFLOW_TRACKING_USERNAME",),
    password=("MLFLOW_TRACKING_PASSWORD",),
)
_ARTIFACTS = "mlflow-artifacts/artifacts"
_PROXIED = re.compile(r"mlflow-artifacts:(?://(?P<host>[^/]*))?(?P<path>/.*)", re.DOTALL)
_PROXY_URL = re.compile(rf"(?P<server>https?://.*?)/api/2\.0/{_ARTIFACTS}(?P<path>/.*)", re.DOTALL)
_AZURE = re.compile(r"(?:wasbs|abfss)://([^@/]+)@([^./]+)\.(?:blob|dfs)\.core\.windows\.net(/.*)?", re.DOTALL)
# The proxy copies a whole file from its bucket before it sends the first byte. We wait as if at this speed.
_COPY_BYTES_PER_SECOND = 10 * MIB


class MlflowStore(Store):
    """Reads a model version through MLflow's artifact proxy. A version in a bucket is read by that bucket's store.

    The proxy states no digests, and its ETags are those of temporary copies. So a file is identified by its version,
    its path and its size. A file is read in one piece, because the proxy would copy all of it for each range.
    """

    options = frozenset({"endpoint", "region", "requester_pays"})

    @classmethod
    def resolve_access(cls, source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
        """Asks the registry for the version. The result has `registered`, and MLflow's login only if that is needed."""
        access = _server_access(source, secret, policy)
        version = look_up(Client(access, source.shown), source)
        registry = access.endpoint or ""
        if match := _PROXIED.fullmatch(version.location):
            home = guard.origin_of(registry)
            host = match["host"] or home.partition("://")[2]
            server = f"{home.partition(':')[0]}://{host}{registry.removeprefix(home)}"
        elif match := _PROXY_URL.fullmatch(version.location):
            server = match["server"]
        else:
            return Access(registered=replace(version, location=_bucket_uri(source, version), in_bucket=True))
        server, path = guard.normalise(server), paths.tidy(match["path"])
        paths.require_safe(path, f"version {version.number} of {source.bucket}")
        if server != registry:
            guard.require_allowed_source(source, server, policy, None)
        if guard.origin_of(server) != guard.origin_of(registry):
            access = replace(access, login=(), anonymous=True)
        return replace(access, endpoint=server, registered=replace(version, location=path))

    def resolve(self, limits: Limits, cancel: Cancellation) -> Resolved:
        root = self._version.location
        top, (parent, name) = self._entries(root), posixpath.split(root)
        # Asked for a file, the proxy lists nothing or the file itself. Only the folder above tells.
        if top.keys() <= {name} and (size := self._entries(parent).get(name)) is not None:
            return Resolved([self._file(name, root, size)], single=True)
        return Resolved(self._walk(top, limits))

    def open(self, file: RemoteFile, span: Mapping[str, str]) -> HttpResponse:
        url = api.url_of(self.client, f"{_ARTIFACTS}/{quote(file.key)}")
        reply = self.client.request(
            "GET", url, api.authorization(self.client), extra_seconds=file.size / _COPY_BYTES_PER_SECOND
        )
        if reply.status == 403:  # as from a server that was started with --artifacts-presigned-only
            reply.close()
            return self._open_presigned(file)
        return reply.require_success()

    def is_same(self, file: RemoteFile, headers: Mapping[str, str]) -> bool:
        return headers.get("content-length", str(file.size)) == str(file.size)

    def explain(self, refusal: HttpError, name: str) -> ModelError:
        if refusal.status in (401, 403):
            if self.access.anonymous and self.access.identity != Access.identity:
                return guard.denied(
                    f"{self.access.endpoint} denied {name} ({refusal}). That is not the registry's own address, so it "
                    "gets no credentials. Name the registry by that address, if they are one server."
                )
            return api.denied(self.client, refusal, name)
        return StallingError(
            Reason.SOURCE_NOT_FOUND,
            f"MLflow at {self.access.endpoint} answered {refusal} for {name}. "
            "Check that it runs with --serve-artifacts.",
        )

    @property
    def _version(self) -> RegistryVersion:
        assert self.access.registered
        return self.access.registered

    def _open_presigned(self, file: RemoteFile) -> HttpResponse:
        """Reads a file from the bucket, at a URL that MLflow signs. That request has none of MLflow's credentials."""
        try:
            url, headers = api.call(
                self.client,
                f"mlflow-artifacts/presigned/{quote(file.key)}",
                lambda reply: (
                    str(reply["url"]),
                    {str(k): str(v) for k, v in reply.get("headers", {}).items()},
                ),
            )
        except HttpError:
            raise HttpError(403) from None
        try:
            return self.client.request("GET", url, headers).require_success()
        except HttpError as refusal:
            raise guard.denied(
                f"{guard.origin_of(url)} answered {refusal} at the URL that MLflow signed for {self.name(file)}. "
                "Check the MLflow server's own credentials for its bucket."
            ) from None

    def _walk(self, top: Mapping[str, int | None], limits: Limits) -> Iterator[RemoteFile]:
        """Yields the version's files and folders. The proxy lists one folder at a time."""
        waiting, seen = [""], 0
        while waiting:
            folder = waiting.pop()
            key = posixpath.join(self._version.location, folder)
            for name, size in (self._entries(key.rstrip("/")) if folder else top).items():
                path = folder + name
                paths.require_safe(path, self.source.shown)
                if size is None:
                    waiting.append(f"{path}/")
                yield self._file(path, key + name + ("/" if size is None else ""), size or 0)
                seen += 1
            if seen > limits.max_files + paths.MAX_SKIPPED:
                raise paths.too_many_files(limits, self.source.shown)

    def _entries(self, folder: str) -> dict[str, int | None]:
        """Lists a folder: each file's size by its name, and None for each folder."""

        def read(reply: Mapping[str, Any]) -> dict[str, int | None]:
            entries = {
                each["path"]: None if each.get("is_dir") else paths.size_of(int(each.get("file_size", 0)))
                for each in reply.get("files", ())
            }
            if any(name in ("", ".") or "/" in name for name in entries):
                raise ValueError
            return entries

        return api.call(self.client, _ARTIFACTS, read, path=folder)

    def _file(self, path: str, key: str, size: int) -> RemoteFile:
        return RemoteFile(
            path, key, size, self._version.identity, location=self.location_of(key), ranged=False
        )


def _server_access(source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
    """Decides the registry's address and credentials. The Secret's other keys are the bucket's."""
    ours, theirs = _READ(os.environ), _READ(secret.data) if secret else {}
    home = ours.pop("endpoint", None)
    # MLflow also takes a database here.
    home = home if home and home.startswith(("http://", "https://")) else None
    endpoint = (source.endpoint or "").strip() or theirs.get("endpoint") or home
    if not endpoint:
        raise StallingError(
            Reason.INVALID_CONFIG,
            f"{source.shown} needs the address of an MLflow server. Set source.endpoint, or MLFLOW_TRACKING_URI in the "
            "Secret of source.secretRef.",
        )
    if secret and (theirs or logins.clean(secret.data.get("ca.crt", ""))):
        secret = replace(
            secret, data={name: value for name, value in secret.data.items() if name != "anonymous"}
        )
    else:
        secret = None
    return logins.resolve(
        source,
        secret,
        policy,
        read=_READ,
        expected=api.LOGIN_KEYS,
        home=home or guard.origin_of(guard.normalise(endpoint)),
        ours=ours if home or policy.trust_endpoints else None,
    )


def _bucket_uri(source: Source, version: RegistryVersion) -> str:
    """Returns the URI under which another store reads a version. It refuses any location that is not in a bucket."""
    azure = _AZURE.fullmatch(version.location)
    uri = f"az://{azure[2]}/{azure[1]}{azure[3] or ''}" if azure else version.location
    if uri.startswith(("s3://", "gs://", "az://")) and re.fullmatch(uris.PATTERN, uri):
        return uri
    # The message quotes only the scheme, because the location may hold a password.
    scheme = re.match(r"(?!file:)[a-z0-9+-]{2,20}:", uri)
    place = f"at a URI that starts with {scheme[0]}" if scheme else "in a folder that only the server can see"
    raise invalid_artifact(
        f"Version {version.number} of {source.bucket} is stored {place}, which the operator cannot read. Log it to an "
        "experiment whose artifacts are in S3, GCS or Azure, or behind a server with --serve-artifacts."
    )


STORE = MlflowStore
