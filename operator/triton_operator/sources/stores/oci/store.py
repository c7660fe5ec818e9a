"""Reads manifests and layers from a registry."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from oras.auth import TokenAuth
from oras.auth.utils import parse_auth_header

from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.limits import Limits
from triton_operator.sources.access import Access, AccessPolicy
from triton_operator.sources.http import guard
from triton_operator.sources.http.client import HttpError, HttpResponse
from triton_operator.sources.http.sessions import Session
from triton_operator.sources.store import RemoteFile, Resolved, Store
from triton_operator.sources.stores import logins
from triton_operator.sources.stores.oci import manifests, pull_secrets
from triton_operator.sources.stores.oci.pull_secrets import DOCKER_HUB

_URI = re.compile(r"oci://(?P<registry>[^/]+)/(?P<name>[^:@]+)(?::(?P<tag>[^@]+))?(?:@(?P<digest>.+))?")
_MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_ACCEPT = {"Accept": ", ".join(_MANIFESTS)}
# A registry may hide a repository from a login that cannot read it.
_REFUSALS = (401, 403, 404)

# Below this level oras logs the replies of token services.
logging.getLogger("oras.logger").setLevel(logging.ERROR)


class OciStore(Store):
    """Reads the layers of one manifest from a registry, and logs in when the registry asks for it."""

    options = frozenset({"endpoint"})
    immutable = True
    permission = "the right to pull it"
    _authorization: str | None = None

    @classmethod
    def resolve_access(cls, source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
        registry = _parse(source)["registry"]
        # As with docker and oras, a registry on this machine speaks plain HTTP.
        plain = re.fullmatch(r"(localhost|127\.0\.0\.1)(:\d+)?", registry) and not (
            secret and "ca.crt" in secret.data
        )
        home = f"{'http' if plain else 'https'}://{DOCKER_HUB[-1] if registry in DOCKER_HUB else registry}"
        host, repository = _host_called(source), _repository(source)
        expected = f".dockerconfigjson with an entry for {host}/{repository}, or username and password"
        read = partial(pull_secrets.read, host, repository)
        return logins.resolve(source, secret, policy, read=read, expected=expected, home=home)

    def current_revision(self) -> str:
        return _parse(self.source)["digest"] or self.client.query("a manifest", self._digest_of_tag)

    def resolve(self, limits: Limits, cancel: Cancellation) -> Resolved:
        return self.client.query("a manifest", self._resolve)

    def open(self, file: RemoteFile, span: Mapping[str, str]) -> HttpResponse:
        return self._ask("GET", f"blobs/{file.key}", span)

    def is_same(self, file: RemoteFile, headers: Mapping[str, str]) -> bool:
        return True  # the digest decides

    def name(self, file: RemoteFile) -> str:
        return f"The layer {file.key[:19]} of {self.source.shown}"

    def explain(self, refusal: HttpError, name: str) -> ModelError:
        error = super().explain(refusal, name)
        if error.reason is Reason.ACCESS_DENIED:
            error.message += " Many registries also answer so for a repository that does not exist."
        return error

    @property
    def _reference(self) -> str:
        uri = _parse(self.source)
        return uri["digest"] or uri["tag"] or "latest"

    def _digest_of_tag(self) -> str:
        """Asks with a HEAD, which Docker Hub does not count as a pull. A registry that names no digest gets a GET."""
        try:
            reply = self._ask("HEAD", f"manifests/{self._reference}", _ACCEPT)
        except HttpError as refusal:
            if refusal.status == 401:
                raise
        else:
            reply.document()
            if manifests.DIGEST.fullmatch(digest := reply.headers.get("docker-content-digest", "")):
                return digest
        return self._document("manifests", self._reference)[0]

    def _resolve(self) -> Resolved:
        digest, manifest = self._document("manifests", self._reference)
        if "manifests" in manifest:
            _, manifest = self._document("manifests", manifests.preferred_image(manifest))
        found = manifests.files_of(manifest, self.source, lambda config: self._document("blobs", config)[1])
        return replace(found, revision=digest, immutable=True)

    def _document(self, kind: str, reference: str) -> tuple[str, Any]:
        """Returns the digest and the content of a manifest, or of a blob that holds JSON."""
        body = self._ask("GET", f"{kind}/{reference}", _ACCEPT if kind == "manifests" else {}).document()
        algorithm = reference.partition(":")[0] if ":" in reference else "sha256"
        digest = f"{algorithm}:{hashlib.new(algorithm, body).hexdigest()}"
        if ":" in reference and digest != reference:
            raise StallingError(
                Reason.CHECKSUM_MISMATCH,
                f"The {kind[:-1]} {reference} of {self.source.shown} has the digest {digest}. "
                "Check the registry, and any proxy in between.",
            )
        return digest, json.loads(body or "{}")  # oras-py may push an empty config

    def _ask(self, method: str, path: str, headers: Mapping[str, str]) -> HttpResponse:
        """Makes a request. If the registry asks for a login, it tries each one that matches, as the kubelet does."""
        url = f"{self.access.endpoint}/v2/{_repository(self.source)}/{path}"

        def send(authorization: str | None) -> HttpResponse:
            sent = {"Authorization": authorization, **headers} if authorization else headers
            return self.client.get(url, sent) if method == "GET" else self.client.request(method, url, sent)

        reply = send(self._authorization)
        # A host that the registry redirects to must not choose where the password is sent.
        if reply.status != 401 or guard.origin_of(reply.url) != guard.origin_of(url):
            return reply.require_success()
        reply.close()
        challenge, status = reply.headers.get("www-authenticate", ""), 401
        for basic in [header for _, header in self.access.login] or [""]:
            if authorization := self._answer(challenge, basic):
                reply = send(authorization)
                if reply.status not in _REFUSALS:
                    self._authorization = authorization
                    return reply.require_success()
                reply.close()
                # A missing tag is not to be blamed on another, wrong login.
                status = max(status, reply.status)
        raise HttpError(status)

    def _answer(self, challenge: str, basic: str) -> str | None:
        """Returns the Authorization header for a challenge, or None if the login in `basic` is turned down."""
        wanted = parse_auth_header(challenge)
        if challenge.lower().startswith("basic"):
            return basic
        scheme = (self.access.endpoint or "").partition(":")[0]
        if challenge.lower().startswith("bearer") and (wanted.realm or "").startswith(
            ("https://", f"{scheme}://")
        ):
            tokens = TokenAuth()
            tokens.session, tokens._tls_verify = Session(self.client), True
            if basic:
                tokens._basic_auth = basic.removeprefix("Basic ")
            with suppress(ValueError, AttributeError):
                if token := tokens.request_token(wanted):
                    return f"Bearer {token}"
        return None


def _parse(source: Source) -> re.Match[str]:
    match = _URI.fullmatch(source.uri)
    assert match
    return match


def _repository(source: Source) -> str:
    uri = _parse(source)
    return ("library/" if uri["registry"] in DOCKER_HUB and "/" not in uri["name"] else "") + uri["name"]


def _host_called(source: Source) -> str:
    """Returns the host that requests go to, and so the one that a pull Secret's entry must match."""
    registry = _parse(source)["registry"]
    if not (source.endpoint or "").strip():
        return registry
    origin = guard.origin_of(guard.normalise(source.endpoint or ""))
    scheme, _, host = origin.partition("://")
    # The URI may spell out a default port, which the origin lacks.
    return registry if guard.normalise(f"{scheme}://{registry}") == origin else host


STORE = OciStore
