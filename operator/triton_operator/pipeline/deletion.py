"""Removes a model, hands it to a waiting claimant, or lets go of it."""

import shutil
from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.errors import StallingError
from triton_operator.pipeline import ownership
from triton_operator.pipeline.context import Runtime, Surroundings
from triton_operator.pipeline.ensembles import protect_ensembles
from triton_operator.pipeline.rollout import Publisher
from triton_operator.repository.record import Record
from triton_operator.repository.store import ModelStore


def finalize(
    resource: TritonModel, runtime: Runtime, surroundings: Surroundings, cancel: Cancellation
) -> None:
    """Returns once the resource may go. A ModelError says why it cannot yet."""
    name, retain = resource.model_name, resource.spec.deletion_policy == "Retain"
    store = runtime.volume.store(name)
    try:
        ownership.check_name(name)
    except StallingError:
        return
    try:
        try:
            record = store.read()
        except StallingError:
            if retain:
                return
            raise
        # Before the volume is opened, so that a resource that never got onto it can go while it is unusable.
        if ownership.rival(resource, record, surroundings) or not (record or store.staging.exists()):
            return
        runtime.volume.open()
        with runtime.volume.exclusive(name, cancel):
            record = store.read()
            if ownership.rival(resource, record, surroundings):
                return
            runtime.executor.release(store)
            runtime.settling.forget(name)
            if record and ownership.owns(resource, record):
                if record.rollout and (retain or record.current):
                    record = Publisher(store, runtime, surroundings, (), cancel).withdraw(record)
                if not retain and _hand_over(resource, record, store, surroundings):
                    return
                if not retain:
                    protect_ensembles(runtime.volume, surroundings, name, None)
                    _remove(record, store, runtime)
            store.discard(store.staging)
            if record and (record.owner == resource.metadata.owner or not record.revisions):
                store.forget()
    except OSError as error:
        raise runtime.volume.explain(error) from None


def _hand_over(resource: TritonModel, record: Record, store: ModelStore, surroundings: Surroundings) -> bool:
    """Only within a namespace: another tenant must not inherit the files."""
    for heir in surroundings.claimants(store.name):
        if heir != record.owner and heir.startswith(f"{resource.metadata.namespace}/"):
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
        store.take_down(destination, placeholder=bool(fleet and fleet.polls()))
        if fleet:
            fleet.await_unloaded(store.name)
        if not foreign:
            shutil.rmtree(destination, ignore_errors=True)
        for name in ours if foreign else ():
            if (destination / name).is_dir():
                store.discard(destination / name)
            else:
                (destination / name).unlink(missing_ok=True)
