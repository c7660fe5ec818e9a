"""The S3 store. boto3 works out the addresses and regions, signs the requests and parses the replies."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from functools import cached_property, partial
from typing import Any

from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.sources import paths
from triton_operator.sources.checksums import Checksum
from triton_operator.sources.http import guard
from triton_operator.sources.http.client import HttpError
from triton_operator.sources.store import Body, RemoteFile
from triton_operator.sources.stores.buckets import BucketStore
from triton_operator.sources.stores.s3 import identity
from triton_operator.sources.stores.s3.access import resolve_access
from triton_operator.sources.stores.s3.clients import call
from triton_operator.sources.stores.s3.header_checksums import candidate_checksums, comes_from_content
from triton_operator.sources.stores.s3.small_objects import BufferedObject, SmallObjects

_RENEW = "The temporary credentials have expired or are not valid: renew them."
_FIXES = {
    "InvalidAccessKeyId": "The store does not know the access key: check it and the endpoint.",
    "SignatureDoesNotMatch": "The secret key does not belong to the access key: check both.",
    "ExpiredToken": _RENEW,
    "InvalidToken": _RENEW,
    "InvalidTokenId": _RENEW,
    "RequestTimeTooSkewed": "The clocks of this machine and the store differ: set them.",
    "InvalidObjectState": "The object is archived: restore it.",
    "AuthorizationHeaderMalformed": "Set source.region to the bucket's region.",
}


class S3Store(BucketStore):
    """Reads objects from S3. Every read sends If-Match, so an object that was replaced since the listing fails."""

    options = BucketStore.options | {"region", "requester_pays"}
    permission = "s3:GetObject and the object exists"
    resolve_access = staticmethod(resolve_access)

    @cached_property
    def _ahead(self) -> dict[str, BufferedObject]:
        return {}

    def describe(self, key: str) -> RemoteFile:
        headers = self._head(key)
        length, etag = headers.get("content-length", ""), headers.get("etag", "")
        # Some tools mark a folder with an empty object that has no slash.
        is_marker = length == "0" and "directory" in headers.get("content-type", "")
        if is_marker or not (length.isdecimal() and etag):
            raise HttpError(404)
        return self._file(key.rpartition("/")[2], key, int(length), etag)

    def page(self, prefix: str, token: str | None) -> tuple[list[RemoteFile], str | None]:
        page = self._call("list_objects_v2", Prefix=prefix, **({"ContinuationToken": token} if token else {}))
        files = [
            self._file(
                paths.tidy(each["Key"].removeprefix(prefix)),
                each["Key"],
                each["Size"],
                each.get("ETag", ""),
                _seconds(each.get("LastModified", "")),
            )
            for each in page.get("Contents", ())
        ]
        if page.get("IsTruncated") and not page["NextContinuationToken"]:
            raise ValueError
        return files, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def read_ahead(self, files: Sequence[RemoteFile]) -> Iterator[RemoteFile]:
        for file, body in SmallObjects(self.source, self.client, lambda file: self._head(file.key)).read(
            files
        ):
            self._ahead[file.key] = body
            yield file

    def open(self, file: RemoteFile, span: Mapping[str, str]) -> AbstractContextManager[Body]:
        if body := self._ahead.pop(file.key, None):
            return body
        extent = span or {"ChecksumMode": "ENABLED"}
        answer = self._call("get_object", Key=file.key, **self._version(), **_pin(file), **extent)
        reply: AbstractContextManager[Body] = answer["reply"]
        return reply

    def checksums(self, file: RemoteFile, headers: Mapping[str, str] | None) -> Iterator[Checksum]:
        headers = headers or self._pinned_head(file, ChecksumMode="ENABLED")
        return candidate_checksums(headers, file.size, partial(self._part_size, file))

    def name(self, file: RemoteFile) -> str:
        return f"s3://{self.source.bucket}/{file.key}"

    def explain(self, refusal: HttpError, name: str, permission: str = permission) -> ModelError:
        store = self.access.endpoint or "AWS"
        if refusal.code in ("NoSuchBucket", "InvalidBucketName"):
            return StallingError(
                Reason.SOURCE_NOT_FOUND,
                f"There is no bucket {self.source.bucket} at {store}. Check source.uri and the endpoint.",
            )
        if refusal.status in (401, 403) or refusal.code in _FIXES:
            identity.forget(self.access)
            paying = "" if self.source.requester_pays else " If its readers pay, set source.requesterPays."
            fix = _FIXES.get(refusal.code, f"Check the credentials, and that they have {permission}.{paying}")
            return guard.denied(f"{store} denied {name} to {self.access.reader} ({refusal}). {fix}")
        return StallingError(
            Reason.SOURCE_NOT_FOUND,
            f"{store} answered {refusal} for {name}. Check source.uri, the region, and that the endpoint is "
            "the store's S3 API with the right scheme.",
        )

    def explain_listing(self, refusal: HttpError) -> ModelError:
        needed = "s3:ListBucket for a prefix, or s3:GetObject for an object that exists"
        return self.explain(refusal, self.source.shown, needed)

    def _file(self, path: str, key: str, size: int, etag: str, modified: float | None = None) -> RemoteFile:
        etag = etag.strip('"')
        location = None if comes_from_content(etag) else self.location_of(key)
        return RemoteFile(path, key, size, etag, location=location, modified=modified)

    def _part_size(self, file: RemoteFile, number: int) -> int | None:
        """Returns the size of one part of a multipart upload, or None if the store does not report it."""
        try:
            headers = self._pinned_head(file, PartNumber=number)
        except HttpError as refusal:
            if refusal.status in (400, 416, 501):
                return None
            raise
        length = headers.get("content-length", "")
        return int(length) if "x-amz-mp-parts-count" in headers and length.isdecimal() else None

    def _pinned_head(self, file: RemoteFile, **parameters: object) -> dict[str, str]:
        headers = self.client.retry(lambda: self._head(file.key, **_pin(file), **parameters))
        if not self.is_same(file, headers):
            raise HttpError(412)
        return headers

    def _head(self, key: str, **parameters: object) -> dict[str, str]:
        answer = self._call("head_object", Key=key, **self._version(), **parameters)
        return dict(answer["ResponseMetadata"]["HTTPHeaders"])

    def _version(self) -> dict[str, str]:
        return {"VersionId": self.source.version_id} if self.source.version_id else {}

    def _call(self, operation: str, **parameters: object) -> Any:
        payer = {"RequestPayer": "requester"} if self.source.requester_pays else {}
        return call(self.access, operation, Bucket=self.source.bucket, **payer, **parameters)


def _seconds(time: str) -> float | None:
    try:
        return datetime.fromisoformat(time).timestamp()
    except ValueError:
        return None


def _pin(file: RemoteFile) -> dict[str, str]:
    return {"IfMatch": f'"{file.etag}"'} if file.etag else {}


STORE = S3Store
