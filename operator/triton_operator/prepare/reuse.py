"""Finds a source's files on the volume, so that a revert or an edit of the config downloads nothing."""

from pathlib import Path

from triton_operator.cancellation import Cancellation
from triton_operator.repository.digest import has_digest
from triton_operator.repository.record import Origin, Revision, Signer
from triton_operator.repository.store import ModelStore
from triton_operator.repository.tree import LocalFile, SourceTree


class LocalCopies:
    """Finds files on the volume by their digest, in the published revision or in `originals`."""

    def __init__(self, store: ModelStore, published: Revision | None, damaged: frozenset[str]) -> None:
        self._store = store
        self._origins = published.origins if published else {}
        self._versions = published.versions if published else {}
        self._live: dict[str, Path] = {}
        # A file in a damaged folder may still be intact. Using it is safe, because every copy is verified.
        self._in_damaged_folders: dict[str, Path] = {}
        for name, files in (published.entries() if published else {}).items():
            paths = self._in_damaged_folders if name in damaged else self._live
            paths.update((entry.digest, store.live / path) for path, entry in files.items())

    def path(self, digest: str) -> Path:
        return (
            self._live.get(digest) or self._in_damaged_folders.get(digest) or self._store.originals / digest
        )

    def candidates(self) -> list[LocalFile]:
        """Lists the local files that a download may reuse, if the source's file still has the same ETag."""
        return [
            LocalFile(self.path(entry.digest), entry, name)
            for origin in self._origins.values()
            for name, entry in origin.files.items()
            if entry.etag
        ]

    def signer(self, fingerprint: str) -> Signer | None:
        """Returns who had signed a source that was pulled before, if it was verified."""
        return next((each.signer for each in self._versions.values() if each.origin == fingerprint), None)

    def view(self, fingerprint: str, root: Path, cancel: Cancellation) -> SourceTree | None:
        """Rebuilds a source in `root` from links. Returns None unless it was pulled before and is all here.

        A source that was recorded without its digest counts as absent, so that a pull takes the digest.
        """
        origin = self._origins.get(fingerprint)
        if not (origin and origin.source_digest and self._complete(origin, cancel)):
            return None
        for folder in ("", *origin.folders):
            (root / folder).mkdir(parents=True, exist_ok=True)
        for path, entry in origin.files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).symlink_to(self.path(entry.digest))
        return SourceTree(
            root, origin.files, origin.folders, origin.single_object, origin.conversion, origin.source_digest
        )

    def _complete(self, origin: Origin, cancel: Cancellation) -> bool:
        digests = {entry.digest for entry in origin.files.values()} - self._live.keys()
        if digests & self._in_damaged_folders.keys():
            return False
        return all(
            self.path(each).is_file() and has_digest(self.path(each), each, cancel) for each in digests
        )
