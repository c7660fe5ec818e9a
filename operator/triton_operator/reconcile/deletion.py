"""Removes a model, hands it to a waiting claimant, or lets go of it."""

from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import check_model_name
from triton_operator.errors import StallingError
from triton_operator.reconcile import ownership
from triton_operator.reconcile.environment import ControlPlane, Environment
from triton_operator.repository import interim_config
from triton_operator.repository.record import Record
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.ensembles import protect_ensembles
from triton_operator.rollout.leftovers import retire_networks
from triton_operator.rollout.removal import remove_model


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
    env.end_trials()
    if record and ownership.owns(resource, record):
        if record.rollout and (_retains(resource) or record.current):
            record = env.publisher.withdraw(record)
        if _retains(resource):
            interim_config.remove(store)
            store.retain(record)
        elif _hand_over(resource, record, store, control_plane):
            return
        else:
            protect_ensembles(runtime.volume, control_plane.still_claims, store.name, None)
            remove_model(
                store, runtime.fleet, record.revisions[0].own_entries() if record.revisions else set()
            )
    store.discard(store.staging)
    if not record or record.owner == resource.metadata.owner or not record.revisions:
        store.forget()
    retire_networks(store, runtime.fleet)
    if runtime.mirrors and not (
        store.exists() or set(control_plane.claimants(store.name)) - {resource.metadata.owner}
    ):
        runtime.mirrors.await_removal(store.name, env.cancel)


def _hand_over(resource: TritonModel, record: Record, store: ModelStore, control_plane: ControlPlane) -> bool:
    """Gives the model to a waiting claimant in the same namespace. Another tenant must not inherit the files."""
    for heir in control_plane.claimants(store.name):
        if heir != record.owner and heir.startswith(f"{resource.metadata.namespace}/"):
            interim_config.remove(store)
            store.write(replace(record, owner=heir, failure=None))
            return True
    return False
