"""az:// and Triton's as://: Azure Blob Storage, through Microsoft's libraries."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode

from azure.core import exceptions
from azure.core.pipeline.transport import RequestsTransport
from azure.storage.blob import BlobProperties, ContainerClient, generate_container_sas

from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.errors import ModelError
from triton_operator.sources import paths
from triton_operator.sources.access import Access, AccessPolicy
from triton_operator.sources.http import guard
from triton_operator.sources.http.client import HttpError, HttpResponse, Interrupted
from triton_operator.sources.http.sessions import Session
from triton_operator.sources.http.tokens import NO_IDENTITY
from triton_operator.sources.store import RemoteFile
from triton_operator.sources.stores import logins
from triton_operator.sources.stores.azure_identity import Principal, own_principal, service_principal
from triton_operator.sources.stores.buckets import BucketStore

_READ = logins.picker(
    key=("AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY", "accountKey"),
    sas=("AZURE_STORAGE_SAS_TOKEN", "sasKey"),
    tenant=("AZURE_TENANT_ID", "AZ_TENANT_ID", "tenantId"),
    client=("AZURE_CLIENT_ID", "AZ_CLIENT_ID", "clientId"),
    secret=("AZURE_CLIENT_SECRET", "AZ_CLIENT_SECRET", "clientSecret"),
)
_EXPECTED = (
    "AZURE_STORAGE_ACCESS_KEY, AZURE_STORAGE_SAS_TOKEN, or AZURE_TENANT_ID, _CLIENT_ID and _CLIENT_SECRET"
)
_PRINCIPAL = ("tenant", "client", "secret")
_API_VERSION = "2021-08-06"
_SAS_LIFE = timedelta(days=1)

# Below this level the library logs every request, and each source of credentials that it tried.
logging.getLogger("azure").setLevel(logging.ERROR)


class AzureStore(BucketStore):
    """Reads the blobs of one container, with a SAS, an account key or a principal. A key is turned into a SAS."""

    permission = "the role Storage Blob Data Reader, or a SAS to read and list"
    _found_no_identity = False

    @classmethod
    def resolve_access(cls, source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
        account = source.bucket.partition("/")[0]
        # The library finds the operator's principal or workload identity by itself.
        ours = {name: value for name, value in _READ(os.environ).items() if name not in _PRINCIPAL}
        return logins.resolve(
            source,
            secret,
            policy,
            read=_READ,
            expected=_EXPECTED,
            home=f"https://{account}.blob.core.windows.net",
            ours=ours if os.environ.get("AZURE_STORAGE_ACCOUNT", account) == account else None,
            has_own_identity=True,
        )

    def describe(self, key: str) -> RemoteFile:
        with _refusals():
            blob = self._container.get_blob_client(
                key, version_id=self.source.version_id
            ).get_blob_properties()
        file = self._file(key.rpartition("/")[2], key, blob)
        if file.key.endswith("/"):
            raise HttpError(404)
        return file

    def page(self, prefix: str, token: str | None) -> tuple[list[RemoteFile], str | None]:
        with _refusals():
            pages: Any = self._container.list_blobs(prefix or None, include=["metadata"]).by_page(token)
            blobs = list(next(pages))
        files = [self._file(paths.tidy(blob.name.removeprefix(prefix)), blob.name, blob) for blob in blobs]
        return files, pages.continuation_token

    def open(self, file: RemoteFile, span: Mapping[str, str]) -> HttpResponse:
        """Opens a blob with a plain request, because the library would hold each range in memory."""
        version = urlencode({"versionid": self.source.version_id} if self.source.version_id else {})
        query = "&".join(filter(None, [self._sas, version]))
        headers = {"x-ms-version": _API_VERSION, "If-Match": f'"{file.etag}"', **span}
        if self._principal:
            with _refusals():
                headers["Authorization"] = f"Bearer {self._principal.get_token().token}"
        url = f"{self._url}/{quote(file.key)}?{query}".removesuffix("?")
        return self.client.request("GET", url, headers).require_success("x-ms-error-code")

    def explain(self, refusal: HttpError, name: str) -> ModelError:
        # Azure gives this code to an anonymous reader of a private account.
        closed = refusal.code == "PublicAccessNotPermitted"
        error = super().explain(HttpError(403, refusal.code) if closed else refusal, name)
        if self._found_no_identity:  # also after a 404, which is how a private container may answer
            own_principal.cache_clear()
            error.message += NO_IDENTITY
        return error

    def _file(self, path: str, key: str, blob: BlobProperties) -> RemoteFile:
        # Metadata's names ignore case, and tools that are written in Go capitalise this one.
        metadata = {name.lower(): str(value).lower() for name, value in (blob.metadata or {}).items()}
        is_folder = metadata.get("hdi_isfolder") == "true"
        md5 = blob.content_settings.content_md5
        return RemoteFile(
            path,
            f"{key}/" if is_folder else key,
            paths.size_of(blob.size),
            blob.etag.strip('"'),
            f"md5:{md5.hex()}" if md5 else None,
            self.location_of(key),
            modified=blob.last_modified.timestamp(),
        )

    @cached_property
    def _url(self) -> str:
        """The container's URL. Azure has the account in the host name, and an emulator has it in the path."""
        account, _, container = self.source.bucket.partition("/")
        endpoint = self.access.endpoint or ""
        named = endpoint != guard.origin_of(endpoint) or f"://{account}." in endpoint
        return f"{endpoint}/{container}" if named else f"{endpoint}/{account}/{container}"

    @cached_property
    def _sas(self) -> str | None:
        login = dict(self.access.login)
        if "key" not in login:
            if "sig=" not in login.get("sas", "sig="):
                raise logins.unusable(
                    f"The SAS of {self.access.identity} has no sig=. Store its whole query."
                )
            return login.get("sas", "").removeprefix("?") or None
        account, _, container = self.source.bucket.partition("/")
        try:
            expiry = datetime.now(UTC) + _SAS_LIFE
            return generate_container_sas(account, container, login["key"], permission="rl", expiry=expiry)
        except (ValueError, exceptions.AzureError):
            raise logins.unusable(f"The account key of {self.access.identity} is not base64.") from None

    @cached_property
    def _principal(self) -> Principal | None:
        if self._sas or self.access.anonymous:
            return None
        login = dict(self.access.login)
        if not login:
            own = own_principal()
            self._found_no_identity = own is None
            return own
        if not all(map(login.get, _PRINCIPAL)):
            raise logins.unusable(
                f"{self.access.identity} has only part of a service principal. Set {_EXPECTED}."
            )
        return service_principal(*(login[name] for name in _PRINCIPAL))

    @cached_property
    def _container(self) -> ContainerClient:
        account_url, _, container = self._url.rpartition("/")
        transport = RequestsTransport(session=Session(self.client), session_owner=False)
        credential = self._sas or self._principal
        return ContainerClient(
            account_url, container, credential, transport=transport, retry_total=0, api_version=_API_VERSION
        )


@contextmanager
def _refusals() -> Iterator[None]:
    """Turns the library's errors into ours, without their messages, which quote the request and the reply."""
    try:
        yield
    except exceptions.DecodeError:
        raise Interrupted("the reply is not Azure's") from None
    except exceptions.HttpResponseError as error:
        code = error.response.headers.get("x-ms-error-code", "") if error.response else ""  # type: ignore[attr-defined]
        raise HttpError(error.status_code or 401, code) from None
    except exceptions.AzureError as error:
        raise Interrupted(f"a request failed with {type(error).__name__}") from None


STORE = AzureStore
