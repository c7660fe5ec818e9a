"""Reads the files that spec.tests name, and keeps them on the volume for the trial and the rollout."""

import os
import posixpath
from collections.abc import Mapping
from pathlib import Path

from triton_operator.api.spec import Spec
from triton_operator.cancellation import Cancellation
from triton_operator.errors import invalid_artifact
from triton_operator.formats.folders import some_names, with_suffix
from triton_operator.inspection.npz import MAX_FILE_BYTES, FileTest
from triton_operator.repository import files, stored_tests
from triton_operator.repository.store import ModelStore
from triton_operator.repository.tree import SourceTree
from triton_operator.sources.access import Access
from triton_operator.sources.fetch import fetch_some
from triton_operator.sources.listing import Listing

_IMAGES = (".jpg", ".jpeg", ".png", ".webp")


def pull_test_files(
    store: ModelStore,
    spec: Spec,
    listings: Mapping[str, Listing],
    access: Access,
    cancel: Cancellation,
) -> None:
    """Downloads the test files that have a URI of their own. `listings` has the listing of each URI."""
    for uri, listing in listings.items():
        test = FileTest(
            next(test for test in spec.tests if test.named_file == uri), stored_tests.path_of(store, uri)
        )
        if listing.size > MAX_FILE_BYTES:
            raise test.too_large()
        folder = store.staging / "test-file"
        store.discard(folder)
        root = fetch_some(
            spec.source_of(uri), access.for_file(uri), listing, listing.files, folder, MAX_FILE_BYTES, cancel
        )
        _keep(test, root / listing.files[0].path, cancel)


def copy_test_files(store: ModelStore, spec: Spec, tree: SourceTree | None, cancel: Cancellation) -> None:
    """Copies the test files that are part of the source, and deletes stored files that no test names any more."""
    present = tree.files if tree else {}
    for test in spec.tests:
        if not test.named_file or test.has_uri:
            continue
        path, kept = (
            posixpath.normpath(test.named_file),
            FileTest(test, stored_tests.path_of(store, test.named_file)),
        )
        if not tree or path not in present:
            kind, endings = ("images", _IMAGES) if test.image else (".npz", (".npz",))
            raise invalid_artifact(
                f"Test {test.name!r} names the file {test.named_file}, which the source does not have. "
                f"Of {kind} it has {some_names(with_suffix(present, *endings))}. Give a path in the source, or a URI."
            )
        if present[path].size > MAX_FILE_BYTES:
            raise kept.too_large()
        _keep(kept, tree.root / path, cancel)
    stored_tests.prune(store, spec.tests)


def _keep(test: FileTest, pulled: Path, cancel: Cancellation) -> None:
    FileTest(test.test, pulled).check()
    test.path.parent.mkdir(parents=True, exist_ok=True)
    partial = test.path.with_name(".partial")
    files.copy_file(pulled, partial, cancel)
    files.flush(partial)
    os.rename(partial, test.path)
