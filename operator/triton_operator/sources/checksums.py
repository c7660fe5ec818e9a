"""Compares a file's bytes with a checksum that its store keeps."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Protocol

from awscrt import checksums
from zlib_ng import zlib_ng

_CRCS: dict[str, tuple[Callable[[bytes | memoryview, int], int], int]] = {
    "crc64nvme": (checksums.crc64nvme, 8),
    "crc32c": (checksums.crc32c, 4),
    "crc32": (zlib_ng.crc32, 4),  # awscrt's does not use the CPU's instructions for it
}


class _Hash(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...
    def digest(self) -> bytes: ...


class _Crc:
    """A CRC with the interface of hashlib."""

    def __init__(self, algorithm: str) -> None:
        self._function, self._width = _CRCS[algorithm]
        self._value = 0

    def update(self, data: bytes | memoryview, /) -> None:
        self._value = self._function(data, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(self._width)


def _new(algorithm: str) -> _Hash:
    return _Crc(algorithm) if algorithm in _CRCS else hashlib.new(algorithm, usedforsecurity=False)


class Checksum:
    """Computes a checksum of the bytes that it is given in order, to compare with the expected value.

    With `part_sizes`, it computes a checksum of the parts' checksums, as S3 does for a multipart upload.
    """

    def __init__(self, algorithm: str, expected: bytes, part_sizes: Sequence[int] = ()) -> None:
        self.algorithm = algorithm
        self._expected = expected
        self._hash = _new(algorithm)
        self._parts: list[bytes] | None = [] if part_sizes else None
        # The last part, like an object without parts, takes whatever is left.
        self._sizes = iter(part_sizes[:-1])
        self._room = next(self._sizes, None)

    def update(self, data: memoryview) -> None:
        while self._parts is not None and self._room is not None and len(data) >= self._room:
            self._hash.update(data[: self._room])
            self._parts.append(self._hash.digest())
            data, self._hash, self._room = data[self._room :], _new(self.algorithm), next(self._sizes, None)
        self._hash.update(data)
        if self._room is not None:
            self._room -= len(data)

    def digest(self) -> bytes:
        if self._parts is None:
            return self._hash.digest()
        whole = _new(self.algorithm)
        whole.update(b"".join([*self._parts, self._hash.digest()]))
        return whole.digest()

    def matches(self) -> bool:
        return self.digest() == self._expected


def stated(checksum: str, size: int) -> Checksum:
    """Parses ALGORITHM:HEX. The algorithm "git" is the SHA-1 of a Git blob, which also covers the file's size."""
    algorithm, _, digits = checksum.partition(":")
    if algorithm != "git":
        return Checksum(algorithm, bytes.fromhex(digits))
    blob = Checksum("sha1", bytes.fromhex(digits))
    blob.update(memoryview(f"blob {size}\0".encode()))
    return blob
