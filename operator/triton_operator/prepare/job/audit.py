"""Checks what a Job left in staging before any of it is published."""

import os
import stat
from dataclasses import replace
from pathlib import Path

from triton_operator import modelconfig
from triton_operator.api.spec import Check, is_model_name
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.inspection.exchanges import MAX_TENSOR_BYTES
from triton_operator.prepare.numbering import number_versions
from triton_operator.prepare.run import Prepared, PrepareRequest, members_of
from triton_operator.repository.digest import DIGEST, has_digest
from triton_operator.repository.record import BYTECODE_CACHE, CONFIG, Files, Revision


def _reject(problem: str) -> TransientError:
    return TransientError(Reason.JOB_FAILED, f"The Job's result was discarded: {problem}. It is run again.")


def audit(request: PrepareRequest, prepared: Prepared, cancel: Cancellation) -> Prepared:
    """Verifies a Job's result against its request and the staged files. Returns it with only the fields that we
    trust.
    """
    revision = prepared.revision
    _check_description(request, revision)
    _check_config(request, revision)
    store, entries = request.store, revision.entries()
    if prepared.staged:
        expected = {path: entry for files in entries.values() for path, entry in files.items()}
        _check_tree(store.staged, expected, cancel)
        folders = {entry.name for entry in store.staged.iterdir() if entry.is_dir()}
        if not set(map(str, revision.versions)) <= folders <= set(entries):
            raise _reject("its folders are not the ones that it lists")
    elif not request.published or request.damaged or request.published.lacks(revision):
        raise _reject("it staged nothing, though the model differs from the published one")
    if os.path.lexists(store.staged_originals):
        originals = {
            entry.digest: entry for origin in revision.origins.values() for entry in origin.files.values()
        }
        kept = {name: originals[name] for name in os.listdir(store.staged_originals) if name in originals}
        _check_tree(store.staged_originals, kept, cancel)
    if os.path.lexists(store.exchanges):
        status = store.exchanges.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > 2 * MAX_TENSOR_BYTES:
            raise _reject("its requests for the trial are not a plain file of the usual size")
    members, callees = (
        members_of(revision.config, request.name),
        tuple(filter(is_model_name, revision.callees)),
    )
    return replace(
        prepared, revision=replace(revision, members=members, callees=callees, marker=None, foreign=())
    )


def _check_description(request: PrepareRequest, revision: Revision) -> None:
    """Rejects a revision that is for another source, lists unsafe paths, or has a version number that we would not
    give.
    """
    fingerprint = request.listing.fingerprint if request.listing else None
    if revision.origin != fingerprint or set(revision.origins) != {fingerprint} or not revision.versions:
        raise _reject("it is not about the listed source")
    origin, source = revision.origins[fingerprint or ""], request.spec.source
    if source and source.digest not in (None, origin.source_digest):
        raise _reject("it is not about the files that source.digest pins")
    if request.trust and request.trust.untrusted_versions(revision):
        raise _reject("it names no trusted key as the signer")
    for path in (*origin.files, *origin.folders):
        if not {"", ".", ".."}.isdisjoint(path.split("/")):
            raise _reject(f"it lists the path {path!r}")
    if (
        not all(DIGEST.fullmatch(entry.digest) for entry in origin.files.values())
        or CONFIG in revision.shared
    ):
        raise _reject("its list of files is malformed")
    digests = {number: version.digest for number, version in revision.versions.items()}
    own = {path.partition("/")[0] for path in (*origin.files, *origin.folders)}
    keeps_source_numbers = len(digests) > 1 or str(revision.number) in {"1", *own}
    if keeps_source_numbers and request.spec.version is None:
        return
    keeps_numbers = "the source has several version folders" if len(digests) > 1 else None
    numbers = set(number_versions(digests, request.spec.version, request.last, keeps_numbers).values())
    if numbers != set(digests) and revision.number != (request.published and request.published.number):
        raise _reject(f"it chose version {revision.number}")


def _check_config(request: PrepareRequest, revision: Revision) -> None:
    if Check.CONFIG in request.spec.skip_checks:
        return
    try:
        config = modelconfig.parse(revision.config)
        modelconfig.validate(config, text=revision.config)
    except StallingError as error:
        raise _reject(f"its config is invalid ({error})") from None
    if config.name != request.name:
        raise _reject(f"its config is for {config.name!r}")


def _check_tree(root: Path, expected: Files, cancel: Cancellation) -> None:
    """Rejects a folder unless it holds exactly the expected plain files, with their digests."""
    if root.is_symlink() or not root.is_dir():
        raise _reject(f"{root.name} is not a folder")
    missing = set(expected)
    for path in root.rglob("*"):
        name, status = str(path.relative_to(root)), path.lstat()
        if stat.S_ISDIR(status.st_mode):
            continue
        if not stat.S_ISREG(status.st_mode) or status.st_mode & (stat.S_ISUID | stat.S_ISGID):
            raise _reject(f"{name!r} is not a plain file")
        if path.name == BYTECODE_CACHE and status.st_size == 0:
            continue
        if name not in expected:
            raise _reject(f"it does not list {name!r}")
        if status.st_size != expected[name].size or not has_digest(path, expected[name].digest, cancel):
            raise _reject(f"{name!r} does not have the digest that it lists")
        missing.remove(name)
    if missing:
        raise _reject(f"{min(missing)!r} is missing")
