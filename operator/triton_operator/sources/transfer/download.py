"""Writes one object to one file: by copying a matching file on the volume, or by downloading it in parallel parts."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from triton_operator.errors import Reason, StallingError
from triton_operator.repository.digest import PART_SIZE, FileEntry, combine, has_digest, is_sha256, new_part
from triton_operator.repository.files import FILE_MODE, copy_file
from triton_operator.repository.tree import LocalFile
from triton_operator.sources.checksums import Checksum
from triton_operator.sources.store import RemoteFile, Store
from triton_operator.sources.transfer.parts import read_parts
from triton_operator.sources.transfer.progress_log import CHECKPOINT_BYTES, Checkpoint, ProgressLog
from triton_operator.sources.transfer.remote import RangeIgnored, RemoteObject
from triton_operator.sources.transfer.workers import WorkItem
from triton_operator.sources.workdir import write_back


@dataclass(frozen=True)
class Transfer:
    """What the downloads of one fetch share."""

    store: Store
    progress_log: ProgressLog
    scratch: Path
    advance: Callable[[int], None]
    entries: dict[str, FileEntry]
    """The size and digest of each file that has been verified, by path."""


def wrong_sha256(name: str, found: str, pinned: str) -> StallingError:
    return StallingError(
        Reason.CHECKSUM_MISMATCH,
        f"{name} has the SHA-256 {found}, and source.sha256 is {pinned}. "
        "Upload the right file, or correct source.sha256.",
    )


class Download:
    """The download of one file.

    Workers write its parts in any order. The store's checksum needs the bytes in order, so each part is read back
    from the page cache once all earlier parts have arrived. A file that fails its checksum is downloaded once more.
    """

    def __init__(self, transfer: Transfer, file: RemoteFile, path: str, *, exists: bool) -> None:
        self._transfer = transfer
        self._file = file
        self._path = path
        self._exists = exists
        self._remote = RemoteObject(transfer.store, file)
        self._abort = transfer.store.client.abort
        self._sha256 = None if file.gzipped else transfer.store.source.sha256  # inflate_all checks those
        self._count = -(-file.size // PART_SIZE)
        self._lock = threading.Lock()
        self._second_try = False
        self._reset()

    def _reset(self) -> None:
        self._parts: dict[int, bytes] = {}
        self._checked = 0
        self._checking = False
        self._checksum: Checksum | None = None
        self._other_checksums: Iterator[Checksum] = iter(())

    def start(self, local: Sequence[LocalFile], buffer: memoryview) -> list[WorkItem]:
        """Copies a matching local file, or else begins the download. Returns the work that remains."""
        if any(self._copy(candidate, buffer) for candidate in local):
            return []
        known = self._transfer.progress_log.parts(self._file) if self._exists else {}
        # Staging hard-links finished files, perhaps into the repository. Such a file must not be modified.
        if known and os.stat(self._path).st_nlink > 1:
            self._replace_with_copy(Path(self._path))
        if self._count > 1:
            self._choose_checksum()
        if known:
            os.truncate(self._path, self._file.size)
        else:
            self._remove()
        if self._count:
            parts = [partial(self._get_part, index, known.get(index)) for index in range(self._count)]
            return read_parts(self._remote, parts, self._first_missing(known), buffer)
        with self._open():
            self._choose_checksum()
        return self._finish(buffer)

    def _first_missing(self, known: Mapping[int, Checkpoint]) -> tuple[int, int]:
        """Returns the first range that no checkpoint covers, which is empty if they cover the whole file."""
        for index in range(self._count):
            start, end = self._span(index)
            if (position := start + (known[index].length if index in known else 0)) < end:
                return position, end
        return 0, 0

    def _copy(self, local: LocalFile, buffer: memoryview) -> bool:
        try:
            if local.path.stat().st_size != self._file.size:
                return False
            self._replace_with_copy(local.path)
        except OSError:  # If the volume is at fault, the download says so.
            return False
        with self._open() as descriptor:
            parts = [self._hash_part(descriptor, index, buffer) for index in range(self._count)]
        digest, recorded, pinned = combine(parts), local.entry.digest, self._pinned()
        intact = (
            has_digest(Path(self._path), recorded, self._abort) if is_sha256(recorded) else digest == recorded
        )
        # An ETag may only look like a digest, so a copy from another path must also match the store's checksum.
        proofs = [pinned] if pinned else None if local.name == self._file.path else self._remote.checksums()
        if not intact or (proofs is not None and not any(self._satisfies(each, buffer) for each in proofs)):
            self._remove()
            return False
        self._transfer.advance(self._file.size)
        self._transfer.entries[self._file.path] = FileEntry(self._file.size, digest, self._file.tag)
        return True

    def _get_part(self, index: int, known: Checkpoint | None, buffer: memoryview) -> list[WorkItem]:
        with self._open() as descriptor:
            digest = self._receive(descriptor, index, known, buffer)
            if self._count == 1:
                self._choose_checksum()
            complete = self._check_in_order(descriptor, index, digest, buffer)
        return self._finish(buffer) if complete else []

    def _receive(self, descriptor: int, index: int, known: Checkpoint | None, buffer: memoryview) -> bytes:
        start, end = self._span(index)
        position, digest = start, new_part()
        if known:
            self._feed(descriptor, start, start + known.length, buffer, digest.update)
            if digest.digest() == known.digest:
                position += known.length
                self._transfer.advance(known.length)
            else:
                digest = new_part()
        recorded = position

        def write(data: bytes) -> None:
            nonlocal position, recorded
            digest.update(data)
            while data:
                written = os.pwrite(descriptor, data, position)
                data, position = data[written:], position + written
                self._transfer.advance(0 if self._second_try else written)
            if position == end or position - recorded >= CHECKPOINT_BYTES:
                self._transfer.progress_log.record(self._file, index, position - start, digest.digest())
                recorded = position

        try:
            self._remote.read(position, end, len(buffer), write)
        except RangeIgnored:  # the part will be read again, and counted then
            self._transfer.advance(0 if self._second_try else start - position)
            raise
        return digest.digest()

    def _check_in_order(self, descriptor: int, index: int, digest: bytes, buffer: memoryview) -> bool:
        """Notes a part, and feeds the contiguous parts to the checksum. Returns True once every part has been fed."""
        with self._lock:
            self._parts[index] = digest
            if self._checking:
                return False
            self._checking = True
        while self._checked < self._count:
            with self._lock:
                if self._checked not in self._parts:
                    self._checking = False
                    return False
            start, end = self._span(self._checked)
            if self._checksum:
                self._feed(descriptor, start, end, buffer, self._checksum.update)
            write_back(descriptor, end)
            self._checked += 1
        return True

    def _pinned(self) -> Checksum | None:
        return Checksum("sha256", bytes.fromhex(self._sha256)) if self._sha256 else None

    def _choose_checksum(self) -> None:
        self._checksum = self._pinned()
        if not self._checksum and self._file.size:
            self._other_checksums = self._remote.checksums()
            self._checksum = next(self._other_checksums, None)

    def _finish(self, buffer: memoryview) -> list[WorkItem]:
        self._remote.close()
        checksum, pinned = self._checksum, self._sha256
        if (
            not checksum
            or checksum.matches()
            or any(self._satisfies(c, buffer) for c in self._other_checksums)
        ):
            digest = combine(self._parts[index] for index in range(self._count))
            self._transfer.entries[self._file.path] = FileEntry(
                self._file.size, digest, self._file.tag or None
            )
            return []
        # If the bytes match the store's checksum, source.sha256 is wrong, and a second download would not help.
        if not (pinned and any(self._satisfies(each, buffer) for each in self._remote.checksums())):
            self._transfer.progress_log.forget(self._file)
            self._remove()
            if not self._second_try:
                self._second_try = True
                self._reset()
                return [partial(self.start, ())]
        if pinned:
            raise wrong_sha256(self._remote.name, checksum.digest().hex(), pinned)
        raise StallingError(
            Reason.CHECKSUM_MISMATCH,
            f"{self._remote.name} was downloaded twice and does not match the store's "
            f"{checksum.algorithm.upper()} checksum. Upload it again, and check any proxy in between.",
        )

    def _satisfies(self, checksum: Checksum, buffer: memoryview) -> bool:
        with self._open() as descriptor:
            self._feed(descriptor, 0, self._file.size, buffer, checksum.update)
        return checksum.matches()

    def _hash_part(self, descriptor: int, index: int, buffer: memoryview) -> bytes:
        digest = new_part()
        self._feed(descriptor, *self._span(index), buffer, digest.update)
        return digest.digest()

    def _feed(
        self, descriptor: int, start: int, end: int, buffer: memoryview, sink: Callable[[memoryview], object]
    ) -> None:
        while start < end and (count := os.preadv(descriptor, [buffer[: end - start]], start)):
            self._abort.check()
            sink(buffer[:count])
            start += count

    def _span(self, index: int) -> tuple[int, int]:
        return index * PART_SIZE, min((index + 1) * PART_SIZE, self._file.size)

    @contextmanager
    def _open(self) -> Iterator[int]:
        self._abort.check()
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, FILE_MODE)
        self._exists = True
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _replace_with_copy(self, original: Path) -> None:
        copy = self._transfer.scratch / f"copy-{threading.get_ident()}"
        try:
            copy_file(original, copy, self._abort)
            self._abort.check()
            os.rename(copy, self._path)
        finally:
            copy.unlink(missing_ok=True)
        self._exists = True

    def _remove(self) -> None:
        self._abort.check()
        if self._exists:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
            self._exists = False
