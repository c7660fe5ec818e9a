"""Lists the files that a source holds now, in any store."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Annotated
from urllib.parse import unquote

from pydantic import Field

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError, invalid_artifact
from triton_operator.limits import MIB, Limits
from triton_operator.repository.digest import hash_value
from triton_operator.sources import paths
from triton_operator.sources.access import Access
from triton_operator.sources.checkpoint_files import spare_files
from triton_operator.sources.http.client import HttpError
from triton_operator.sources.http.dates import unix_time
from triton_operator.sources.registry import naming_the_version, open_store
from triton_operator.sources.store import RemoteFile, Resolved, Store
from triton_operator.sources.stores.hub_weights import needed

SIGNATURE = "model.sig"
MAX_SIGNATURE_BYTES = 64 * MIB
_HADOOP_FOLDER = "_$folder$"


@dataclass(frozen=True)
class Listing:
    """The files of a source that are to be pulled, with safe paths and with the globs applied."""

    files: tuple[RemoteFile, ...]
    folders: tuple[str, ...]
    single_object: bool
    fingerprint: str
    """A digest of all that decides what a fetch produces. A file's location counts only if its ETag is not a hash."""
    revision: str | None = None
    """The commit, digest, version or ETag."""
    immutable: bool = False
    format_1_fingerprint: str = ""
    """The fingerprint without any file's location, as records of format 1 have it."""
    drop_unused: bool = False
    """Whether the files of a checkpoint that a conversion does not use were left out."""
    signed: bool = False
    """Whether a signature is required. No file was left out then, because the signed names decide which are needed."""
    signature: "Listing | None" = None
    """The model.sig that lies beside a single file, if a signature is required."""
    # It differs from one listing to the next, so it is kept out of all that identifies a request or a Job.
    age: Annotated[float | None, Field(exclude=True)] = field(default=None, compare=False, repr=False)
    """How many seconds ago a prefix's newest file was uploaded. None for a source that appears all at once."""

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_packed(self) -> bool:
        """Whether the files are layers, or one object that may be an archive. Only unpacking shows what they hold."""
        return self.single_object or any(file.layer for file in self.files)


def list_source(
    source: Source,
    access: Access,
    limits: Limits,
    cancel: Cancellation,
    *,
    drop_unused: bool = False,
    signed: bool = False,
) -> Listing:
    with naming_the_version(source, access):
        store = open_store(with_signature(source) if signed else source, access)
        return list_with(store, limits, cancel, drop_unused=drop_unused, signed=signed)


def with_signature(source: Source) -> Source:
    """Adds the signature to a source's globs. Given any glob, the Hub's store does not choose among the files."""
    return source.model_copy(update={"include": [*(source.include or ["*"]), SIGNATURE]})


def signature_beside(source: Source) -> Source:
    """Returns the source that names the model.sig beside a single file. A URL keeps its query, which may be a login."""
    path = _without_query(source)
    uri = f"{path.rpartition('/')[0]}/{SIGNATURE}{source.uri.removeprefix(path)}"
    return source.model_copy(
        update={"uri": uri, "version_id": None, "sha256": None, "include": [], "exclude": []}
    )


def _without_query(source: Source) -> str:
    return re.split("[?#]", source.uri)[0] if source.scheme in ("http", "https") else source.uri


def _list_signature_beside(
    file: RemoteFile, store: Store, limits: Limits, cancel: Cancellation
) -> Listing | None:
    """Lists the model.sig beside a single file. Returns None if there is none, or if the file is an archive.

    The URI must spell the file's name, so that a server cannot choose which of several signed files is taken.
    """
    source, name = store.source, file.path
    spelled = _without_query(source).rpartition("/")[2]
    is_named = name in (spelled, unquote(spelled)) and not (store.access.registered or source.scheme == "oci")
    if not is_named or "." not in name or name.lower().endswith(paths.ARCHIVE_SUFFIXES):
        return None
    bounded = replace(limits, max_unpacked_bytes=MAX_SIGNATURE_BYTES)
    try:
        listing = list_source(signature_beside(source), store.access, bounded, cancel)
    except StallingError:  # S3 may answer 403 for a key that does not exist
        return None
    return listing if listing.single_object else None


def choose_files(names: Collection[str], source: Source, *, drop_unused: bool) -> dict[str, str]:
    """Makes the choice that a signed listing has left open. Returns each chosen name by its path on the volume."""
    chosen = needed(names) if source.scheme == "hf" and not source.include else {name: name for name in names}
    spare = spare_files(chosen) if drop_unused else ()
    return {path: name for path, name in chosen.items() if path not in spare}


