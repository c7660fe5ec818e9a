"""File digests. A file is hashed in fixed parts, so that parallel ranges can be hashed as they arrive."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from triton_operator.cancellation import Cancellation

# Part of the record format: another size gives other digests.
PART_SIZE = 8 << 20
_READ_SIZE = 1 << 20


@dataclass(frozen=True, slots=True)
class FileEntry:
    size: int
    digest: str
    etag: str | None = None
    """Of the S3 object that had exactly these bytes."""
    mtime_ns: int | None = None
    """While a published file still has it, the file need not be hashed again."""


def combine(part_digests: Iterable[bytes]) -> str:
    """A file's digest, from the SHA-256 of each of its parts. An empty file has no parts."""
    return hashlib.sha256(b"".join(part_digests)).hexdigest()


def hash_file(path: Path, cancel: Cancellation | None = None) -> str:
    parts = []
    with path.open("rb") as file:
        while file.peek(1):
            if cancel:
                cancel.check()
            part = hashlib.sha256()
            for _ in range(PART_SIZE // _READ_SIZE):
                part.update(file.read(_READ_SIZE))
            parts.append(part.digest())
    return combine(parts)


def hash_value(value: object) -> str:
    """A digest of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
