"""Finds the wheels for a set of requirements: on the volume if they were resolved before, and otherwise with pip."""

import fcntl
import hashlib
import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from triton_operator.errors import Reason, StallingError
from triton_operator.prepare.packages.installer import ORIGIN, Installer
from triton_operator.prepare.packages.requirements import Wanted, invalid_requirements
from triton_operator.repository import files
from triton_operator.repository.digest import FileEntry, hash_file, hash_value
from triton_operator.repository.record import Files
from triton_operator.repository.store import ModelStore
from triton_operator.repository.tree import LocalFile
from triton_operator.repository.wheels import Holdings, downloads, receipt
from triton_operator.sources.paths import require_within


@dataclass(frozen=True)
class Resolution:
    """The wheels that meet a set of requirements."""

    key: str
    """Identifies the requirements and the Python that they were resolved for."""
    wheels: dict[str, LocalFile]
    """By file name."""


def pin_of(wheel: str) -> Wanted:
    name, version, *_ = parse_wheel_filename(wheel)
    return Wanted(name, f"{name}=={version}")


@dataclass(frozen=True)
class Resolver:
    """Resolves each set of requirements once on a volume. A download outlasts a refusal, as a conversion does."""

    store: ModelStore
    installer: Installer
    lost: Sequence[Wanted] = ()
    """The packages that the model had before the volume lost it. They are kept if they still meet the requirements."""

    def resolve(self, wanted: Sequence[Wanted], *, tritons_numpy: bool) -> Resolution:
        python = self.installer.python
        described = [(each.text, each.hashes, each.constraint) for each in wanted]
        key = hash_value([described, python.version, python.machine, tritons_numpy and python.numpy])
        with self._turn(key):
            holdings = Holdings(self.store, self.installer.cancel)
            known = holdings.resolved(key)
            kept = self.lost if _meet(self.lost, wanted, tritons_numpy=tritons_numpy) else ()
            if known is None or (
                kept and {each.text for each in kept} != {pin_of(name).text for name in known}
            ):
                wheels = self._download_keeping(kept, wanted, tritons_numpy=tritons_numpy)
                _check_hashes(wheels, wanted)
            else:
                wheels = self._gather(known, holdings)
            _check_size(wheels, self.installer)
            receipt(downloads(self.store), key).put(key, {name: each.entry for name, each in wheels.items()})
        return Resolution(key, wheels)

    @contextmanager
    def _turn(self, key: str) -> Iterator[None]:
        """Makes models with the same requirements wait for each other, also across Jobs, so that one downloads.

        The lock's file lies among the findings, where unused files are cleared out.
        """
        with (self.store.inspections / f"{key}.lock").open("wb") as lock:
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                self.installer.cancel.sleep(0.1)
            yield

    def _gather(self, known: Files, holdings: Holdings) -> dict[str, LocalFile]:
        """Finds a copy of each recorded wheel. A lost wheel is downloaded again, at its recorded version."""
        found = {
            name: LocalFile(path, replace(entry, mtime_ns=None))
            for name, entry in known.items()
            if (path := holdings.find(entry))
        }
        lost = [pin_of(name) for name in known if name not in found]
        again = self._download(lost, tritons_numpy=False, dependencies=False) if lost else {}
        for name, wheel in again.items():
            if name not in known or wheel.entry.digest != known[name].digest:
                raise StallingError(
                    Reason.CHECKSUM_MISMATCH,
                    f"The volume has lost its wheel of {pin_of(name).text}, and the index now has another file for "
                    "that version. To resolve the packages anew, make any change to the requirements.",
                )
        return found | again

    def _download_keeping(
        self, kept: Sequence[Wanted], wanted: Sequence[Wanted], *, tritons_numpy: bool
    ) -> dict[str, LocalFile]:
        constraints = [replace(each, constraint=True) for each in kept]
        try:
            return self._download([*wanted, *constraints], tritons_numpy=tritons_numpy)
        except StallingError as error:
            if kept and error.reason is Reason.INVALID_REQUIREMENTS:
                error.message += (
                    " The model is held to the versions in status.packages, which it had before the volume lost it."
                    " To resolve them anew, require another version of any of them."
                )
            raise

    def _download(
        self, wanted: Sequence[Wanted], *, tritons_numpy: bool, dependencies: bool = True
    ) -> dict[str, LocalFile]:
        work, wheels = self.store.staging / "pip", {}
        self.store.discard(work)
        downloads(self.store).mkdir(parents=True, exist_ok=True)
        try:
            for path in self.installer.download(
                wanted, work, tritons_numpy=tritons_numpy, dependencies=dependencies
            ):
                entry = FileEntry(path.stat().st_size, hash_file(path, self.installer.cancel))
                path.chmod(files.FILE_MODE)
                os.rename(path, downloads(self.store) / entry.digest)
                wheels[path.name] = LocalFile(downloads(self.store) / entry.digest, entry)
        finally:
            self.store.discard(work)
        return wheels


def _meet(pins: Sequence[Wanted], wanted: Sequence[Wanted], *, tritons_numpy: bool) -> bool:
    """Says whether these pinned packages include every wanted package, at a version that its requirement allows."""
    versions = {each.name: each.text.partition("==")[2] for each in pins}
    return all(
        Requirement(each.text).specifier.contains(versions[each.name], prereleases=True)
        if each.name in versions
        else each.constraint or (tritons_numpy and each.name == "numpy")
        for each in wanted
    )


def _check_hashes(wheels: dict[str, LocalFile], wanted: Sequence[Wanted]) -> None:
    for name, wheel in wheels.items():
        package = pin_of(name).name
        for hashes in (each.hashes for each in wanted if each.name == package and each.hashes):
            if not any(_hashed(wheel.path, kind) in hashes for kind in {h.partition(":")[0] for h in hashes}):
                raise invalid_requirements(
                    f"The index's {name} has {_hashed(wheel.path, 'sha256')}, which is none of the hashes that "
                    f"the requirements give for {package}. If the file is right, add its hash."
                )


def _hashed(path: Path, algorithm: str) -> str:
    with path.open("rb") as file:
        return f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"


def _check_size(wheels: dict[str, LocalFile], installer: Installer) -> None:
    """Holds the wheels to the limits on a model, as Triton's pod will unpack them."""
    count = size = 0
    for name, wheel in wheels.items():
        try:
            with zipfile.ZipFile(wheel.path) as archive:
                members = archive.infolist()
        except zipfile.BadZipFile:
            raise invalid_requirements(f"The index's {name} is no wheel. Pin another version.") from None
        count, size = count + len(members), size + sum(each.file_size for each in members)
        require_within(installer.limits, ORIGIN, files=count, size=size)
