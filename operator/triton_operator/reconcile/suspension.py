"""Leaves a model in a verified state when its resource is suspended or invalid, and so gets no passes."""

from triton_operator.api.resource import TritonModel
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.ownership import owns, rival


def withdraw_unverified(resource: TritonModel, env: Environment) -> None:
    """Undoes an unfinished update. A server that restarts would load it, and nobody would take it back."""
    store, volume = env.store, env.runtime.volume
    try:
        if not store.staging.exists():
            return
        volume.open()
        with volume.exclusive(store.name, env.cancel):
            record = store.read()
            if record and record.current and record.rollout and owns(resource, record):
                env.publisher.withdraw(record)
            if not rival(resource, record, env.control_plane):
                store.prepared.unlink(missing_ok=True)
                env.end_trials()
    except OSError as error:
        raise volume.explain(error) from None
