"""gs://: Google Cloud Storage's JSON API, with the credentials of google-auth."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache, partial
from typing import Any
from urllib.parse import quote, urlencode

import google.auth
from google.auth import exceptions
from google.auth.transport.requests import Request
from google.oauth2 import service_account

from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.errors import ModelError
from triton_operator.sources import paths
from triton_operator.sources.access import Access, AccessPolicy
from triton_operator.sources.http import guard
from triton_operator.sources.http.client import HttpError, HttpResponse
from triton_operator.sources.http.sessions import Session
from triton_operator.sources.http.tokens import NO_IDENTITY, TokenSession, asking_for_token
from triton_operator.sources.store import RemoteFile
from triton_operator.sources.stores import logins
from triton_operator.sources.stores.buckets import BucketStore

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_only"]
_FIELDS = "name,size,generation,crc32c,contentEncoding,timeCreated"


class GcsStore(BucketStore):
    """Reads the objects of one bucket. An object's generation serves as its ETag."""

    permission = "storage.objects.get, and storage.objects.list for a prefix"
    _found_no_identity = False

    @classmethod
    def resolve_access(cls, source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
        return logins.resolve(
            source,
            secret,
            policy,
            read=partial(_read_account, source.secret_ref.key if source.secret_ref else None),
            expected="one to the JSON key of a service account",
            home="https://storage.googleapis.com",
            has_own_identity=True,
        )

    def describe(self, key: str) -> RemoteFile:
        version = {"generation": self.source.version_id} if self.source.version_id else {}
        described = self._get(f"/{quote(key, safe='')}", {"fields": _FIELDS} | version, {}).json()
        return self._file(key.rpartition("/")[2], described)

    def page(self, prefix: str, token: str | None) -> tuple[list[RemoteFile], str | None]:
        query = {"prefix": prefix, "fields": f"kind,nextPageToken,items({_FIELDS})"}
        page = self._get("", query | ({"pageToken": token} if token else {}), {}).json()
        if page["kind"] != "storage#objects":
            raise ValueError
        files = [
            self._file(paths.tidy(each["name"].removeprefix(prefix)), each) for each in page.get("items", ())
        ]
        return files, page.get("nextPageToken")

    def open(self, file: RemoteFile, span: Mapping[str, str]) -> HttpResponse:
        # Without this, an object that is stored compressed is sent whole and inflated, and fits no checksum.
        as_stored = {"Accept-Encoding": "gzip"}
        query = {"alt": "media", "generation": file.etag}
        return self._get(f"/{quote(file.key, safe='')}", query, as_stored | dict(span))

    def is_same(self, file: RemoteFile, headers: Mapping[str, str]) -> bool:
        return headers.get("x-goog-generation", file.etag) == file.etag

    def explain(self, refusal: HttpError, name: str) -> ModelError:
        error = super().explain(refusal, name)
        if self._found_no_identity and refusal.status in (401, 403):
            _own_credentials.cache_clear()
            error.message += NO_IDENTITY
        return error

    def _file(self, path: str, described: Mapping[str, Any]) -> RemoteFile:
        key, crc, created = described["name"], described.get("crc32c"), described.get("timeCreated")
        checksum = crc and f"crc32c:{base64.b64decode(crc).hex()}"
        size, generation = paths.size_of(int(described["size"])), str(int(described["generation"]))
        return RemoteFile(
            path,
            key,
            size,
            generation,
            checksum,
            self.location_of(key),
            gzipped=described.get("contentEncoding") == "gzip",
            modified=datetime.fromisoformat(created).timestamp() if created else None,
        )

    def _get(self, path: str, query: dict[str, str], headers: dict[str, str]) -> HttpResponse:
        url = f"{self.access.endpoint}/storage/v1/b/{self.source.bucket}/o{path}?{urlencode(query, quote_via=quote)}"
        return self.client.request("GET", url, self._authorization() | headers).require_success()

    def _authorization(self) -> dict[str, str]:
        if self.access.anonymous:
            return {}
        account = dict(self.access.login).get("account")
        credentials = _credentials(account) if account else _own_credentials()
        if credentials is None:
            self._found_no_identity = True
            return {}
        try:
            if not credentials.valid:
                with asking_for_token():
                    # A key names the server that is asked for a token, so a tenant's request is guarded.
                    credentials.refresh(Request(Session(self.client) if account else TokenSession()))
        except (exceptions.GoogleAuthError, ValueError, LookupError, TypeError):
            raise guard.denied(
                f"Google refused the credentials of {self.access.identity}. Check that the service account and "
                "its key still exist, and that this machine's clock is right."
            ) from None
        return {"Authorization": f"Bearer {credentials.token}"}


def _read_account(chosen: str | None, data: Mapping[str, str]) -> logins.Login:
    accounts = [text for name, text in data.items() if '"private_key"' in text and chosen in (None, name)]
    if len(accounts) > 1:
        raise logins.unusable("The Secret has several service accounts. Pick one with source.secretRef.key.")
    return {"account": accounts[0]} if accounts else {}


@cache
def _own_credentials() -> Any:
    """Returns the operator's own identity, if it has one. Looking takes seconds, so None is cached until a denial."""
    with suppress(exceptions.DefaultCredentialsError):
        return google.auth.default(_SCOPES)[0]
    return None


@lru_cache(maxsize=64)
def _credentials(account: str) -> Any:
    """Reads a service account's key. Google's other kinds of credential file can run programs, so are not taken."""
    try:
        return service_account.Credentials.from_service_account_info(json.loads(account), scopes=_SCOPES)
    except (ValueError, TypeError, AttributeError):
        raise logins.unusable(
            "The service account's key is damaged. Store the JSON file as it was downloaded."
        ) from None


STORE = GcsStore
