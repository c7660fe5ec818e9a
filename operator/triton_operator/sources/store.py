"""The interface of a store: it resolves a URI to files, opens a range of a file, and states a file's checksum.

Everything else, from globs to resuming, is written once for all stores. To add a store, write its module in stores/,
and add its scheme to registry.py and to the pattern in api/uri.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.limits import Limits
from triton_operator.repository.digest import hash_value
from triton_operator.sources.access import Access, AccessPolicy
from triton_operator.sources.checksums import Checksum, stated
from triton_operator.sources.http import guard
from triton_operator.sources.http.client import Client, HttpError


@dataclass(frozen=True, slots=True)
class Layer:
    """What a layer of an OCI artifact or image holds."""

    kind: Literal["file", "folder", "image"]
    """Layers of the kinds folder and image are tar files. Only /models is taken from an image."""
    title: str = ""
    weights: bool = field(default=False, repr=False)
    """Whether a ModelPack or a ModelKit files the layer under the model itself. Stored fingerprints have the repr."""


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """One file in a store's listing."""

    path: str
    key: str
    """The file's name in the store. The key of a folder ends in a slash."""
    size: int
    etag: str
    """The ETag, generation or digest with which a read insists on the listed content. It has no quotes."""
    checksum: str | None = None
    """ALGORITHM:HEX, if the listing states one."""
    location: str | None = None
    """A digest of where the file is stored. It is set if the ETag is no hash, since two files may then share it."""
    ranged: bool = True
    layer: Layer | None = None
    modified: float | None = None
    """When the file was uploaded, in seconds since 1970 by the store's clock."""
    gzipped: bool = False
    """Whether the store keeps the file compressed. The size and the checksum are then those of the stored bytes."""

    @property
    def tag(self) -> str:
        """Identifies the content: two files with different content never have the same tag."""
        return f"{self.etag}@{self.location}" if self.location else self.etag


@dataclass(frozen=True)
class Resolved:
    """The files that a store found for a URI."""

    files: Iterable[RemoteFile]
    """The files, before their paths are checked and the globs are applied."""
    single: bool = False
    revision: str | None = None
    immutable: bool = False
    """Whether the files are pinned, as by a commit, so that a later change to the source cannot affect the reads."""
    piecemeal: bool = False
    """Whether an upload makes the files appear one by one, as under a bucket's prefix."""
    denial: HttpError | None = None
    """An earlier refusal of access. If there are no files, it is reported in place of SourceNotFound."""


class Body(Protocol):
    headers: dict[str, str]

    def read(self, size: int) -> bytes: ...


class Store(ABC):
    """Reads one source, for the duration of one listing or fetch.

    Its methods may raise Interrupted, which callers retry, or HttpError, which callers pass to `explain`.
    """

    options: ClassVar[frozenset[str]] = frozenset()
    """The optional fields of spec.source that this store accepts."""
    immutable: ClassVar[bool] = False
    """Whether files are addressed by content. If so, a missing file is an error and not a sign of a new upload."""
    workers_for_large_files: ClassVar[int] = 16
    """How many parallel reads large files get. Small files get more, because latency limits them and not bandwidth."""
    permission: ClassVar[str] = "the right to read it"

    def __init__(
        self, source: Source, access: Access, revision: str | None = None, *, for_download: bool = False
    ) -> None:
        """`revision` is the commit or digest of an earlier listing. A download gets longer timeouts than a listing."""
        self.source, self.access, self.revision = source, access, revision
        self.client = Client(access, source.shown, for_download=for_download)

    @classmethod
    @abstractmethod
    def resolve_access(cls, source: Source, secret: Secret | None, policy: AccessPolicy) -> Access: ...

    def current_revision(self) -> str | None:
        """Returns the revision that the URI names now, if an immutable store can tell for less than a listing costs."""
        return None

    @abstractmethod
    def resolve(self, limits: Limits, cancel: Cancellation) -> Resolved: ...

    @abstractmethod
    def open(self, file: RemoteFile, span: Mapping[str, str]) -> AbstractContextManager[Body]:
        """Makes one attempt to read a file. `span` holds the Range header, or is empty for the whole file."""

    def checksums(self, file: RemoteFile, headers: Mapping[str, str] | None) -> Iterator[Checksum]:
        """Yields the checksums that the store may mean for a file. The file is intact if any matches, or none exists.

        `headers` are those of a read of the whole file, if there was one.
        """
        if file.checksum:
            yield stated(file.checksum, file.size)

    def is_same(self, file: RemoteFile, headers: Mapping[str, str]) -> bool:
        """Says whether a reply is of the file that was listed. Not every server honours If-Match."""
        return not file.etag or headers.get("etag", file.etag).strip('"') == file.etag

    def read_ahead(self, files: Sequence[RemoteFile]) -> Iterator[RemoteFile]:
        """Prefetches the files that are faster to read in bulk, and yields each one when it is ready to be opened."""
        return iter(())

    def name(self, file: RemoteFile) -> str:
        """Names a file in a message."""
        shown = self.source.shown
        return shown if shown.endswith(file.path) else f"{file.path} of {shown}"

    def explain(self, refusal: HttpError, name: str) -> ModelError:
        """Turns the store's error about a file or a URI into a message with the cause and the fix."""
        store = self.access.endpoint
        if refusal.status in (401, 403):
            fix = (
                "Set source.secretRef."
                if self.access.anonymous
                else f"Check the credentials, and that they have {self.permission}."
            )
            return guard.denied(f"{store} denied {name} to {self.access.reader} ({refusal}). {fix}")
        return StallingError(
            Reason.SOURCE_NOT_FOUND,
            f"{store} answered {refusal} for {name}. Check source.uri and the endpoint.",
        )

    def location_of(self, key: str) -> str:
        return hash_value([self.access.endpoint, self.source.bucket, key])[:16]
