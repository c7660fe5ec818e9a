"""What a source holds now, at the cost of a HEAD or a listing."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError, invalid_artifact
from triton_operator.limits import Limits
from triton_operator.repository.digest import hash_value
from triton_operator.sources import paths
from triton_operator.sources.access import Access
from triton_operator.sources.client import Client, Refusal
from triton_operator.sources.dialing import Interrupted

_HADOOP_FOLDER = "_$folder$"
# Keys that are left out do not count as files, yet a listing has to end.
_MAX_SKIPPED_KEYS = 1_000_000


@dataclass(frozen=True, slots=True)
class RemoteFile:
    path: str
    key: str
    size: int
    etag: str
    """Without its quotes."""


@dataclass(frozen=True)
class Listing:
    files: tuple[RemoteFile, ...]
    folders: tuple[str, ...]
    single_object: bool
    fingerprint: str
    """Of everything that decides what a fetch produces and checks, but not of where it comes from."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def list_source(source: Source, access: Access, limits: Limits, cancel: Cancellation) -> Listing:
    return list_with(Client(access, source.bucket), source, limits, cancel)


def list_with(client: Client, source: Source, limits: Limits, cancel: Cancellation) -> Listing:
    # A proxy in front of the store may resolve these, and so reach a bucket that is not allowed.
    if {".", ".."} & {source.bucket, *source.key.split("/")}:
        raise StallingError(Reason.SOURCE_NOT_FOUND, f"{source.uri} has a . or .. segment. Write it without.")
    pinned = source.version_id or source.sha256
    refusal = Refusal(404, "")
    if source.key and not source.key.endswith("/"):
        try:
            return _list_object(client, source, limits)
        except Refusal as error:
            refusal = error
    if source.version_id and refusal.status in (400, 404, 405):
        raise StallingError(
            Reason.SOURCE_NOT_FOUND,
            f"{source.uri} is not an object with the version {source.version_id}. "
            "Check source.uri and source.versionId.",
        )
    # Also after a denial: a HEAD does not say why, and S3 denies a missing key to some who may list.
    listing = _list_prefix(client, source, limits, cancel)
    if listing and pinned:
        raise invalid_artifact(
            f"{source.uri} is a prefix, and source.sha256 and source.versionId apply to a single object. "
            "Remove them, or name an object or an archive.",
        )
    if listing:
        return listing
    if refusal.status in (401, 403):
        raise client.explain(refusal, source.key, "s3:GetObject and the object exists")
    selection = " that include and exclude select" if source.include or source.exclude else ""
    raise StallingError(
        Reason.SOURCE_NOT_FOUND,
        f"{source.uri} is neither an object nor a prefix with files{selection}. "
        "Upload the model, or correct the source.",
    )


def _list_object(client: Client, source: Source, limits: Limits) -> Listing:
    query = {"versionId": source.version_id} if source.version_id else {}
    headers = client.retry(lambda: client.head(source.key, query, {}))
    length, etag = headers.get("content-length", ""), headers.get("etag", "")
    # Some tools mark a folder with an empty object that has no slash.
    is_marker = length == "0" and "directory" in headers.get("content-type", "")
    if is_marker or not (length.isdecimal() and etag):
        raise Refusal(404, "")
    file = RemoteFile(source.key.rpartition("/")[2], source.key, int(length), etag.strip('"'))
    paths.require_safe(file.path, source.uri)
    paths.require_within(limits, source.uri, files=1, size=file.size)
    # Any object may turn out to be an archive, to whose members the globs apply.
    options = [sorted(source.include), sorted(source.exclude), (source.sha256 or "").lower()]
    return Listing((file,), (), True, hash_value([file.path, file.size, file.etag, options]))


def _list_prefix(client: Client, source: Source, limits: Limits, cancel: Cancellation) -> Listing | None:
    files: dict[str, RemoteFile] = {}
    folders: set[str] = set()
    total = 0
    for file in walk(client, source.key, limits):
        cancel.check()
        is_folder = file.key.endswith("/") or (file.key.endswith(_HADOOP_FOLDER) and not file.size)
        path = paths.tidy(file.path.removesuffix(_HADOOP_FOLDER)) if is_folder else file.path
        if not path or paths.is_litter(path) or not paths.is_selected(path, source):
            continue
        paths.require_safe(path, source.uri)
        if is_folder:
            folders.add(path)
        elif files.setdefault(path, file).key != file.key:
            raise invalid_artifact(
                f"The keys {files[path].key!r} and {file.key!r} are one file on disk. Remove one of them.",
            )
        else:
            total += file.size
        paths.require_within(limits, source.uri, files=max(len(files), len(folders)), size=total)
    if not files:
        return None
    paths.require_few_folders(limits, source.uri, files, folders)
    paths.require_no_clash(files, folders, source.uri)
    ordered = tuple(files[path] for path in sorted(files))
    fingerprint = hash_value([[(file.path, file.size, file.etag) for file in ordered], sorted(folders)])
    return Listing(ordered, tuple(sorted(folders)), False, fingerprint)


def walk(client: Client, key: str, limits: Limits) -> Iterator[RemoteFile]:
    """Every key below a folder, markers included. The paths are not yet known to be safe."""
    prefix = key if key.endswith("/") or not key else f"{key}/"
    query = {"list-type": "2", "prefix": prefix, "encoding-type": "url"}
    seen = 0
    while seen <= limits.max_files + _MAX_SKIPPED_KEYS:
        try:
            files, token = client.retry(partial(_page, client, query))
        except Refusal as refusal:
            needed = "s3:ListBucket for a prefix, or s3:GetObject for an object that exists"
            raise client.explain(refusal, key, needed) from None
        yield from files
        if not token:
            return
        query["continuation-token"] = token
        seen += max(len(files), 1000)
    raise paths.too_many_files(limits, f"s3://{client.bucket}/{key}")


def _page(client: Client, query: dict[str, str]) -> tuple[list[RemoteFile], str | None]:
    invalid = Interrupted("the reply is not an S3 listing")
    try:
        page = ElementTree.fromstring(client.document(query))
        space, _, name = page.tag.rpartition("}")
        space += "}" if space else ""
        encoded = page.findtext(f"{space}EncodingType") == "url"
        files = []
        for entry in page.findall(f"{space}Contents"):
            key = entry.findtext(f"{space}Key", "")
            key = unquote_plus(key, errors="strict") if encoded else key
            size, etag = int(entry.findtext(f"{space}Size", "")), entry.findtext(f"{space}ETag", "")
            if size < 0 or not key.startswith(query["prefix"]) or not (etag.isascii() and etag.isprintable()):
                raise invalid
            files.append(
                RemoteFile(paths.tidy(key.removeprefix(query["prefix"])), key, size, etag.strip('"'))
            )
    except (ElementTree.ParseError, ValueError, LookupError):
        raise invalid from None
    truncated = page.findtext(f"{space}IsTruncated") == "true"
    token = page.findtext(f"{space}NextContinuationToken") if truncated else None
    if name != "ListBucketResult" or (truncated and token in (None, "", query.get("continuation-token"))):
        raise invalid
    return files, token
