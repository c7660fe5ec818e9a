"""The prepare step: fetches a source, verifies and converts it, lays it out, inspects, configures and tests it.

All of that happens in staging. The step takes and returns plain values, so that it can run in the operator's process
or in a Job.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from triton_operator.api.spec import Format, Spec, is_model_name
from triton_operator.cancellation import Cancellation
from triton_operator.formats.folders import Folder, Layout
from triton_operator.formats.layout import arrange
from triton_operator.formats.references import callees, computes_on_cpu
from triton_operator.limits import Limits
from triton_operator.modelconfig import borrowed_files, lenient_parse, members, read_text
from triton_operator.modelconfig.problems import invalid
from triton_operator.prepare.convert import Converter
from triton_operator.prepare.examine import Examined, VersionOnDisk, Workspace, examine
from triton_operator.prepare.known_content import with_known_digests
from triton_operator.prepare.numbering import number_versions
from triton_operator.prepare.packages.installer import Installer
from triton_operator.prepare.packages.provide import Provider
from triton_operator.prepare.packages.target import TritonPython
from triton_operator.prepare.pin import require_pinned, with_source_digest
from triton_operator.prepare.reuse import LocalCopies
from triton_operator.prepare.staging import CopyDiffers, Stager, stamped
from triton_operator.prepare.test_files import copy_test_files, pull_test_files
from triton_operator.prepare.verify import Verifier
from triton_operator.repository import files, stored_tests
from triton_operator.repository.digest import FileEntry, hash_like
from triton_operator.repository.record import (
    BYTECODE_CACHE,
    Files,
    Origin,
    Revision,
    Signer,
    Version,
    content_digest,
)
from triton_operator.repository.store import ModelStore
from triton_operator.repository.tree import SourceTree
from triton_operator.sandbox.runner import Sandbox
from triton_operator.sources.access import Access
from triton_operator.sources.fetch import fetch
from triton_operator.sources.listing import Listing
from triton_operator.sources.signatures.keys import Trust


@dataclass(frozen=True)
class PrepareRequest:
    """All that the prepare step needs to know about one model, apart from its credentials."""

    volume: Path
    subpath: str
    name: str
    spec: Spec
    limits: Limits
    listing: Listing | None
    published: Revision | None = None
    damaged: tuple[str, ...] = ()
    last: tuple[int, str] | None = None
    """The highest version so far and its digest, from the volume or, if that was wiped, from the status."""
    test_files: dict[str, Listing] = field(default_factory=dict)
    """The files of spec.tests that have a URI of their own."""
    for_trial: bool = False
    """A trial will follow, and needs the requests that the model was run on."""
    python: TritonPython = field(default_factory=TritonPython)
    lost_packages: tuple[str, ...] = ()
    """The packages that the status lists, if the volume has lost the model."""
    trust: Trust | None = None
    """The keys of which one must have signed the source. None if no signature is required."""

    @property
    def store(self) -> ModelStore:
        return ModelStore(self.volume, self.subpath, self.name)


@dataclass(frozen=True)
class Prepared:
    """The result of the prepare step: a checked revision whose files are in staging."""

    revision: Revision
    """The new revision. It has only the source's versions, under the numbers that they will be published with."""
    staged: bool
    """False if these files are already published, and only the config may differ."""
    generated: bool = False
    """The source has no config of its own."""
    own_policy: bool = False
    """The operator wrote the version policy, which serves more versions than Triton's default would."""
    may_pin: bool = False
    """The model was rewritten to follow its device, and the operator may put it on the CPU if its trial fails."""


def prepare(
    request: PrepareRequest,
    access: Access | None,
    sandbox: Sandbox,
    progress: Callable[[int, int], None],
    cancel: Cancellation,
    package_index: str | None = None,
) -> Prepared:
    """Prepares a model from the local copies of its files if they are all there, and otherwise from a download."""
    store, source, listing = request.store, request.spec.source, request.listing
    view = store.staging / "view"
    store.discard(view)
    store.staging.mkdir(parents=True, exist_ok=True)
    store.exchanges.unlink(missing_ok=True)
    if access:
        pull_test_files(store, request.spec, request.test_files, access, cancel)
    installer = Installer(request.python, request.limits, cancel, package_index)
    packages = Provider(store, request.spec, installer, request.lost_packages, linked=request.for_trial)
    if not (source and access and listing):
        return _Preparation(request, None, packages, sandbox, cancel, downloaded=False).run()

    local = LocalCopies(store, request.published, frozenset(request.damaged))
    converter = Converter(store, request.spec, request.limits, request.published, local, sandbox, cancel)
    signer = local.signer(listing.fingerprint)
    is_trusted = not request.trust or request.trust.accepts(signer)
    if is_trusted and (tree := local.view(listing.fingerprint, view, cancel)) and converter.suits(tree):
        require_pinned(source, tree.source_digest)
        with suppress(CopyDiffers):
            return _Preparation(
                request, tree, packages, sandbox, cancel, downloaded=False, signer=signer
            ).run()
    verifier = Verifier(source, access, listing, request.trust, store.staging / "signature", cancel)
    wanted = verifier.wanted()
    # Nothing may open the files of a pinned source until all are known to be the right ones.
    if not source.digest:
        converter.screen(wanted, access, verifier.verify_some)
    tree = fetch(
        source,
        access,
        wanted,
        store.download,
        local=local.candidates(),
        limits=request.limits,
        progress=progress,
        cancel=cancel,
    )
    tree, signer = verifier.verify(tree)
    tree = with_source_digest(tree, source, listing, request.published, cancel)
    tree = replace(converter.convert(tree, listing.fingerprint), source_digest=tree.source_digest)
    return _Preparation(request, tree, packages, sandbox, cancel, downloaded=True, signer=signer).run()


