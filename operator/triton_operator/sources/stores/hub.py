"""hf://: a repository, folder or file on the Hugging Face Hub, through huggingface_hub."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any
from urllib.parse import unquote

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.hf_api import HfApi, RepoFile

from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.limits import Limits
from triton_operator.sources import paths
from triton_operator.sources.access import Access, AccessPolicy
from triton_operator.sources.http import guard
from triton_operator.sources.http.client import CURRENT, HttpError, HttpResponse
from triton_operator.sources.store import RemoteFile, Resolved, Store
from triton_operator.sources.stores import logins
from triton_operator.sources.stores.hub_weights import needed, with_external_data

_URI = re.compile(
    r"hf://(?P<repository>[^/]+/[^/@:]+)(?:[@:](?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40,64}")
_CODE = "x-error-code"
_READ = logins.picker(token=("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "token"), endpoint=("HF_ENDPOINT",))


class _Transport(httpx2.Client):
    """huggingface_hub's transport for the whole process. It uses the current Client, or httpx if there is none."""

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if not (client := CURRENT.get(None)):
            return super().send(request, **options)
        headers = {**request.headers, "accept-encoding": "identity"}
        if guard.origin_of(str(request.url)) != guard.origin_of(client.access.endpoint or ""):
            headers.pop("authorization", None)  # the link to a next page may lead anywhere
        reply = client.request(request.method, str(request.url), headers).require_success(_CODE)
        return httpx2.Response(reply.status, headers=reply.headers, content=reply.document(), request=request)


huggingface_hub.set_client_factory(lambda: _Transport(follow_redirects=True, timeout=None))
constants.HF_HUB_DISABLE_TELEMETRY = True


class HubStore(Store):
    """Reads a repository of the Hub. A listing resolves the revision to a commit, and downloads use that commit."""

    options = frozenset({"endpoint"})
    immutable = True

    @classmethod
    def resolve_access(cls, source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
        ours = _READ({name: value for name, value in os.environ.items() if name != "token"})
        home = ours.pop("endpoint", "https://huggingface.co")
        return logins.resolve(source, secret, policy, read=_READ, expected="HF_TOKEN", home=home, ours=ours)

    def current_revision(self) -> str | None:
        uri = _URI.fullmatch(self.source.uri)
        assert uri
        return uri["revision"] if _COMMIT.fullmatch(uri["revision"] or "") else None

    def resolve(self, limits: Limits, cancel: Cancellation) -> Resolved:
        uri = _URI.fullmatch(self.source.uri)
        assert uri
        api, repository = HfApi(self.access.endpoint, token=self._token() or False), uri["repository"]
        path, revision = paths.tidy(uri["path"] or ""), uri["revision"] and unquote(uri["revision"])
        info = self.client.query("the Hub's", lambda: api.model_info(repository, revision=revision))
        if info.gated and not self._token():
            raise HttpError(401, "GatedRepo")
        if not _COMMIT.fullmatch(str(info.sha)):
            raise HttpError(404, "RevisionNotFound")

        def tree() -> dict[str, RemoteFile]:
            entries = api.list_repo_tree(
                repository, posixpath.dirname(path) or None, recursive=True, revision=info.sha
            )
            some = islice(entries, limits.max_files + paths.MAX_SKIPPED)
            return {each.path: _file(each) for each in some if isinstance(each, RepoFile)}

        files = self.client.query("the Hub's", tree)
        single = path in files
        if single:
            chosen = with_external_data(path, files)
        else:
            prefix = f"{path}/" if path else ""
            below = {paths.tidy(key.removeprefix(prefix)): key for key in files if key.startswith(prefix)}
            selected = [name for name in below if paths.is_selected(name, self.source)]
            names = {name: name for name in selected} if self.source.include else needed(selected)
            chosen = {name: below[original] for name, original in names.items()}
        found = [replace(files[key], path=name) for name, key in chosen.items()]
        return Resolved(found, single=single and len(found) == 1, revision=info.sha, immutable=True)

    def open(self, file: RemoteFile, span: Mapping[str, str]) -> HttpResponse:
        url = huggingface_hub.hf_hub_url(
            self.source.bucket, file.key, revision=self.revision, endpoint=self.access.endpoint
        )
        login = {"Authorization": f"Bearer {self._token()}"} if self._token() else {}
        return self.client.get(url, login | dict(span)).require_success(_CODE)

    def is_same(self, file: RemoteFile, headers: Mapping[str, str]) -> bool:
        return True  # a CDN has ETags of its own, and the digest decides

    def explain(self, refusal: HttpError, name: str) -> ModelError:
        repository = self.source.bucket
        if refusal.code == "GatedRepo":
            lack = f"{self.access.identity} has no access to it" if self._token() else "no token was given"
            return guard.denied(
                f"{repository} is a gated repository, and {lack}. Accept its terms on the Hub, and set "
                "source.secretRef to a Secret with that account's HF_TOKEN."
            )
        if refusal.code == "RevisionNotFound":
            return StallingError(
                Reason.SOURCE_NOT_FOUND, f"{repository} has no such revision as {name} names."
            )
        # The Hub does not tell an anonymous reader whether a private repository exists.
        if refusal.code == "RepoNotFound" or (refusal.status == 401 and not self._token()):
            return StallingError(
                Reason.SOURCE_NOT_FOUND
                if refusal.status == 404 or not self._token()
                else Reason.ACCESS_DENIED,
                f"{repository} does not exist at {self.access.endpoint}, or is private to {self.access.reader}. "
                "Check source.uri, and HF_TOKEN in the Secret of source.secretRef.",
            )
        return super().explain(refusal, name)

    def _token(self) -> str | None:
        return dict(self.access.login).get("token")


def _file(entry: RepoFile) -> RemoteFile:
    digest = f"sha256:{entry.lfs.sha256}" if entry.lfs else f"git:{entry.blob_id}"
    if "*" in digest:  # how the Hub lists a gated repository for a reader without access
        raise HttpError(403, "GatedRepo")
    bytes.fromhex(digest.partition(":")[2])
    return RemoteFile(entry.path, entry.path, paths.size_of(entry.size), digest, digest)


STORE = HubStore
