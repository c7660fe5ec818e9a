"""The verify step: compares a source with its model.sig, before anything else opens one of its files.

For a folder, the signature is pulled first. The names that it lists decide which files are pulled, so that adding or
removing a file cannot steer that choice. An archive or an image holds its signature, and is verified once unpacked.
A single file has its signature beside it.
"""

import unicodedata
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.formats.folders import some_names
from triton_operator.limits import MIB
from triton_operator.repository.record import Signer
from triton_operator.repository.tree import SourceTree
from triton_operator.sources import paths
from triton_operator.sources.access import Access
from triton_operator.sources.fetch import fetch_some
from triton_operator.sources.listing import (
    MAX_SIGNATURE_BYTES,
    SIGNATURE,
    Listing,
    choose_files,
    signature_beside,
)
from triton_operator.sources.signatures.keys import Trust
from triton_operator.sources.signatures.statement import (
    GIT_PATHS,
    Statement,
    is_below,
    read_statement,
    signature_invalid,
)
from triton_operator.sources.workdir import prune

_HASHING_THREADS = 4
_MAX_NAMES_IN_RECORD = 10


@dataclass(frozen=True)
class _Covered:
    """A source whose file names agree with a trusted signature. Its files' bytes are yet to be compared."""

    statement: Statement
    names: dict[str, str]
    """The signed name of each file to use, by the path that the file gets on the volume."""
    signer: Signer


