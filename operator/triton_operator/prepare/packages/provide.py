"""Plans what a version gains when it has packages, and puts those files in staging.

    model.py              the operator's loader, which unpacks the wheels in Triton's pod and runs the next file
    model.original.py     the source's model.py
    .packages/            the wheels, and packages.json, which tells the loader about them

All of these are recorded like the version's other files. So mirrors, repairs and rollbacks need no index.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from triton_operator.api.spec import Spec
from triton_operator.errors import invalid_artifact
from triton_operator.formats.base import FormatManager
from triton_operator.formats.folders import Folder, Layout, block_python_cache
from triton_operator.formats.python import SERVED, original_of
from triton_operator.formats.registry import FORMATS
from triton_operator.prepare.packages import requirements
from triton_operator.prepare.packages.installer import Installer
from triton_operator.prepare.packages.requirements import Wanted, invalid_requirements
from triton_operator.prepare.packages.resolution import Resolution, Resolver, pin_of
from triton_operator.repository import files
from triton_operator.repository.digest import FileEntry, has_digest, hash_file, hash_value
from triton_operator.repository.record import Files, Packages, content_digest
from triton_operator.repository.store import ModelStore
from triton_operator.repository.tree import LocalFile, SourceTree
from triton_operator.repository.wheels import FOLDER, Holdings

_SETTINGS = f"{FOLDER}/packages.json"


@dataclass(frozen=True)
class Additions:
    """The files that one version gets from the operator and from the index."""

    packages: Packages | None = None
    files: Mapping[str, LocalFile] = field(default_factory=dict)
    """By path in the version."""

    @property
    def entries(self) -> Files:
        return {path: each.entry for path, each in self.files.items()}

    def digest_with(self, source: Files) -> str:
        """Returns the digest of a version that has these packages and these files of the source."""
        return content_digest(source | {path: e for path, e in self.entries.items() if path == _SETTINGS})


class Provider:
    """Provides the packages of one model's versions.

    `lost` is the model's status.packages, if the volume has lost the model. `linked` lets the wheels be hard links to
    equal files.
    """

    def __init__(
        self, store: ModelStore, spec: Spec, installer: Installer, lost: Sequence[str], *, linked: bool
    ) -> None:
        self._lost = requirements.read(lost, None, {}, installer.python.markers)
        self._store, self._spec, self._installer, self._linked = store, spec, installer, linked

    def plan(self, layout: Layout, tree: SourceTree) -> tuple[Layout, dict[int, Additions]]:
        """Resolves the requirements. Returns the layout with each script renamed, and each version's additions."""
        manager, versions = FORMATS[layout.format], dict(layout.versions)
        if (self._spec.requirements or self._spec.requirements_file) and not manager.takes_packages:
            raise invalid_requirements(
                f"The model has the format {layout.format}, and only the formats python, pyfunc and image take "
                "spec.requirements and spec.requirementsFile. Remove those fields, or set spec.format."
            )
        additions = dict.fromkeys(versions, Additions())
        for number, folder in layout.versions.items():
            has_script = layout.main_file in (*folder.files, *manager.scripts)
            if not manager.takes_packages or not (has_script or number in layout.served):
                continue
            if wanted := self._wanted(manager, folder, tree):
                resolver = Resolver(self._store, self._installer, self._lost)
                resolution = resolver.resolve(wanted, tritons_numpy=not manager.has_own_process)
                additions[number] = self._additions(manager, layout.main_file, resolution)
                versions[number] = _making_room(folder, layout.main_file, manager, additions[number])
        return replace(layout, versions=versions), additions

    def stage(self, additions: Additions, version: Path) -> None:
        """Puts a version's additions into its staged folder."""
        if not additions.packages:
            return
        cancel = self._installer.cancel
        holdings = Holdings(self._store, cancel)
        (version / FOLDER).mkdir()
        for path, file in additions.files.items():
            target = version / path
            if self._linked and holdings.link(file.entry, target):
                continue
            files.require_space(version, file.entry.size)
            files.copy_file(holdings.find(file.entry) or file.path, target, cancel)
            if not has_digest(target, file.entry.digest, cancel):
                raise OSError(f"{path} changed while it was copied")

    def _wanted(self, manager: type[FormatManager], folder: Folder, tree: SourceTree) -> list[Wanted]:
        spec, markers = self._spec, self._installer.python.markers
        file = spec.requirements_file or folder.files.get(manager.requirements_file)
        readable = {path: f"{tree.root}/{path}" for path in tree.files} if file else {}
        stated = requirements.read(spec.requirements, file, readable, markers)
        names = {each.name for each in stated if not each.constraint}
        own = requirements.read(manager.own_requirements(names), None, {}, markers)
        return sorted({*stated, *own}) if names or own else []

    def _additions(self, manager: type[FormatManager], main: str, resolution: Resolution) -> Additions:
        python, wheels = self._installer.python, dict(sorted(resolution.wheels.items()))
        settings = {
            "id": hash_value({name: each.entry.digest for name, each in wheels.items()})[:32],
            "python": python.minor_version,
            "machine": python.machine,
            "own_process": manager.has_own_process,
            "wheels": list(wheels),
        }
        written = self._store.staging / f"packages-{resolution.key}.json"
        written.write_text(json.dumps(settings, indent=2), encoding="utf-8")
        scripts = {
            original_of(name) if name == main else name: path for name, path in manager.scripts.items()
        }
        own = scripts | {main: SERVED / "package_loader.py", _SETTINGS: written}
        added = {
            name: LocalFile(path, FileEntry(path.stat().st_size, hash_file(path)))
            for name, path in own.items()
        }
        pins = tuple(sorted(pin_of(name).text for name in wheels))
        return Additions(
            Packages(resolution.key, python.minor_version, tuple(wheels), pins, self._linked),
            added | {f"{FOLDER}/{name}": each for name, each in wheels.items()},
        )


def _making_room(folder: Folder, main: str, manager: type[FormatManager], additions: Additions) -> Folder:
    """Renames the source's script, whose name the loader takes. Refuses a source whose files are in the way."""
    moves = main not in manager.scripts
    if moves and main not in folder.files:
        raise invalid_artifact(f"Packages need {main} to be a file. Move the script to the version's top.")
    taken = {*additions.files, FOLDER, original_of(main)} - ({main} if moves else set())
    for path in folder.files:
        if path in taken or path.partition("/")[0] in taken:
            raise invalid_artifact(
                f"The source has {path}, where the operator puts the model's packages. "
                "Rename it, or leave it out with source.exclude."
            )
    renamed = folder.renamed(main, original_of(main)) if moves else folder
    blocked = block_python_cache(Folder(renamed.files | {main: main}))
    return replace(renamed, empty_files=blocked.empty_files)
