"""Compares an object's bytes with the cheapest checksum that its store keeps."""

import base64
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from awscrt import checksums

_CRCS = {
    "crc64nvme": (checksums.crc64nvme, 8),
    "crc32c": (checksums.crc32c, 4),
    "crc32": (checksums.crc32, 4),
}
_CHEAPEST_FIRST = (*_CRCS, "sha1", "sha256")
_STATED = re.compile(r"([A-Za-z0-9+/]+)=*(?:-(\d{1,5}))?")
_MD5_ETAG = re.compile(r"([0-9a-fA-F]{32})(?:-([1-9]\d{0,4}))?")


class _Hash(Protocol):
    def update(self, data: bytes | memoryview, /) -> None: ...
    def digest(self) -> bytes: ...


class _Crc:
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
    """Is fed an object from its start. With `part_sizes`, it is a checksum of the parts' checksums."""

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


def readings(
    headers: Mapping[str, str], size: int, part_size: Callable[[int], int | None]
) -> Iterator[Checksum]:
    """Each way to read the store's checksum, the likeliest first. The object is sound if one matches.

    There is none if the store keeps nothing that can be compared. `part_size` asks it about an uploaded part.
    """
    etag = _MD5_ETAG.fullmatch(headers.get("etag", "").strip('"'))
    uploaded_parts = int(etag[2] or 0) if etag else 0
    for algorithm in _CHEAPEST_FIRST:
        stated = _STATED.fullmatch(headers.get(f"x-amz-checksum-{algorithm}", ""))
        if not stated or len(stated[1]) % 4 == 1:
            continue
        expected, kind = base64.b64decode(f"{stated[1]}=="), headers.get("x-amz-checksum-type")
        parts = int(stated[2] or uploaded_parts)
        if not stated[2] and (kind == "FULL_OBJECT" or algorithm == "crc64nvme" or not parts):
            yield Checksum(algorithm, expected)
            return
        # Some stores drop the -N of a composite checksum, and some its type too.
        composite = False
        for sizes in _layouts(size, parts, part_size):
            composite = True
            yield Checksum(algorithm, expected, sizes)
        if composite:
            if not (stated[2] or kind):
                yield Checksum(algorithm, expected)
            return
    # With KMS or a customer's key, an ETag only looks like an MD5.
    plain = headers.get("x-amz-server-side-encryption", "AES256") == "AES256"
    if etag and plain and "x-amz-server-side-encryption-customer-algorithm" not in headers:
        for sizes in _layouts(size, uploaded_parts, part_size) if uploaded_parts else [[]]:
            yield Checksum("md5", bytes.fromhex(etag[1]), sizes)


def _layouts(size: int, count: int, part_size: Callable[[int], int | None]) -> Iterator[list[int]]:
    """Nearly every tool uploads equal parts, which spares a request for each."""
    first = size if count == 1 else part_size(1)
    if first is None:
        return
    equal = [first] * (count - 1) + [size - first * (count - 1)]
    if 0 <= equal[-1] <= first:
        yield equal
    if count > 1:
        exact = [first, *(part_size(number) or 0 for number in range(2, count + 1))]
        if sum(exact) == size and not (exact == equal and equal[-1] <= first):
            yield exact