@dataclass(frozen=True)
class Verifier:
    """Verifies one listing of a source. If `trust` is None, no signature is required and every file passes."""

    source: Source
    access: Access
    listing: Listing
    trust: Trust | None
    workdir: Path
    """Where the signature is downloaded to."""
    cancel: Cancellation

    def wanted(self) -> Listing:
        """Returns the files to pull. Raises if a folder's signature is not trusted, or a file was added or removed."""
        if not self.trust or self.listing.is_packed:
            return self.listing
        listed = {file.path: file for file in self.listing.files}
        files = [replace(listed[name], path=path) for path, name in sorted(self._folder.names.items())]
        return replace(self.listing, files=tuple(files), folders=())

    def verify_some(self, root: Path, pulled: Collection[str]) -> None:
        """Verifies some of a folder's `wanted` files, which were pulled into `root` apart from the others."""
        if self.trust:
            self._compare(self._folder, root, pulled)

    def verify(self, tree: SourceTree) -> tuple[SourceTree, Signer | None]:
        """Returns the downloaded tree with only the files that were signed, and who signed them.

        The signature is never among the files, so that signing a model again makes no new version.
        """
        if not self.trust:
            files = {path: entry for path, entry in tree.files.items() if path != SIGNATURE}
            return replace(tree, files=files or tree.files), None
        if tree.single_object:
            covered = self._cover_single(*tree.files)
        elif self.listing.is_packed:
            self._require_signature({path: entry.size for path, entry in tree.files.items()})
            covered = self._cover(tree.root / SIGNATURE, tree.files)
        else:
            covered = self._folder
        self._compare(covered, tree.root, covered.names)
        # A library that is given the folder must not find what the signer left out. No signature covers empty folders.
        prune(tree.root, {*covered.names, SIGNATURE}, set(paths.all_folders(covered.names, ())))
        return replace(
            tree, files={path: tree.files[path] for path in covered.names}, folders=()
        ), covered.signer

    @cached_property
    def _folder(self) -> _Covered:
        """Pulls the signature of a source that is a folder, and compares the listing with it."""
        sizes = {file.path: file.size for file in self.listing.files}
        self._require_signature(sizes)
        signature = [file for file in self.listing.files if file.path == SIGNATURE]
        root = fetch_some(
            self.source, self.access, self.listing, signature, self.workdir, MAX_SIGNATURE_BYTES, self.cancel
        )
        return self._cover(root / SIGNATURE, sizes)

    def _cover_single(self, name: str) -> _Covered:
        """Pulls the signature that lies beside a single file, and requires that it lists the file."""
        assert self.trust
        if not (listing := self.listing.signature):
            raise signature_invalid(
                f"{self.source.shown} must be signed, and no {SIGNATURE} can be read beside it. Sign the file and put "
                "the signature there, or name a folder or an archive that has both in source.uri."
            )
        source = signature_beside(self.source)
        root = fetch_some(
            source, self.access, listing, listing.files, self.workdir, MAX_SIGNATURE_BYTES, self.cancel
        )
        statement = read_statement((root / listing.files[0].path).read_bytes(), self.trust, source.shown)
        if name not in statement.files:
            raise self._differs(
                statement, f"{SIGNATURE} lists {some_names(sorted(statement.files))}, and not {name}."
            )
        return _Covered(statement, {name: name}, Signer(statement.key.name, statement.key.fingerprint))

    def _require_signature(self, sizes: dict[str, int]) -> None:
        shown = self.source.shown
        if SIGNATURE not in sizes:
            if paths.is_excluded(SIGNATURE, self.source):
                fix = "Let source.exclude keep it."
            elif self.listing.is_packed:
                fix = "Sign the model's folder, and pack the signature with its files."
            else:
                fix = "Sign the model, and put the signature beside its files."
            raise signature_invalid(f"{shown} must be signed, and has no {SIGNATURE} at its top. {fix}")
        if sizes[SIGNATURE] > MAX_SIGNATURE_BYTES:
            raise signature_invalid(
                f"{SIGNATURE} of {shown} has more than {MAX_SIGNATURE_BYTES // MIB} MiB. Sign the model again."
            )

    def _cover(self, signature: Path, present: Collection[str]) -> _Covered:
        """Verifies the signature, and requires that the files which the source has are the files that it lists."""
        assert self.trust
        statement = read_statement(signature.read_bytes(), self.trust, f"{SIGNATURE} of {self.source.shown}")
        names = self._choose(
            {name for name in statement.files if paths.is_selected(name, self.source)} - {SIGNATURE}
        )
        found = set(present) - {SIGNATURE}
        ignored = set(filter(statement.ignores, found))
        added = set(self._choose(found - ignored).values()) - statement.files.keys()
        removed = set(names.values()) - found
        problems = [
            f"{label}: {some_names(sorted(files))}."
            for label, files in (("Added", added), ("Removed", removed))
            if files
        ]
        if _composed(added) & _composed(removed):
            problems.append(
                "Names that look alike differ in how their accents are encoded, which Git on macOS can change."
            )
        if problems or not names:
            raise self._differs(statement, " ".join(problems) or "None of the signed files is selected.")
        left_out = sorted(name for name in ignored if not is_below(name, frozenset(GIT_PATHS)))
        key = statement.key
        return _Covered(
            statement, names, Signer(key.name, key.fingerprint, tuple(left_out[:_MAX_NAMES_IN_RECORD]))
        )

    def _choose(self, names: set[str]) -> dict[str, str]:
        """Picks among these names as a pull of an unsigned source with the same files would."""
        names = {name for name in names if not paths.is_os_metadata(name)}
        if self.listing.is_packed:
            return {name: name for name in sorted(names)}
        return choose_files(sorted(names), self.source, drop_unused=self.listing.drop_unused)

    def _compare(self, covered: _Covered, root: Path, pulled: Collection[str]) -> None:
        def matches(path: str) -> bool:
            return covered.statement.matches(covered.names[path], root / path, self.cancel)

        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            verdicts = zip(pulled, pool.map(matches, pulled), strict=True)
            if altered := sorted(covered.names[path] for path, same in verdicts if not same):
                raise self._differs(covered.statement, f"Altered: {some_names(altered)}.")

    def _differs(self, statement: Statement, how: str) -> Exception:
        return signature_invalid(
            f"{self.source.shown} is not what {statement.key.name} signed. {how} "
            "Upload the signed files again, or sign the model as it is now."
        )


def _composed(names: Collection[str]) -> set[str]:
    return {unicodedata.normalize("NFC", name) for name in names}
