"""One model's places on the volume, and its record."""

import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from triton_operator.repository import files, reserve
from triton_operator.repository.hidden_folders import HiddenFolders
from triton_operator.repository.record import Record, Revision, encode
from triton_operator.repository.record_formats import decode
from triton_operator.repository.reserve import T

STATE_FOLDER = ".triton-operator"
STATE_PARTS = ("records", "staging", "trash", "originals", "inspections")
RESERVE = "reserve"


class ModelStore:
    """The paths of one model on a volume, and the reading and writing of its record."""

    def __init__(
        self,
        volume: Path,
        subpath: str,
        name: str,
        on_write: Callable[[str, Record | None], None] = lambda name, record: None,
        hidden_folders: HiddenFolders | None = None,
    ) -> None:
        self.name = name
        self.repository = volume / subpath
        self.hidden_folders = hidden_folders or HiddenFolders(self.repository)
        self.live = self.repository / name
        self.state = volume / STATE_FOLDER
        self.staging = self.state / "staging" / name
        self.download = self.staging / "download"
        self.job = self.staging / "job"
        self.staged = self.staging / "model"
        self.outgoing = self.staging / "outgoing"
        self.rollout_reserve = self.staging / "room"
        self.exchanges = self.staging / "exchanges.json"
        self.prepared = self.staging / "prepared.json"
        self.staged_originals = self.staging / "originals"
        # By digest, the files that a revert or a rollback needs and that are not live.
        self.originals = self.state / "originals" / name
        self.inspections = self.state / "inspections"
        # A conversion that is not published yet. It outlasts a refusal, which clears staging.
        self.conversion = self.state / "conversions" / name
        self.tests = self.state / "tests" / name
        self.listings = self.state / "listings" / name
        self.attempts = self.state / "attempts" / f"{name}.json"
        self._record = self.state / "records" / f"{name}.json"
        # The last record of a model whose resource has let go of it, by which mirrors go on serving it.
        self.retained_record = self.state / "retained" / f"{name}.json"
        self._on_write = on_write

    def sibling(self, name: str) -> "ModelStore":
        """Returns the store of another model on the same volume."""
        volume = self.state.parent
        return ModelStore(
            volume, str(self.repository.relative_to(volume)), name, self._on_write, self.hidden_folders
        )

    def exists(self) -> bool:
        """Says whether something is at the model's path, other than the empty file that a removed model may leave."""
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
        self.with_room(lambda: files.write_atomically(self._record, encode(record)))
        self._on_write(self.name, record)
        return record

    def retain(self, record: Record) -> None:
        """Saves the published revision for mirrors, which go on serving a model that outlives its resource."""
        self.with_room(lambda: self.retained_record.parent.mkdir(exist_ok=True))
        text = encode(Record(record.owner, record.current and replace(record.current, tests=())))
        self.with_room(lambda: files.write_atomically(self.retained_record, text))

    def retained(self) -> Revision | None:
        """Returns the revision that was published when the resource was deleted with deletionPolicy: Retain."""
        record = self._read_retained()
        return record.current if record else None

    def last_owner(self) -> str | None:
        """Returns the resource that published the model's directory, as namespace/name, even if it is gone."""
        record = self.read()
        if not (record and record.revisions):
            record = self._read_retained()
        return record.owner if record and self.exists() else None

    def _read_retained(self) -> Record | None:
        try:
            return decode(self.retained_record.read_bytes(), self.name) if self.live.is_dir() else None
        except FileNotFoundError:
            return None

    def with_room(self, write: Callable[[], T]) -> T:
        """Makes a small write. If the volume is full, it frees part of the reserve and calls `write` again."""

        def slices() -> Iterator[Path]:
            yield from self.rollout_reserve.glob("*")
            yield from (self.state / RESERVE).glob("*")

        return reserve.with_room(write, slices())

    def forget(self) -> None:
        """Deletes the record, and all else that the operator's own folder keeps for a published model."""
        self.discard(self.originals)
        self.discard(self.tests)
        self.discard(self.conversion)
        self.discard(self.listings)
        self.attempts.unlink(missing_ok=True)
        self.delete_record()

    def delete_record(self) -> None:
        self._record.unlink(missing_ok=True)
        files.flush(self._record.parent)
        self._on_write(self.name, None)

    def new_adopted_folder(self) -> Path:
        """Returns a new path for files that the operator did not write, which it sets aside and never deletes."""
        stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        return self.state / "adopted" / self.name / stamp

    def new_trash(self) -> Path:
        return self.state / "trash" / uuid.uuid4().hex

    def discard(self, folder: Path) -> None:
        """Deletes a folder by way of the trash, so that its name is free even if NFS cannot delete a busy file."""
        if folder.exists():
            trash = self.new_trash()
            os.rename(folder, trash)
            shutil.rmtree(trash, ignore_errors=True)

    def take_down(self, destination: Path, *, placeholder: bool, name: str | None = None) -> None:
        """Moves the model's directory out of the repository, or if `name` is given, the directory with that name.

        With `placeholder`, an empty file takes its place. A polling Triton unloads every model if an entry of the
        repository vanishes during a scan.
        """
        live = self.repository / (name or self.name)
        self.with_room(lambda: destination.parent.mkdir(parents=True, exist_ok=True))
        if placeholder:
            self.with_room(destination.touch)
            if not files.exchange(destination, live):
                destination.unlink()
                placeholder = False
        if not placeholder:
            os.rename(live, destination)
        files.flush(self.repository)

    def prune_originals(self, record: Record) -> None:
        """Deletes the files in `originals` that no revert or rollback can need any more."""
        if not self.originals.is_dir():
            return
        wanted = {
            entry.digest
            for revision in record.revisions
            for origin in revision.origins.values()
            for entry in origin.files.values()
        }
        live = record.current.digests() if record.current else set()
        wanted |= {digest for revision in record.restorable.values() for digest in revision.digests()} - live
        if record.current and record.spare_of == record.current.own_versions.identity:
            wanted |= record.current.own_versions.digests()
        for path in self.originals.iterdir():
            if path.name not in wanted:
                path.unlink()
