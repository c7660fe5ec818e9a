"""Inflates the files that a store keeps compressed, as GCS does after `gcloud storage cp --gzip-local-all`.

They are downloaded as they are stored, because the store's size, checksum and ranges are those of the stored bytes.
"""

import gzip
import hashlib
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError, invalid_artifact
from triton_operator.repository.digest import PART_SIZE, FileEntry, combine, new_part
from triton_operator.repository.files import FILE_MODE, require_space
from triton_operator.sources.store import RemoteFile
from triton_operator.sources.transfer.download import Transfer, wrong_sha256
from triton_operator.sources.workdir import write_back

_MAGIC = b"\x1f\x8b"


def inflate_all(
    transfer: Transfer, files: Sequence[RemoteFile], root: Path, max_bytes: int, cancel: Cancellation
) -> None:
    """Inflates the gzipped files of a download. source.sha256 may be that of the stored or the inflated bytes."""
    source, total = transfer.store.source, sum(file.size for file in files)

    def require_within(others: int, size: int) -> None:
        if others + size > max_bytes:
            raise StallingError(
                Reason.LIMIT_EXCEEDED,
                f"What is pulled from {source.shown} is stored with gzip, and inflates to more than {max_bytes} bytes. "
                "Make it smaller or, for a model, raise --max-unpacked-bytes.",
            )

    for file in (file for file in files if file.gzipped):
        path, name, pinned = root / file.path, transfer.store.name(file), (source.sha256 or "").lower()
        proven = not pinned or _sha256_of(path) == pinned
        within = partial(require_within, total - file.size)
        if entry := _inflate(path, name, transfer.scratch / "inflated", within, cancel):
            transfer.entries[file.path] = entry
            total += entry.size - file.size
        if not proven and (found := _sha256_of(path)) != pinned:
            raise wrong_sha256(name, found, pinned)


def _inflate(
    path: Path, name: str, scratch: Path, require_within: Callable[[int], None], cancel: Cancellation
) -> FileEntry | None:
    """Replaces a stored file by what was uploaded, and returns its entry. Returns None if the two are the same.

    `require_within` is given the size so far, and raises if that is too large.
    """
    try:
        if not _was_compressed_by_upload(path):
            return None
        parts, size = [], 0
        with gzip.open(path) as reader, scratch.open("wb") as writer:
            while block := reader.read(PART_SIZE):
                cancel.check()
                require_within(size := size + len(block))
                require_space(scratch.parent, len(block))
                writer.write(block)
                write_back(writer.fileno(), size)
                (part := new_part()).update(block)
                parts.append(part.digest())
        scratch.chmod(FILE_MODE)
        scratch.replace(path)
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise invalid_artifact(
            f"{name} has the Content-Encoding gzip, and is damaged. Upload it again."
        ) from None
    finally:
        scratch.unlink(missing_ok=True)
    return FileEntry(size, combine(parts))


def _was_compressed_by_upload(path: Path) -> bool:
    """Uploaders also set the encoding on plain files, and on a .gz file that they did not compress a second time."""
    with path.open("rb") as stored:
        if stored.read(len(_MAGIC)) != _MAGIC:
            return False
    if path.suffix.lower() not in (".gz", ".tgz"):
        return True
    with gzip.open(path) as inner:
        return inner.read(len(_MAGIC)) == _MAGIC


def _sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
