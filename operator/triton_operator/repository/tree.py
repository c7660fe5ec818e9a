"""A source's files once they are on disk."""

from dataclasses import dataclass
from pathlib import Path

from triton_operator import release
from triton_operator.api.spec import ModelTask
from triton_operator.repository.digest import FileEntry

NAMED_LABELS = 100
OTHER_LABELS = f"the digest of the labels after the first {NAMED_LABELS}"
"""The topic of Conversion.meaning that stands for the labels which have no topic of their own."""


@dataclass(frozen=True)
class Conversion:
    """How some of a tree's files were made from the source's. It is part of the record."""

    key: str
    """Identifies the source's content and what was done to it."""
    choices: str
    """Identifies the fields of the spec that had a say in the conversion."""
    files: tuple[str, ...]
    task: ModelTask
    difference: float
    notes: tuple[str, ...] = ()
    preprocessing: str | None = None
    meaning: dict[str, str] | None = None
    """What clients rely on and the tensors do not show, by topic, such as each label. Format 2 has none."""
    proved_by: int = 1
    """The CONVERTER_VERSION that last proved the files."""
    in_fp16: bool = False

    @property
    def needs_proof(self) -> bool:
        return self.proved_by < release.CONVERTER_VERSION


@dataclass(frozen=True)
class SourceTree:
    """Verified files below `root`, named by relative POSIX paths. An archive is already unpacked."""

    root: Path
    files: dict[str, FileEntry]
    folders: tuple[str, ...] = ()
    """Folders that the source declares, which may be empty."""
    single_object: bool = False
    """The URI named this one file, so its name says little about its role."""
    conversion: Conversion | None = None
    source_digest: str | None = None
    """The digest of the source's files before any conversion. The prepare step sets it."""


@dataclass(frozen=True)
class LocalFile:
    """A file on the volume that may spare a download, if it still has its recorded digest."""

    path: Path
    entry: FileEntry
    name: str | None = None
    """Its path in the source that it came from."""
