"""Finds the data of spec.evaluation in its store, and keeps a copy of it on the volume."""

import os
import posixpath
from dataclasses import dataclass, replace
from pathlib import Path

from triton_operator.api.evaluation import Evaluation
from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import Source
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.limits import GIB
from triton_operator.prepare.reuse import LocalCopies
from triton_operator.prepare.verify import Verifier
from triton_operator.reconcile.environment import Environment
from triton_operator.repository import evaluation_files, files
from triton_operator.repository.digest import FileEntry, hash_file, hash_value
from triton_operator.repository.evaluation_files import StoredEvaluation
from triton_operator.repository.record import Revision
from triton_operator.rollout.evaluation.task import unusable
from triton_operator.sources.access import Access
from triton_operator.sources.fetch import fetch_some
from triton_operator.sources.listing import Listing
from triton_operator.sources.registry import resolve_access, resolve_beside_registry
from triton_operator.sources.signatures.keys import Trust

_MAX_BYTES = 8 * GIB


@dataclass(frozen=True)
class DataView:
    """The listing that has the data, or the error that prevented it. For a path, it is the source's listing."""

    source: Source | None = None
    access: Access | None = None
    listing: Listing | None = None
    error: ModelError | None = None
    trust: Trust | None = None
    """The keys of which one must have signed data that is part of the model's source."""


def list_data(resource: TritonModel, env: Environment, settings: Evaluation) -> DataView:
    """Lists data that has a URI of its own."""
    spec, runtime = resource.spec, env.runtime
    source, resolve = Source(uri=settings.data, secret_ref=settings.secret_ref), resolve_access
    if spec.source and not settings.secret_ref:
        if spec.source.in_registry:
            source, resolve = spec.source_of(settings.data), resolve_beside_registry
        # No other server may get the source's credentials. Beside a local path, they are taken to be S3's.
        elif spec.source.server == source.server or (spec.source.is_local and source.scheme == "s3"):
            source = spec.source_of(settings.data)
    try:
        secret = env.control_plane.secret(source.secret_ref.name) if source.secret_ref else None
        access = resolve(source, secret, runtime.policy)
        listing = env.saved_listings(resource).list_source("data", source, access, runtime.limits, env.cancel)
    except ModelError as error:
        cause = "It does not exist." if error.reason is Reason.SOURCE_NOT_FOUND else error.message
        if error.reason is Reason.ACCESS_DENIED and not settings.secret_ref:
            cause += " If it needs credentials of its own, name them in evaluation.secretRef."
        message = f"The evaluation's data {source.shown} cannot be read. {cause}"
        return DataView(error=type(error)(error.reason, message))
    return DataView(source, access, listing)


def origin_of(env: Environment, settings: Evaluation, view: DataView, revision: Revision) -> str | None:
    """Identifies the content of the data. While its store cannot be read, it is taken to be unchanged."""
    if not settings.has_uri:
        return hash_value([settings.data, revision.origin])
    if view.listing:
        return view.listing.fingerprint
    stored = evaluation_files.load(env.store)
    return stored.origin if stored and stored.settings.data == settings.shown else None


def pull(env: Environment, settings: Evaluation, view: DataView, revision: Revision) -> StoredEvaluation:
    """Stores the settings and the data, unless the volume has them. A path is one in the source of `revision`."""
    store, before = env.store, evaluation_files.load(env.store)
    shown = settings.model_copy(update={"data": settings.shown, "secret_ref": None})
    stored = StoredEvaluation(shown, None, origin_of(env, settings, view, revision))
    if before and before.origin == stored.origin and evaluation_files.has_data(store, before.data):
        stored = replace(stored, data=before.data)
    # The settings are saved even without their data, so that no member of an ensemble goes unevaluated.
    evaluation_files.save(store, stored)
    if view.error and view.error.reason in (Reason.SOURCE_NOT_FOUND, Reason.ACCESS_DENIED):
        raise view.error
    if stored.data:
        return stored
    if view.error:
        raise view.error
    folder = store.staging / "evaluation-data"
    store.discard(folder)
    folder.mkdir(parents=True)
    pulled = _download(env, settings, view, folder) or _copy_from_model(env, settings, revision, folder)
    stored = replace(stored, data=FileEntry(pulled.stat().st_size, hash_file(pulled)))
    assert stored.data
    files.flush(pulled)
    os.rename(pulled, evaluation_files.data_path(store, stored.data))
    evaluation_files.save(store, stored)
    evaluation_files.drop_other_data(store, stored.data)
    store.discard(folder)
    return stored


def _download(env: Environment, settings: Evaluation, view: DataView, folder: Path) -> Path | None:
    """Downloads the data. Returns None if it is no object of its own, as in an archive."""
    if not (view.source and view.access and view.listing):
        return None
    verifier = Verifier(view.source, view.access, view.listing, view.trust, folder / "signature", env.cancel)
    found = [each for each in verifier.wanted().files if each.path == posixpath.normpath(settings.data)]
    if settings.has_uri:
        found = list(view.listing.files)
        if not view.listing.single_object:  # Spark writes NAME.parquet as a folder of parts and markers
            found = [each for each in found if each.path.lower().endswith(settings.suffix or "")]
        if len(found) != 1:
            raise unusable(
                f"The evaluation's data {settings.shown} is a prefix with {len(found)} {settings.suffix} files. "
                "Name one file, or write the data as one part."
            )
    if not found or found[0].layer:
        return None
    if found[0].size > _MAX_BYTES:
        raise StallingError(
            Reason.LIMIT_EXCEEDED,
            f"The evaluation's data {settings.shown} has more than {_MAX_BYTES // GIB} GiB. Use a sample of it.",
        )
    root = fetch_some(view.source, view.access, view.listing, found, folder, _MAX_BYTES, env.cancel)
    verifier.verify_some(root, [found[0].path])
    return root / found[0].path


def _copy_from_model(env: Environment, settings: Evaluation, revision: Revision, folder: Path) -> Path:
    """Copies the data out of the files of a revision that is staged or published."""
    origin, store = revision.origins.get(revision.origin or ""), env.store
    entry = origin.files.get(posixpath.normpath(settings.data)) if origin else None
    if entry:
        held = {each.digest: path for part in revision.entries().values() for path, each in part.items()}
        places = [store.staged / held[entry.digest]] if entry.digest in held else []
        places += [
            store.staged_originals / entry.digest,
            LocalCopies(store, revision, frozenset()).path(entry.digest),
        ]
        if found := next((each for each in places if each.is_file()), None):
            files.copy_file(found, folder / "data", env.cancel)
            return folder / "data"
    raise unusable(
        f"evaluation.data names {settings.data}, which is not among the model's files. "
        "Give a path in the source, or a URI."
    )
