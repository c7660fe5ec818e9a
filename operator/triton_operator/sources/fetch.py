"""Downloads the files of a listing into a work folder and verifies them, resuming any earlier attempt."""

import shutil
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError
from triton_operator.limits import MIB, Limits
from triton_operator.repository.files import flush_tree, require_space
from triton_operator.repository.tree import LocalFile, SourceTree
from triton_operator.sources import paths
from triton_operator.sources.access import Access
from triton_operator.sources.listing import Listing, list_with, with_signature
from triton_operator.sources.registry import open_store
from triton_operator.sources.store import RemoteFile, Store
from triton_operator.sources.transfer import workers
from triton_operator.sources.transfer.download import Download, Transfer
from triton_operator.sources.transfer.gzipped import inflate_all
from triton_operator.sources.transfer.progress_log import ProgressLog
from triton_operator.sources.transfer.receipt import is_cheap_to_hash, load_receipt, save_receipt
from triton_operator.sources.transfer.remote import changing, downloaded_bytes
from triton_operator.sources.workdir import make_folders, prune

__all__ = ["downloaded_bytes", "fetch", "fetch_from", "fetch_some"]

_OBJECTS, _UNPACKED, _PROGRESS_LOG, _RECEIPT = "objects", "unpacked", "journal", "receipt"


def fetch(
    source: Source,
    access: Access,
    listing: Listing,
    workdir: Path,
    *,
    local: Sequence[LocalFile],
    limits: Limits,
    progress: Callable[[int, int], None],
    cancel: Cancellation,
) -> SourceTree:
    """Downloads a listing and unpacks any archive. Files in `local` are copied instead if they match.

    Anything else in `workdir` is deleted. The returned files may not be flushed to disk yet.
    """
    source = with_signature(source) if listing.signed else source
    store = open_store(source, access, listing.revision, for_download=True)
    return fetch_from(store, listing, workdir, local, limits, progress, cancel)


def fetch_from(
    store: Store,
    listing: Listing,
    workdir: Path,
    local: Sequence[LocalFile],
    limits: Limits,
    progress: Callable[[int, int], None],
    cancel: Cancellation,
) -> SourceTree:
    """Does what `fetch` does, with a Store that the caller has made."""
    cancel.check()
    source = store.source
    if tree := load_receipt(workdir / _RECEIPT, listing.fingerprint, cancel):
        _confirm(store, listing, limits, cancel)
        progress(listing.size, listing.size)
        return tree
    tree = _download(store, listing, workdir, local, limits.max_unpacked_bytes, progress, cancel)
    _confirm(store, listing, limits, cancel)
    if listing.single_object:
        from triton_operator.sources.archives.unpack import unpack

        tree = unpack(tree.root / listing.files[0].path, workdir / _UNPACKED, source, limits, cancel) or tree
    elif listing.files[0].layer:
        from triton_operator.sources.archives.layers import unpack_layers

        tree = unpack_layers(tree.root, listing.files, workdir / _UNPACKED, source, limits, cancel)
    if flushed := not is_cheap_to_hash(tree):
        root = tree.root
        workers.run([lambda _: flush_tree(root)], 1, store.client.abort, cancel)
    save_receipt(workdir / _RECEIPT, listing.fingerprint, tree, flushed=flushed)
    if tree.root.name == _UNPACKED:
        shutil.rmtree(workdir / _OBJECTS)
    return tree


def fetch_some(
    source: Source,
    access: Access,
    listing: Listing,
    files: Sequence[RemoteFile],
    workdir: Path,
    max_bytes: int,
    cancel: Cancellation,
) -> Path:
    """Downloads some files of a listing, without unpacking archives. Returns the folder that holds them.

    `max_bytes` bounds their size if they are stored with gzip, since the listing then has the compressed sizes.
    """
    store = open_store(source, access, listing.revision, for_download=True)
    some = replace(listing, files=tuple(files), folders=())
    return _download(store, some, workdir, (), max_bytes, lambda done, total: None, cancel).root


def _download(
    store: Store,
    listing: Listing,
    workdir: Path,
    local: Sequence[LocalFile],
    max_bytes: int,
    progress: Callable[[int, int], None],
    cancel: Cancellation,
) -> SourceTree:
    root = workdir / _OBJECTS
    names = [file.path for file in listing.files]
    folders = paths.all_folders(names, listing.folders)
    candidates = defaultdict(list)
    for candidate in local:
        if candidate.entry.etag:
            candidates[candidate.entry.etag.strip('"'), candidate.entry.size].append(candidate)

    workdir.mkdir(parents=True, exist_ok=True)
    with closing(ProgressLog(workdir / _PROGRESS_LOG)) as progress_log:
        resumable = {f"{_OBJECTS}/{file.path}" for file in listing.files if progress_log.parts(file)}
        kept = prune(
            workdir, {_PROGRESS_LOG, *resumable}, {_OBJECTS, *(f"{_OBJECTS}/{name}" for name in folders)}
        )
        total = listing.size
        require_space(workdir, total - sum(size for name, size in kept.items() if name != _PROGRESS_LOG))
        make_folders(root, folders)
        transfer = Transfer(store, progress_log, workdir, _counter(progress, total), {})

        def start(file: RemoteFile, buffer: memoryview) -> list[workers.WorkItem]:
            download = Download(
                transfer, file, f"{root}/{file.path}", exists=f"{_OBJECTS}/{file.path}" in kept
            )
            return download.start(candidates.get((file.tag, file.size), ()), buffer)

        def begin(buffer: memoryview) -> list[workers.WorkItem]:
            # One worker writes all the prefetched files, because more workers would only wait for the GIL.
            waiting, following = {file.path: file for file in listing.files}, []
            absent = [
                file
                for file in listing.files
                if (file.tag, file.size) not in candidates and f"{_OBJECTS}/{file.path}" not in kept
            ]
            for file in store.read_ahead(absent):
                following += start(waiting.pop(file.path), buffer)
            return [*following, *(partial(start, file) for file in waiting.values())]

        transfer.advance(0)
        width = store.workers_for_large_files if total > len(names) * MIB else workers.MAX_WORKERS
        workers.run([begin], width, store.client.abort, cancel)
    inflate_all(transfer, listing.files, root, max_bytes, cancel)
    return SourceTree(
        root, {name: transfer.entries[name] for name in names}, listing.folders, listing.single_object
    )


def _counter(progress: Callable[[int, int], None], total: int) -> Callable[[int], None]:
    done, lock = 0, threading.Lock()

    def advance(size: int) -> None:
        nonlocal done
        with lock:
            done += size
            progress(done, total)

    return advance


def _confirm(store: Store, listing: Listing, limits: Limits, cancel: Cancellation) -> None:
    """Lists the source again, and raises if it changed. If-Match alone cannot show that the files are of one upload."""

    def compare(_: memoryview) -> None:
        try:
            if (
                list_with(
                    store, limits, cancel, drop_unused=listing.drop_unused, signed=listing.signed
                ).fingerprint
                == listing.fingerprint
            ):
                return
        except StallingError as error:
            if error.reason == Reason.ACCESS_DENIED:
                raise
        raise changing(store.source.shown)

    if not listing.immutable:
        workers.run([compare], 1, store.client.abort, cancel)
