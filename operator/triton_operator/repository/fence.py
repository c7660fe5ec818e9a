"""A config that stands in for a model's own while versions are being taken away."""

import os
from pathlib import Path

from triton_operator.repository import files
from triton_operator.repository.record import CONFIG
from triton_operator.repository.store import ModelStore
from triton_operator.repository.swap import inode_of, link_aside


def _fenced_config(store: ModelStore) -> Path:
    """Named for the directory that it belongs in, so that it is never put into one that took its place."""
    return store.outgoing / f"fenced-{inode_of(store.live)}"


def is_up(store: ModelStore) -> bool:
    return _fenced_config(store).exists()


def put_up(store: ModelStore, text: str) -> None:
    store.outgoing.mkdir(parents=True, exist_ok=True)
    live, fence = store.live / CONFIG, store.outgoing / "fence"
    fence.write_text(text, encoding="utf-8")
    files.flush(fence)
    if not is_up(store):
        link_aside(live, _fenced_config(store))
        files.flush(store.outgoing)
    os.rename(fence, live)


def lift(store: ModelStore) -> None:
    if is_up(store):
        os.rename(_fenced_config(store), store.live / CONFIG)
        # Renaming one name of a file over another leaves both.
        _fenced_config(store).unlink(missing_ok=True)
        files.flush(store.live)
