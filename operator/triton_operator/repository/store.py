"""One model's places on the volume, and its record."""

import os
import shutil
import stat
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from triton_operator.repository import files
from triton_operator.repository.record import Record, decode, encode

STATE_FOLDER = ".triton-operator"
STATE_PARTS = ("records", "staging", "trash", "originals", "inspections")


class ModelStore:
    def __init__(
        self,
        volume: Path,
        subpath: str,
        name: str,
        on_write: Callable[[str, Record | None], None] = lambda name, record: None,
    ) -> None:
        self.name = name
        self.repository = volume / subpath
        self.live = self.repository / name
        self.state = volume / STATE_FOLDER
        self.staging = self.state / "staging" / name
        self.download = self.staging / "download"
        self.job = self.staging / "job"
        self.staged = self.staging / "model"
        self.outgoing = self.staging / "outgoing"
        self.staged_originals = self.staging / "originals"
        # Source files that are not served as they came, by digest: a revert then needs no download.
        self.originals = self.state / "originals" / name
        self.inspections = self.state / "inspections"
        self._record = self.state / "records" / f"{name}.json"
        self._on_write = on_write

    def exists(self) -> bool:
        """Whether anything but the placeholder of a removed model is at the live path."""
        try:
            status = self.live.lstat()
        except FileNotFoundError:
            return False
        return not (stat.S_ISREG(status.st_mode) and status.st_size == 0)

    def read(self) -> Record | None:
        try:
            return decode(self._record.read_bytes(), self.name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, record: Record) -> Record:
        files.write_atomically(self._record, encode(record))
        self._on_write(self.name, record)
        return record

    def forget(self) -> None:
        self.discard(self.originals)
        self._record.unlink(missing_ok=True)
        files.flush(self._record.parent)
        self._on_write(self.name, None)

    def new_adopted_folder(self) -> Path:
        """Where adopted files go instead of being deleted."""
        stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        return self.state / "adopted" / self.name / stamp

    def new_trash(self) -> Path:
        return self.state / "trash" / uuid.uuid4().hex

    def discard(self, folder: Path) -> None:
        """The rename frees the name even where NFS keeps busy files; those wait in the trash."""
        if folder.exists():
            trash = self.new_trash()
            os.rename(folder, trash)
            shutil.rmtree(trash, ignore_errors=True)

    def take_down(self, destination: Path, *, placeholder: bool) -> None:
        """A polling Triton that sees a root entry vanish mid-scan unloads every model: leave it a file."""
        destination.parent.mkdir(parents=True, exist_ok=True)
        if placeholder:
            destination.touch()
            if not files.exchange(destination, self.live):
                destination.unlink()
                placeholder = False
        if not placeholder:
            os.rename(self.live, destination)
        files.flush(self.repository)

    def prune_originals(self, record: Record) -> None:
        if not self.originals.is_dir():
            return
        wanted = {
            entry.digest
            for revision in record.revisions
            for origin in revision.origins.values()
            for entry in origin.files.values()
        }
        for path in self.originals.iterdir():
            if path.name not in wanted:
                path.unlink()
