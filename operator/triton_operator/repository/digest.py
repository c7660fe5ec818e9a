"""File digests. A file is hashed in fixed parts, so that parallel ranges can be hashed as they arrive."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3

from triton_operator.cancellation import Cancellation

# Part of the record format: another size gives other digests.
PART_SIZE = 8 << 20
_READ_SIZE = 1 << 20
# Ends each BLAKE3 digest. One without it is SHA-256.
_BLAKE3 = "-b3"
DIGEST = re.compile(f"[0-9a-f]{{64}}({_BLAKE3})?")


@dataclass(frozen=True, slots=True)
class FileEntry:
    """What the record holds about one file."""

    size: int
    digest: str
    etag: str | None = None
    """The ETag of the source's file that had exactly these bytes."""
    mtime_ns: int | None = None
    """The published file's mtime. While the file still has this mtime, it need not be hashed again."""


def new_part() -> blake3:
    return blake3()


def combine(part_digests: Iterable[bytes]) -> str:
    """Returns a file's digest, given the digest of each of its parts. An empty file has no parts."""
    return blake3(b"".join(part_digests)).hexdigest() + _BLAKE3


def hash_file(path: Path, cancel: Cancellation | None = None) -> str:
    return combine(_hash_parts(path, new_part, cancel))


def sha256_of(path: Path, cancel: Cancellation | None = None) -> str:
    """Returns a file's digest as record format 1 computed it: with SHA-256 in place of BLAKE3."""
    return hashlib.sha256(b"".join(_hash_parts(path, hashlib.sha256, cancel))).hexdigest()


def is_sha256(digest: str) -> bool:
    return not digest.endswith(_BLAKE3)


def bare(digest: str) -> str:
    """Returns a digest's hexadecimal digits, without the name of its algorithm."""
    return digest.removesuffix(_BLAKE3)


def hash_like(digest: str, path: Path, cancel: Cancellation | None = None) -> str:
    """Hashes a file with the algorithm that produced `digest`."""
    return (sha256_of if is_sha256(digest) else hash_file)(path, cancel)


def has_digest(path: Path, digest: str, cancel: Cancellation | None = None) -> bool:
    return hash_like(digest, path, cancel) == digest


def _hash_parts(path: Path, new: Callable[[], Any], cancel: Cancellation | None) -> Iterator[bytes]:
    with path.open("rb") as file:
        while file.peek(1):
            if cancel:
                cancel.check()
            part = new()
            for _ in range(PART_SIZE // _READ_SIZE):
                part.update(file.read(_READ_SIZE))
            yield part.digest()


def hash_value(value: object) -> str:
    """Returns a digest of JSON data that does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
