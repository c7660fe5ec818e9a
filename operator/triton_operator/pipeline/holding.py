"""Leaves a model in a verified state when its resource stops being reconciled."""

from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.pipeline.context import Runtime, Surroundings
from triton_operator.pipeline.ownership import owns
from triton_operator.pipeline.rollout import Publisher


def hold(resource: TritonModel, runtime: Runtime, surroundings: Surroundings, cancel: Cancellation) -> None:
    """A server that restarts would load an unverified update, and nobody would withdraw it."""
    store = runtime.volume.store(resource.model_name)
    try:
        if not store.staging.exists():
            return
        runtime.volume.open()
        with runtime.volume.exclusive(store.name, cancel):
            record = store.read()
            if record and record.current and record.rollout and owns(resource, record):
                Publisher(store, runtime, surroundings, (), cancel).withdraw(record)
    except OSError as error:
        raise runtime.volume.explain(error) from None
