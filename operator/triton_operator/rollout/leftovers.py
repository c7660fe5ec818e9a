"""Clears away finished trials, and unloads what a replica kept because it was away when it should have let go."""

from triton_operator.repository import trial_folders
from triton_operator.repository.store import ModelStore
from triton_operator.repository.volume import Volume
from triton_operator.serving.fleet import Fleet

# Holds an empty file for each removed directory that a replica may still be serving.
_UNLOADS = "unloads"


def end_trials(store: ModelStore, fleet: Fleet | None, keep: frozenset[str] = frozenset()) -> None:
    """Unloads and removes a model's trials. One that is loading stays: without its files it could hang the server."""
    for name in set(trial_folders.by_model(store.repository).get(store.name, ())) - keep:
        if fleet and fleet.is_loading(name):
            continue
        if fleet:
            fleet.unload(name)
        store.discard(store.repository / name)
        unload_eventually(store, fleet, name)


def unload_eventually(store: ModelStore, fleet: Fleet | None, name: str) -> None:
    """Sees to it that no replica goes on serving a directory that the operator has removed."""
    if fleet and not fleet.evict(name):
        store.with_room(lambda: (store.state / _UNLOADS).mkdir(exist_ok=True))
        store.with_room((store.state / _UNLOADS / name).touch)


def sweep(volume: Volume, fleet: Fleet | None) -> None:
    """Does both for the models that have no pass under way."""
    for model in trial_folders.by_model(volume.root / volume.subpath):
        store = volume.store(model)
        with volume.if_idle(model) as idle:
            if idle and not store.prepared.exists():  # or the next pass goes on with it
                end_trials(store, fleet)
    for note in (volume.state / _UNLOADS).glob("*") if fleet else ():
        with volume.if_idle(note.name) as idle:
            # A directory that is there again is a new model, or somebody else's.
            if (
                idle
                and fleet
                and (volume.store(note.name).exists() or (fleet.replicas and fleet.evict(note.name)))
            ):
                note.unlink()