class _Preparation:
    """The part of `prepare` that follows fetching and converting: numbers, stages and examines the versions."""

    def __init__(
        self,
        request: PrepareRequest,
        tree: SourceTree | None,
        packages: Provider,
        sandbox: Sandbox,
        cancel: Cancellation,
        *,
        downloaded: bool,
        signer: Signer | None = None,
    ) -> None:
        if request.spec.precision == "FP16" and not (tree and tree.conversion and tree.conversion.in_fp16):
            raise invalid(
                "spec.precision is FP16, which is for the checkpoints and the torch programs that the operator "
                "converts. Remove spec.precision, and save this model in the precision that it is to have."
            )
        self._request, self._sandbox, self._cancel = request, sandbox, cancel
        self._store, self._signer = request.store, signer
        self._layout: Layout = arrange(tree, request.name, request.spec, request.limits)
        if tree:
            last = request.last[1] if request.last else None
            tree = with_known_digests(tree, self._layout, request.published, last, cancel)
        self._tree = tree or SourceTree(self._store.download, {})
        copy_test_files(self._store, request.spec, tree, cancel)
        self._packages = packages
        self._layout, self._additions = packages.plan(self._layout, self._tree)
        self._number = 0
        """The version that a request reaches if it names none."""
        self._stager = Stager(self._store, self._tree, cancel, downloaded=downloaded)

    def run(self) -> Prepared:
        for leftover in (self._store.staged, self._store.staged_originals):
            self._store.discard(leftover)
        layout, request = self._layout, self._request
        digests = {
            number: self._additions[number].digest_with(self._entries(folder))
            for number, folder in layout.versions.items()
        }
        numbers = number_versions(digests, request.spec.version, request.last, layout.keeps_numbers)
        origin = request.listing.fingerprint if request.listing else None
        tree = self._tree
        pulled = Origin(tree.files, tree.folders, tree.single_object, tree.conversion, tree.source_digest)
        draft = Revision(
            format=layout.format,
            config="",
            versions={
                numbers[number]: Version(
                    digests[number],
                    self._entries(folder) | self._additions[number].entries,
                    origin,
                    packages=self._additions[number].packages,
                    signer=self._signer,
                )
                for number, folder in layout.versions.items()
            },
            shared=self._entries(layout.shared),
            origin=origin,
            origins={origin: pulled} if origin else {},
        )

        *older, self._number = (numbers[number] for number in layout.served)
        if self._is_published(draft):
            examined = self._examine(self._store.live, draft)
            if not examined.generated:
                return self._finish(draft, examined, staged=False)
        self._stager.stage(
            {"": layout.shared} | {str(numbers[n]): folder for n, folder in layout.versions.items()}
        )
        for number, additions in self._additions.items():
            self._packages.stage(additions, self._store.staged / str(numbers[number]))
        examined = self._examine(self._store.staged, draft)
        draft = self._with_generated_files(draft, self._number, examined)
        if examined.generated:
            # All versions share the config, which is written for the generated files.
            for number in older:
                draft = self._with_generated_files(
                    draft, number, self._examine(self._store.staged, draft, number)
                )
        return self._finish(self._stamped(self._renumbered(draft)), examined, staged=True)

    def _entries(self, folder: Folder) -> Files:
        return {target: self._tree.files[source] for target, source in folder.files.items()}

    def _is_published(self, draft: Revision) -> bool:
        published = self._request.published
        if published is None or self._request.damaged:
            return False
        return draft.shared.keys() == published.shared.keys() and not published.lacks(draft)

    def _examine(self, model_dir: Path, draft: Revision, older: int | None = None) -> Examined:
        request, bundled = self._request, self._layout.config
        spec = request.spec
        if self._layout.latest:
            spec = spec.model_copy(update={"retain_versions": self._layout.latest})
        if older is not None:
            spec = spec.model_copy(update={"tests": []})
        scratch = self._store.staging / "scratch"
        self._store.discard(scratch)
        scratch.mkdir()
        number = self._number if older is None else older
        version = VersionOnDisk(
            model_dir,
            number,
            request.name,
            draft.format,
            read_text(self._tree.root / bundled, request.limits, bundled) if bundled else None,
            content_digest(
                draft.versions[number].files | {f"../{path}": entry for path, entry in draft.shared.items()}
            ),
        )
        exchanges = self._store.exchanges if request.for_trial and older is None else None
        workspace = Workspace(
            self._store.inspections,
            scratch,
            self._sandbox,
            request.limits,
            self._cancel,
            exchanges,
            request.for_trial,
        )
        tests = stored_tests.with_files(self._store, spec.tests)
        return examine(version, spec, workspace, tests, request.published)

    def _with_generated_files(self, draft: Revision, number: int, examined: Examined) -> Revision:
        """Moves the files that examining generated into a staged version, and records them."""
        version, folder = draft.versions[number], self._store.staged / str(number)
        entries = dict(version.files)
        for path, generated in examined.generated.items():
            target = folder / path
            os.rename(generated, target)
            target.chmod(files.FILE_MODE)
            if path.endswith(".py"):
                target.with_name(BYTECODE_CACHE).touch()
            like = entries.get(path) or next(iter(entries.values()))
            entries[path] = FileEntry(target.stat().st_size, hash_like(like.digest, target, self._cancel))
        version = replace(version, files=entries, follows_device=examined.may_pin)
        return replace(draft, versions=draft.versions | {number: version})

    def _renumbered(self, draft: Revision) -> Revision:
        """Gives the new version the published version's number if their files turn out to be equal.

        That happens after a record is lost: a wrapped model can be recognised only once its wrapper has been made
        again.
        """
        published, version = self._request.published, draft.versions[draft.number]
        if (
            not published
            or not published.versions
            or self._request.spec.version
            or self._layout.keeps_numbers
        ):
            return draft
        if content_digest(published.versions[published.number].files) != content_digest(version.files):
            return draft
        os.rename(self._store.staged / str(draft.number), self._store.staged / str(published.number))
        return replace(draft, versions={published.number: version})

    def _stamped(self, draft: Revision) -> Revision:
        folders = [
            ("", draft.shared),
            *((str(number), each.files) for number, each in draft.versions.items()),
        ]
        entries = stamped(self._store.staged, folders)
        versions = {
            number: replace(each, files=entries[str(number)]) for number, each in draft.versions.items()
        }
        return replace(draft, versions=versions, shared=entries[""])

    def _finish(self, draft: Revision, examined: Examined, *, staged: bool) -> Prepared:
        self._stager.keep_originals(draft)
        layout, config = self._layout, lenient_parse(examined.config)
        newest = layout.versions[layout.served[-1]]
        revision = replace(
            draft,
            config=examined.config,
            versions={n: replace(each, mixes_rows=examined.mixes_rows) for n, each in draft.versions.items()},
            members=members_of(examined.config, self._request.name),
            callees=callees(config, self._tree, newest) if layout.format is Format.PYTHON else (),
            computes_on_cpu=layout.format is Format.PYTHON
            and computes_on_cpu(self._tree, newest, layout.shared),
            notes=(
                *(self._tree.conversion.notes if self._tree.conversion else ()),
                *examined.notes,
                *layout.notes,
                *self._notes_on_number(draft),
            ),
            unrun_tests=examined.unrun_tests,
            inspection_key=examined.inspection_key,
            architecture=examined.architecture,
        )
        return Prepared(
            revision,
            staged,
            generated=layout.config is None,
            own_policy=(layout.latest or 0) > 1,
            may_pin=examined.may_pin,
        )

    def _notes_on_number(self, draft: Revision) -> list[str]:
        layout, spec = self._layout, self._request.spec
        if layout.keeps_numbers and not layout.latest and len(layout.versions) == 1:
            return [f"New content replaces version {draft.number}, because {layout.keeps_numbers}."]
        if not layout.numbered or spec.version or layout.versions.keys() == draft.versions.keys():
            return []
        return [
            f"The source's folder {layout.served[-1]} is published as version {draft.number}. "
            "If anything asks for it by number, set spec.versioning to Source."
        ]


def members_of(config: str, model: str) -> tuple[str, ...]:
    """Lists the models that must be in the repository for a config to load."""
    parsed = lenient_parse(config)
    return tuple(sorted({*members(parsed), *filter(is_model_name, borrowed_files(parsed, model))}))
