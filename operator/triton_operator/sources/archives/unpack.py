"""Unpacks tar and zip files. Only names and contents are kept: links become copies, and modes and times are dropped."""

import gzip
import io
import os
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, cast

from backports import zstd

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import invalid_artifact, shortened
from triton_operator.limits import MIB, Limits
from triton_operator.repository.digest import PART_SIZE, FileEntry, combine, new_part
from triton_operator.repository.files import FILE_MODE, copy_file, require_space
from triton_operator.repository.tree import SourceTree
from triton_operator.sources import paths
from triton_operator.sources.archives.members import Extraction, Kind, Member, plan
from triton_operator.sources.workdir import make_folders, write_back

_OTHER_SUFFIXES = (".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".7z", ".rar")
_GZIP, _ZIP, _PICKLE = b"\x1f\x8b", (b"PK\x03\x04", b"PK\x05\x06"), b"\x80\x02"
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # a frame, and the skippable frame that pzstd puts first
_TORCH_RECORDS = re.compile(r"[^/]+/(data\.pkl|\.data/version|archive_format)")
_INDEX_BYTES_PER_FILE = 512
_ENCRYPTED, _UTF8_NAME, _UNICODE_PATH_FIELD = 0x1, 0x800, 0x7075
# The header, and one block of extended fields with its own header.
_USUAL_TAR_HEADER = 3 * tarfile.BLOCKSIZE
DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    zstd.ZstdError,
    struct.error,
    EOFError,
    ValueError,
    IndexError,
    OverflowError,
    NotImplementedError,
    RecursionError,
)


class _BoundedReader:
    """Wraps a file, so that a read raises after a cancellation, or if it asks for a header too large for memory."""

    def __init__(
        self, file: io.BufferedIOBase, largest_read: int, error: Exception, cancel: Cancellation
    ) -> None:
        self._file, self._largest_read, self._error, self._cancel = file, largest_read, error, cancel
        self.tell, self.seekable = file.tell, file.seekable

    def read(self, size: int = -1) -> bytes:
        self._cancel.check()
        if size > self._largest_read:
            raise self._error
        return self._file.read(size)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_SET and not 0 <= offset < 1 << 43:
            raise ValueError("an offset is out of range")
        return self._file.seek(offset, whence)


def unpack(
    archive: Path, root: Path, source: Source, limits: Limits, cancel: Cancellation
) -> SourceTree | None:
    """Unpacks an archive into `root`. Returns None if the file is not an archive, and so is the model itself."""
    named = archive.name.lower().endswith(paths.ARCHIVE_SUFFIXES)
    evident = named
    with ExitStack() as stack:
        file = stack.enter_context(archive.open("rb"))
        magic = file.peek(4)[:4]
        raw: Any = _BoundedReader(
            file, _largest_index(limits), paths.too_many_files(limits, source.shown), cancel
        )
        try:
            if magic in _ZIP:
                zipped = stack.enter_context(zipfile.ZipFile(raw))
                if _is_torch_file(zipped) or archive.suffix == ".skops":
                    return None
                evident = True
                _require_whole_index(zipped, file)
                return extract(plan(_zip_members(zipped), source, limits), _zip_opener(zipped), root, cancel)
            # Checkpoints are often named .pth.tar.
            if magic.startswith(_PICKLE):
                return None
            stream = _inflated(file, stack, cancel)
            if not named and stream.read(tarfile.BLOCKSIZE)[257:262] != b"ustar":
                if evident := archive.name.lower().endswith(_OTHER_SUFFIXES):
                    raise ValueError("this kind of archive is not supported")
                return None
            evident = True
            tar, members = open_tar(file, stack, limits, cancel)
            return extract(plan(members, source, limits), tar_opener(tar), root, cancel)
        except DAMAGE as error:
            if not evident:
                return None
            raise invalid_artifact(
                f"{source.shown} cannot be unpacked: {shortened(str(error), 300) or 'it is damaged'}. "
                "Pack it as tar, tar.gz or zip and upload it again.",
            ) from None


def open_tar(
    file: io.BufferedReader, stack: ExitStack, limits: Limits, cancel: Cancellation
) -> tuple[tarfile.TarFile, Iterator[Member]]:
    stream = _inflated(file, stack, cancel)
    tar = stack.enter_context(tarfile.TarFile(fileobj=stream, encoding="utf-8"))
    return tar, _tar_members(tar, stream, _largest_index(limits))


def _inflated(file: io.BufferedReader, stack: ExitStack, cancel: Cancellation) -> Any:
    file.seek(0)
    too_large = ValueError("a header is too large")
    packed: Any = _BoundedReader(file, 2 * MIB, too_large, cancel)
    if not (magic := file.peek(4)).startswith((_GZIP, *_ZSTD)):
        return packed
    inflated = zstd.ZstdFile(packed) if magic.startswith(_ZSTD) else gzip.GzipFile(fileobj=packed)
    return _BoundedReader(stack.enter_context(inflated), 2 * MIB, too_large, cancel)


def _largest_index(limits: Limits) -> int:
    return 2 * MIB + limits.max_files * _INDEX_BYTES_PER_FILE


