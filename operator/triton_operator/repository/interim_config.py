"""A config that stands in for a model's own while versions are being taken away."""

import os
from pathlib import Path

from triton_operator.repository import files
from triton_operator.repository.record import CONFIG
from triton_operator.repository.store import ModelStore
from triton_operator.repository.swap import inode_of, link_aside


def _set_aside(store: ModelStore) -> Path:
    """Gives the path at which the model's own config waits. Released volumes have this name.

    It has the inode of the directory that it belongs in, so that it is never put into one that took its place.
    """
    return store.outgoing / f"fenced-{inode_of(store.live)}"


def is_installed(store: ModelStore) -> bool:
    return _set_aside(store).exists()


def install(store: ModelStore, text: str) -> None:
    store.with_room(lambda: _install(store, text))


def _install(store: ModelStore, text: str) -> None:
    store.outgoing.mkdir(parents=True, exist_ok=True)
    live, interim = store.live / CONFIG, store.outgoing / "interim"
    interim.write_text(text, encoding="utf-8")
    files.flush(interim)
    if not is_installed(store):
        link_aside(live, _set_aside(store))
        files.flush(store.outgoing)
    os.rename(interim, live)


def remove(store: ModelStore) -> None:
    if is_installed(store):
        os.rename(_set_aside(store), store.live / CONFIG)
        # Renaming one name of a file over another leaves both.
        _set_aside(store).unlink(missing_ok=True)
        files.flush(store.live)
