"""What happens to a model when its resource is deleted: it is removed, retained, or handed to another resource."""

from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import check_model_name
from triton_operator.errors import StallingError
from triton_operator.reconcile import ownership
from triton_operator.reconcile.environment import ControlPlane, Environment
from triton_operator.repository import candidates, interim_config
from triton_operator.repository.record import Record
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.ensembles import protect_ensembles


def finalize(resource: TritonModel, env: Environment) -> None:
    """Does the work of a deleted resource's finalizer. Raises a ModelError if the deletion has to wait."""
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
    """Says whether the resource has anything on the volume. If not, it can go even while the volume is unusable."""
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
        record
        or any(folder.exists() for folder in (store.staging, store.tests, store.conversion, store.listings))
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
    candidates.drop(store)
    env.publisher.end_trials()
    record = store.read()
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
            env.publisher.remove(record.revisions[0].own_entries() if record.revisions else set())
    store.discard(store.staging)
    if not record or record.owner == resource.metadata.owner or not record.revisions:
        store.forget()
    env.publisher.retire_networks()
    if not (store.exists() or set(control_plane.claimants(store.name)) - {resource.metadata.owner}):
        env.replicas.follow(store.name, None, env.cancel)


def _hand_over(resource: TritonModel, record: Record, store: ModelStore, control_plane: ControlPlane) -> bool:
    """Gives the model to a waiting claimant in the same namespace. Another tenant must not inherit the files."""
    for heir in control_plane.claimants(store.name):
        if heir != record.owner and heir.startswith(f"{resource.metadata.namespace}/"):
            interim_config.remove(store)
            store.write(replace(record, owner=heir, failure=None))
            return True
    return False