def list_with(
    store: Store, limits: Limits, cancel: Cancellation, *, drop_unused: bool, signed: bool = False
) -> Listing:
    source = store.source
    # A proxy in front of the store may resolve . and .. segments, and so reach a bucket that is not allowed.
    if {".", ".."} & set(source.shown.split("/")):
        raise StallingError(
            Reason.SOURCE_NOT_FOUND, f"{source.shown} has a . or .. segment. Write it without."
        )
    try:
        found = store.resolve(limits, cancel)
        files, folders = _select(found, source, limits, cancel)
        if found.denial and not files:
            raise found.denial
    except HttpError as refusal:
        raise store.explain(refusal, source.shown) from None
    if not files:
        selection = " that include and exclude select" if source.include or source.exclude else ""
        raise StallingError(
            Reason.SOURCE_NOT_FOUND,
            f"{source.shown} is neither an object nor a prefix with files{selection}. "
            "Upload the model, or correct the source.",
        )
    if (source.version_id or source.sha256) and not found.single:
        raise invalid_artifact(
            f"{source.shown} is a prefix, and source.sha256 and source.versionId apply to a single object. "
            "Remove them, or name an object or an archive.",
        )
    # A version enters a registry only when its upload has ended.
    age = _age(files, store) if found.piecemeal and not store.access.registered else None
    if drop_unused and not signed and (spare := spare_files({file.path for file in files})):
        files, folders = [file for file in files if file.path not in spare], []
    format_1 = fingerprint = _fingerprint(files, folders, source, found.single)
    if any(file.location for file in files):
        format_1 = _fingerprint(
            [replace(file, location=None) for file in files], folders, source, found.single
        )
    revision = found.revision
    if version := store.access.registered:
        # The status gives the registry's version, so a new version counts as a change even if its files are the same.
        revision = version.number
        format_1 = fingerprint = hash_value([fingerprint, revision])
    signature = _list_signature_beside(files[0], store, limits, cancel) if signed and found.single else None
    if signed:  # nothing that was pulled without verification may pass for this
        beside = signature.fingerprint if signature else SIGNATURE
        format_1 = fingerprint = hash_value([fingerprint, beside, drop_unused])
    return Listing(
        tuple(files),
        tuple(folders),
        found.single,
        fingerprint,
        revision,
        found.immutable,
        format_1,
        drop_unused,
        signed,
        signature,
        age=age,
    )


def _age(files: list[RemoteFile], store: Store) -> float:
    """Returns the age of the newest file by the store's own clock, since ours may differ. An unknown age is 0."""
    if (now := unix_time(store.client.date or "")) is None:
        return 0
    return max(0, min(0 if file.modified is None else now - file.modified for file in files))


def _fingerprint(files: list[RemoteFile], folders: list[str], source: Source, single: bool) -> str:
    # Any object may turn out to be an archive, to whose members the globs apply.
    options = [sorted(source.include), sorted(source.exclude), (source.sha256 or "").lower()]
    if single:
        return hash_value([files[0].path, files[0].size, files[0].tag, options])
    layers = [[[str(file.layer) for file in files], options]] if files[0].layer else []
    if weights := [file.path for file in files if file.layer and file.layer.weights]:
        layers.append([weights])
    return hash_value([[(file.path, file.size, file.tag) for file in files], folders, *layers])


def _select(
    found: Resolved, source: Source, limits: Limits, cancel: Cancellation
) -> tuple[list[RemoteFile], list[str]]:
    files: dict[str, RemoteFile] = {}
    folders: set[str] = set()
    total = 0
    for file in found.files:
        cancel.check()
        packed = found.single or file.layer
        is_folder = not packed and (
            file.key.endswith("/") or (file.key.endswith(_HADOOP_FOLDER) and not file.size)
        )
        path = paths.tidy(file.path.removesuffix(_HADOOP_FOLDER)) if is_folder else file.path
        if not packed and (not path or paths.is_os_metadata(path) or not paths.is_selected(path, source)):
            continue
        paths.require_safe(path, source.shown)
        if is_folder:
            folders.add(path)
        elif files.setdefault(path, file).key != file.key:
            raise invalid_artifact(
                f"The keys {files[path].key!r} and {file.key!r} are one file on disk. Remove one of them.",
            )
        else:
            total += file.size
        paths.require_within(limits, source.shown, files=max(len(files), len(folders)), size=total)
    paths.require_few_folders(limits, source.shown, files, folders)
    paths.require_no_clash(files, folders, source.shown)
    return [files[path] for path in sorted(files)], sorted(folders)
