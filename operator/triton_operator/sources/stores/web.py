"""https:// and http://: one file or archive on any web server."""

import base64
import hashlib
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from email.message import Message
from urllib.parse import unquote, urlsplit

from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError
from triton_operator.limits import MIB, Limits
from triton_operator.repository.digest import hash_value
from triton_operator.sources import paths
from triton_operator.sources.access import Access, AccessPolicy
from triton_operator.sources.http import guard
from triton_operator.sources.http.client import HttpError, HttpResponse
from triton_operator.sources.store import RemoteFile, Resolved, Store
from triton_operator.sources.stores import logins
from triton_operator.sources.transfer.remote import count_download

_SAMPLE = 512
_FIRST_BYTES = {"Range": f"bytes=0-{_SAMPLE - 1}"}
_AS_STORED = {"Accept-Encoding": "gzip"}
_START = rb"(\xef\xbb\xbf)?\s*"
_HTML = re.compile(
    _START + rb"(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*+<(!doctype html|html|head|body)", re.I | re.S
)
# The headers in which servers state a digest of the whole file, whichever range is asked for.
_DIGESTS = (
    ("repr-digest", r"sha-256=:([\w+/]{43}=):", "sha256", base64.b64decode),
    ("digest", r"(?i)sha-256=([\w+/]{43}=)", "sha256", base64.b64decode),
    ("x-checksum-sha256", r"^([0-9a-fA-F]{64})$", "sha256", bytes.fromhex),
    ("x-goog-hash", r"crc32c=([\w+/]{6}==)", "crc32c", base64.b64decode),
    ("x-ms-blob-content-md5", r"^([\w+/]{22}==)$", "md5", base64.b64decode),
)


class WebStore(Store):
    """Reads one URL. It detects a change by the ETag or Last-Modified, or else by reading the whole file."""

    @classmethod
    def resolve_access(cls, source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
        read = logins.picker(username=("username",), password=("password",), token=("token",))
        expected = "username and password, token or ca.crt"
        home = guard.origin_of(source.uri)
        access = logins.resolve(source, secret, policy, read=read, expected=expected, home=home)
        return replace(access, allowed_hosts=policy.allowed_buckets, link=hash_value(source.uri))

    def resolve(self, limits: Limits, cancel: Cancellation) -> Resolved:
        file = self.client.query("a file", lambda: self._probe(limits, cancel))
        return Resolved([file], single=True, revision=file.etag, immutable=not file.location)

    def open(self, file: RemoteFile, span: Mapping[str, str]) -> HttpResponse:
        as_stored = _AS_STORED if file.gzipped else {}
        return self.client.get(
            self.source.uri, self._authorization() | as_stored | dict(span)
        ).require_success()

    def is_same(self, file: RemoteFile, headers: Mapping[str, str]) -> bool:
        return not file.location or _validator(headers) == file.etag

    def name(self, file: RemoteFile) -> str:
        return self.source.shown

    def explain(self, refusal: HttpError, name: str) -> ModelError:
        error = super().explain(refusal, name)
        if "?" in self.source.uri and refusal.status in (400, 401, 403):
            error.message += " If the URL is signed, it may have expired."
        return error

    def _probe(self, limits: Limits, cancel: Cancellation) -> RemoteFile:
        """Describes the file from a GET of its first bytes. A HEAD would miss an HTML page, and break a signature."""
        with self._get(_FIRST_BYTES) as reply:
            headers, ranged, start = reply.headers, reply.status == 206, reply.read(_SAMPLE)
        # Some servers call every file text/html, so that alone says nothing.
        if _HTML.match(start) or (
            "html" in headers.get("content-type", "") and re.match(_START + b"<", start)
        ):
            raise guard.denied(
                f"{self.source.shown} gave an HTML page, such as a login or a preview, in place of a file. "
                "Use the link that downloads it, and set source.secretRef if that needs credentials."
            )
        length = (
            headers.get("content-range", "").rpartition("/")[2]
            if ranged
            else headers.get("content-length", "")
        )
        name, validator, checksum = self._file_name(headers), _validator(headers), _stated_digest(headers)
        # GCS inflates a gzip-stored object for this request and ignores its range, but describes the stored bytes.
        if gzipped := _is_gzipped(headers) and self._sends_as_stored():
            length, ranged = headers["x-goog-stored-content-length"], True
        elif _is_gzipped(headers):
            checksum = None
        if length.isdecimal() and validator:
            # A redirect may later lead to another file of the same time and size, so its path is part of the
            # location. A path on another host is left out, because it may hold a signature that changes.
            at_home = guard.origin_of(reply.url) == self.access.endpoint
            location = hash_value([self.source.uri, at_home and urlsplit(reply.url).path])[:16]
            return RemoteFile(name, name, int(length), validator, checksum, location, ranged, gzipped=gzipped)
        if length.isdecimal() and self.source.sha256:
            return RemoteFile(name, name, int(length), f"sha256:{self.source.sha256.lower()}", ranged=ranged)
        size, digest = self._read_through(limits, cancel)
        return RemoteFile(name, name, size, digest, checksum or digest, ranged=ranged)

    def _sends_as_stored(self) -> bool:
        """Says whether a gzip-stored object can be had compressed. A proxy in front of GCS may always inflate it."""
        with self._get(_FIRST_BYTES | _AS_STORED) as reply:
            return reply.headers.get("content-encoding") == "gzip"

    def _read_through(self, limits: Limits, cancel: Cancellation) -> tuple[int, str]:
        """Finds the size and the digest of a file whose server gives no way to tell that it has changed."""
        size, digest = 0, hashlib.sha256()
        with self._get({}) as reply:
            while block := reply.read(MIB):
                cancel.check()
                count_download(len(block))
                digest.update(block)
                size += len(block)
                paths.require_within(limits, self.source.shown, files=1, size=size)
        return size, f"sha256:{digest.hexdigest()}"

    def _get(self, headers: dict[str, str]) -> HttpResponse:
        reply = self.client.request("GET", self.source.uri, self._authorization() | headers)
        if reply.status == 416 and headers:  # an empty file has no first bytes
            reply.close()
            return self._get({})
        return reply.require_success()

    def _authorization(self) -> dict[str, str]:
        login = dict(self.access.login)
        if "token" in login:
            return {"Authorization": f"Bearer {login['token']}"}
        return {"Authorization": logins.basic(login)} if login else {}

    def _file_name(self, headers: Mapping[str, str]) -> str:
        disposition = Message()
        disposition["content-disposition"] = headers.get("content-disposition", "")
        names = (disposition.get_filename() or "", unquote(urlsplit(self.source.uri).path))
        return next((name for name in map(posixpath.basename, names) if name.strip(".")), "model")


def _is_gzipped(headers: Mapping[str, str]) -> bool:
    described = headers.keys() >= {"x-goog-generation", "x-goog-stored-content-length"}
    return described and headers.get("x-goog-stored-content-encoding") == "gzip"


def _validator(headers: Mapping[str, str]) -> str:
    if _is_gzipped(headers):  # the inflated and the stored form need not share an ETag
        return headers["x-goog-generation"][:200]
    etag = headers.get("etag", "").removeprefix("W/").strip('"')
    return (etag or headers.get("last-modified", ""))[:200]


def _stated_digest(headers: Mapping[str, str]) -> str | None:
    for header, pattern, algorithm, decode in _DIGESTS:
        if match := re.search(pattern, headers.get(header, "")):
            return f"{algorithm}:{decode(match[1]).hex()}"
    return None


STORE = WebStore
