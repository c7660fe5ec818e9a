"""What an earlier fetch left in a work folder. A power cut can leave any of it wrong, so none is trusted."""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from triton_operator.cancellation import Cancellation
from triton_operator.repository.digest import PART_SIZE, FileEntry, hash_file
from triton_operator.repository.tree import SourceTree
from triton_operator.sources.listing import RemoteFile

_MAX_FILES_TO_REHASH = 64


class Checkpoint(NamedTuple):
    """The SHA-256 of the first bytes of a part, or of all of them."""

    length: int
    digest: bytes


class Journal:
    """How far each part was received. Its bytes are reused only if the disk still matches."""

    def __init__(self, path: Path) -> None:
        self._parts: dict[tuple[str, str, int], dict[int, Checkpoint]] = defaultdict(dict)
        self._lock = threading.Lock()
        self._file = path.open("ab", buffering=0)
        with path.open("rb") as lines:
            self._replay(lines)

    def _replay(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            with suppress(ValueError, TypeError):
                name, etag, size, index, length, digest = json.loads(line)
                if index is None:
                    self._parts.pop((name, etag, size), None)
                else:
                    self._parts[name, etag, size][index] = Checkpoint(int(length), bytes.fromhex(digest))

    def parts(self, file: RemoteFile) -> dict[int, Checkpoint]:
        return self._parts.get((file.path, file.etag, file.size), {})

    def record(self, file: RemoteFile, index: int, length: int, digest: bytes) -> None:
        self._append([file.path, file.etag, file.size, index, length, digest.hex()])

    def forget(self, file: RemoteFile) -> None:
        self._append([file.path, file.etag, file.size, None, None, None])

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _append(self, entry: list[object]) -> None:
        # The line break comes first, to end a line that a crash tore.
        line = f"\n{json.dumps(entry)}".encode()
        with self._lock:
            self._file.write(line)


def is_cheap_to_hash(tree: SourceTree) -> bool:
    size = sum(entry.size for entry in tree.files.values())
    return size <= PART_SIZE and len(tree.files) <= _MAX_FILES_TO_REHASH


def save_receipt(path: Path, fingerprint: str, tree: SourceTree, *, flushed: bool) -> None:
    """Marks a fetch as complete. A tree that was not flushed is hashed again before it is trusted."""
    files = {
        name: [entry.size, entry.digest, entry.etag, os.stat(f"{tree.root}/{name}").st_mtime_ns]
        for name, entry in tree.files.items()
    }
    receipt = [fingerprint, tree.root.name, flushed, files, tree.folders, tree.single_object]
    path.write_text(json.dumps(receipt), encoding="utf-8")


def load_receipt(path: Path, fingerprint: str, cancel: Cancellation) -> SourceTree | None:
    try:
        saved, root_name, flushed, files, folders, single_object = json.loads(path.read_bytes())
        root = path.with_name(root_name)
        if saved != fingerprint or not all((root / folder).is_dir() for folder in folders):
            return None
        for name, (size, digest, _, mtime_ns) in files.items():
            status = os.stat(f"{root}/{name}")
            if (status.st_size, status.st_mtime_ns) != (size, mtime_ns):
                return None
            if not flushed and hash_file(root / name, cancel) != digest:
                return None
    except (OSError, ValueError, TypeError):
        return None
    entries = {name: FileEntry(size, digest, etag) for name, (size, digest, etag, _) in files.items()}
    return SourceTree(root, entries, tuple(folders), single_object)
