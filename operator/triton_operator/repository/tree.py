"""A source's files once they are on disk."""

from dataclasses import dataclass
from pathlib import Path

from triton_operator.repository.digest import FileEntry


@dataclass(frozen=True)
class SourceTree:
    """Verified files below `root`, named by relative POSIX paths. An archive is already unpacked."""

    root: Path
    files: dict[str, FileEntry]
    folders: tuple[str, ...] = ()
    """Folders that the source declares, which may be empty."""
    single_object: bool = False
    """The URI named this one file, so its name says little about its role."""


@dataclass(frozen=True)
class LocalFile:
    """A file on the volume that may spare a download, if it still has its recorded digest."""

    path: Path
    entry: FileEntry
    name: str | None = None
    """Its path in the source that it came from."""
