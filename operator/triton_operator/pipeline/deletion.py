"""Removes a model, hands it to a waiting claimant, or lets go of it."""

import shutil
from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.errors import StallingError
from triton_operator.pipeline import ownership
from triton_operator.pipeline.context import Runtime, Surroundings
from triton_operator.pipeline.ensembles import protect_ensembles
from triton_operator.pipeline.removal import taking_away
from triton_operator.pipeline.rollout import Publisher
from triton_operator.repository import fence
from triton_operator.repository.journal import WHOLE
from triton_operator.repository.record import CONFIG, Record
from triton_operator.repository.store import ModelStore


def finalize(
    resource: TritonModel, runtime: Runtime, surroundings: Surroundings, cancel: Cancellation
) -> None:
    """Returns once the resource may go. A ModelError says why it cannot yet."""
    store = runtime.volume.store(resource.model_name)
    try:
        if _left_traces(resource, store, surroundings):
            runtime.volume.open()
            with runtime.volume.exclusive(store.name, cancel):
                _let_go(resource, store, runtime, surroundings, cancel)
    except OSError as error:
        raise runtime.volume.explain(error) from None


def _retains(resource: TritonModel) -> bool:
    return resource.spec.deletion_policy == "Retain"


def _left_traces(resource: TritonModel, store: ModelStore, surroundings: Surroundings) -> bool:
    """Asked before the volume is opened, so that a resource that never got onto it can go while it is unusable."""
    try:
        ownership.check_name(store.name)
    except StallingError:
        return False
    try:
        record = store.read()
    except StallingError:
        if _retains(resource):
            return False
        raise
    return not ownership.rival(resource, record, surroundings) and bool(record or store.staging.exists())


def _let_go(
    resource: TritonModel,
    store: ModelStore,
    runtime: Runtime,
    surroundings: Surroundings,
    cancel: Cancellation,
) -> None:
    record = store.read()
    if ownership.rival(resource, record, surroundings):
        return
    runtime.executor.release(store)
    runtime.settling.forget(store.name)
    if record and ownership.owns(resource, record):
        if record.rollout and (_retains(resource) or record.current):
            record = Publisher(store, runtime, surroundings, (), cancel).withdraw(record)
        if _retains(resource):
            fence.lift(store)
        elif _hand_over(resource, record, store, surroundings):
            return
        else:
            protect_ensembles(runtime.volume, surroundings, store.name, None)
            _remove(record, store, runtime)
    store.discard(store.staging)
    if record and (record.owner == resource.metadata.owner or not record.revisions):
        store.forget()


def _hand_over(resource: TritonModel, record: Record, store: ModelStore, surroundings: Surroundings) -> bool:
    """Only within a namespace: another tenant must not inherit the files."""
    for heir in surroundings.claimants(store.name):
        if heir != record.owner and heir.startswith(f"{resource.metadata.namespace}/"):
            fence.lift(store)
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
        destination = store.new_shelf() if foreign else store.new_trash()
        # An adopted config may be the only copy, so no fence takes its place.
        with taking_away(store, fleet, WHOLE, may_fence=CONFIG in ours):
            store.take_down(destination, placeholder=bool(fleet and fleet.polls()))
        if fleet:
            fleet.await_unloaded(store.name, fleet.replicas)
        if not foreign:
            shutil.rmtree(destination, ignore_errors=True)
        for name in ours if foreign else ():
            if (destination / name).is_dir():
                store.discard(destination / name)
            else:
                (destination / name).unlink(missing_ok=True)
