"""Removes a model, hands it to a waiting claimant, or lets go of it."""

import shutil
from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import check_model_name
from triton_operator.errors import StallingError
from triton_operator.reconcile import ownership
from triton_operator.reconcile.environment import ControlPlane, Environment, Runtime
from triton_operator.repository import interim_config
from triton_operator.repository.journal import WHOLE
from triton_operator.repository.record import CONFIG, Record
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.ensembles import protect_ensembles
from triton_operator.rollout.leftovers import end_trials, retire_networks, unload_eventually
from triton_operator.rollout.removal import safe_removal


def finalize(resource: TritonModel, env: Environment) -> None:
    """Lets go of a deleted resource's model, so that the resource may go. A ModelError says why it cannot yet."""
    volume = env.runtime.volume
    try:
        if _left_traces(resource, env.store, env.control_plane):
            volume.open()
            with volume.exclusive(env.store.name, env.cancel):
                _let_go(resource, env)
    except OSError as error:
        raise volume.explain(error) from None


def _retains(resource: TritonModel) -> bool:
    return resource.spec.deletion_policy == "Retain"


def _left_traces(resource: TritonModel, store: ModelStore, control_plane: ControlPlane) -> bool:
    """Says whether the resource has anything on the volume. One that has not can go while the volume is unusable."""
    try:
        check_model_name(store.name)
    except StallingError:
        return False
    try:
        record = store.read()
    except StallingError:
        if _retains(resource):
            return False
        raise
    return not ownership.rival(resource, record, control_plane) and bool(
        record or any(folder.exists() for folder in (store.staging, store.tests, store.conversion))
    )


def _let_go(resource: TritonModel, env: Environment) -> None:
    store, runtime, control_plane = env.store, env.runtime, env.control_plane
    record = store.read()
    if ownership.rival(resource, record, control_plane):
        return
    runtime.executor.release(store)
    runtime.debounce.forget(store.name)
    if not (record and record.rollout):
        store.discard(store.staging)  # first, since on a full volume this may be what makes room
    end_trials(store, runtime.fleet)
    if record and ownership.owns(resource, record):
        if record.rollout and (_retains(resource) or record.current):
            record = env.publisher.withdraw(record)
        if _retains(resource):
            interim_config.remove(store)
        elif _hand_over(resource, record, store, control_plane):
            return
        else:
            protect_ensembles(runtime.volume, control_plane.still_claims, store.name, None)
            _remove(record, store, runtime)
            unload_eventually(store, runtime.fleet, store.name)
    store.discard(store.staging)
    if not record or record.owner == resource.metadata.owner or not record.revisions:
        store.forget()
    retire_networks(store, runtime.fleet)


def _hand_over(resource: TritonModel, record: Record, store: ModelStore, control_plane: ControlPlane) -> bool:
    """Gives the model to a waiting claimant in the same namespace. Another tenant must not inherit the files."""
    for heir in control_plane.claimants(store.name):
        if heir != record.owner and heir.startswith(f"{resource.metadata.namespace}/"):
            interim_config.remove(store)
            store.write(replace(record, owner=heir, failure=None))
            return True
    return False


def _remove(record: Record, store: ModelStore, runtime: Runtime) -> None:
    fleet = runtime.fleet
    if fleet:
        fleet.await_idle(store.name)
        fleet.unload(store.name)
    if store.live.is_dir():
        ours = record.revisions[0].own_entries() if record.revisions else set()
        foreign = any(entry.name not in ours for entry in store.live.iterdir())
        destination = store.new_adopted_folder() if foreign else store.new_trash()
        # An adopted config may be the only copy, so no interim one takes its place.
        with safe_removal(store, fleet, WHOLE, keep_config=CONFIG not in ours):
            store.take_down(destination, placeholder=bool(fleet and fleet.polls()))
        if fleet:
            fleet.evict(store.name)  # from a pod that finished starting meanwhile
            fleet.await_unloaded(store.name, fleet.replicas)
        if not foreign:
            shutil.rmtree(destination, ignore_errors=True)
        for name in ours if foreign else ():
            if (destination / name).is_dir():
                store.discard(destination / name)
            else:
                (destination / name).unlink(missing_ok=True)