def _is_torch_file(zipped: zipfile.ZipFile) -> bool:
    """Says whether torch.save or torch.export wrote a zip. Such a zip has one folder, with a `version` record in it."""
    names = zipped.namelist()
    versioned = any(re.fullmatch(r"[^/]+/(\.data/)?version", name) for name in names)
    return versioned and any(map(_TORCH_RECORDS.fullmatch, names))


def _require_whole_index(zipped: zipfile.ZipFile, file: IO[bytes]) -> None:
    """Raises if a zip has fewer members than it declares. After a damaged length, zipfile skips members silently."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - MIB))
    (count,) = struct.unpack_from("<6xH", file.read().rpartition(_ZIP[1])[2])
    if count not in (len(zipped.infolist()) & 0xFFFF, 0xFFFF):
        raise ValueError("its index is damaged")


def _tar_members(tar: tarfile.TarFile, stream: IO[bytes], header_budget: int) -> Iterator[Member]:
    for index, info in enumerate(tar):
        # tarfile keeps every header in memory, each with its own copy of the global fields.
        info.pax_headers = {}
        header_budget -= max(0, info.offset_data - info.offset - _USUAL_TAR_HEADER)
        if header_budget < 0:
            raise ValueError("its headers are too large")
        if info.type == b"V":  # GNU tar's --label
            continue
        kinds: dict[Kind, bool] = {
            "file": info.isreg(),
            "folder": info.isdir(),
            "symlink": info.issym(),
            "hardlink": info.islnk(),
        }
        kind: Kind = next((kind for kind in kinds if kinds[kind]), "special")
        yield Member(index, info.name, kind, info.size, info.linkname)
    # tarfile takes a damaged or missing header for the end, and gzip checks its CRC only at its own end.
    if stream.tell() != tar.offset + tarfile.BLOCKSIZE:
        raise ValueError("it is cut short")
    if stream.read(2 * MIB).strip(b"\0"):
        raise ValueError("a header is damaged")


def tar_opener(tar: tarfile.TarFile) -> Callable[[Member], IO[bytes]]:
    return lambda member: cast(IO[bytes], tar.extractfile(tar.getmembers()[member.index]))


def _zip_members(zipped: zipfile.ZipFile) -> Iterator[Member]:
    for index, info in enumerate(zipped.infolist()):
        name = _zip_name(info)
        if info.flag_bits & _ENCRYPTED:
            raise ValueError(f"{name!r} has a password")
        # zipfile lacks Deflate64, and inflates bzip2 and LZMA without a bound on memory.
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            method = zipfile.compressor_names.get(info.compress_type, "an unknown method")  # type: ignore[attr-defined]
            raise ValueError(f"{name!r} is compressed with {method}, not deflate")
        if stat.S_ISLNK(info.external_attr >> 16):
            with zipped.open(info) as link:
                yield Member(index, name, "symlink", 0, link.read(4096).decode(errors="surrogateescape"))
        else:
            yield Member(index, name, "file", info.file_size)


def _zip_name(info: zipfile.ZipInfo) -> str:
    """Returns a member's name as UTF-8. macOS does not set the UTF-8 flag, so zipfile decodes it as code page 437."""
    if info.flag_bits & _UTF8_NAME:
        return info.orig_filename
    name, extra = info.orig_filename.encode("cp437"), info.extra
    # WinRAR, 7-Zip and Info-ZIP state the name in UTF-8 in a field of its own.
    while len(extra) >= 4:
        field, size = struct.unpack_from("<HH", extra)
        if field == _UNICODE_PATH_FIELD and size > 5 and extra[5:9] == struct.pack("<I", zlib.crc32(name)):
            name = extra[9 : 4 + size]
        extra = extra[4 + size :]
    return name.decode(errors="surrogateescape")


def _zip_opener(zipped: zipfile.ZipFile) -> Callable[[Member], IO[bytes]]:
    return lambda member: zipped.open(zipped.infolist()[member.index])


def extract(
    wanted: Extraction, open_member: Callable[[Member], IO[bytes]], root: Path, cancel: Cancellation
) -> SourceTree:
    require_space(root.parent, wanted.size)
    make_folders(root, paths.all_folders(wanted.files, wanted.folders))
    entries: dict[str, FileEntry] = {}
    written: dict[int, str] = {}
    # In the archive's order, since gzip can only go back by starting again.
    for path, member in sorted(wanted.files.items(), key=lambda item: item[1].index):
        first = written.setdefault(member.index, path)
        if first == path:
            with open_member(member) as reader:
                entries[path] = _write(reader, member, root / path, cancel)
        else:
            copy_file(root / first, root / path, cancel)
            entries[path] = entries[first]
        (root / path).chmod(FILE_MODE)
    return SourceTree(root, dict(sorted(entries.items())), wanted.folders)


def _write(reader: IO[bytes], member: Member, target: Path, cancel: Cancellation) -> FileEntry:
    parts = []
    with target.open("xb") as writer:
        for start in range(0, member.size, PART_SIZE):
            part = new_part()
            for _ in range(start, min(start + PART_SIZE, member.size), MIB):
                cancel.check()
                block = reader.read(MIB)
                part.update(block)
                writer.write(block)
            parts.append(part.digest())
            write_back(writer.fileno(), writer.tell())
        if writer.tell() != member.size or reader.read(1):
            raise ValueError(f"{member.name!r} does not have the size that its header states")
    return FileEntry(member.size, combine(parts))
