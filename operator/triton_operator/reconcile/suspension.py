"""What is done in place of a pass, for a resource that is suspended or whose spec is invalid."""

from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import is_model_name
from triton_operator.reconcile import actions, served
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.outcome import Outcome
from triton_operator.reconcile.ownership import owns, rival
from triton_operator.reconcile.recovery import recover_lost_model
from triton_operator.repository.survey import compare


def hold(resource: TritonModel, env: Environment) -> Outcome | None:
    """Leaves the model at its published revision, and finds out whether replicas serve that.

    A process that has died is restarted, unless the model's files were altered. Nothing else is loaded.
    An unfinished change is withdrawn, because no pass would verify it, and a server that restarts would load it.
    A candidate that waits for approval goes on waiting.
    Returns None if the model is not this resource's.
    """
    store, volume = env.store, env.runtime.volume
    try:
        if not is_model_name(store.name) or rival(resource, store.read(), env.control_plane):
            return None
        if not (store.staging.exists() or store.read() or resource.status.version):
            return None
        volume.open()
        with volume.exclusive(store.name, env.cancel):
            recover_lost_model(resource, env)
            record = store.read()
            if record and record.current and record.rollout and owns(resource, record):
                env.publisher.withdraw(record)
            if not (record and record.candidate and record.candidate.hold):
                actions.drop_candidate(env)
            outcome = served.check_served(resource, env, Outcome(), load=False)
            if (published := outcome.published) and outcome.replicas and outcome.replicas.incidents:
                if not compare(store.live, published, rehash=False, cancel=env.cancel)[1]:
                    env.replicas.restart_dead(store, published, env.cancel)
                outcome = served.check_served(resource, env, Outcome(), load=False)
            served.announce_incidents(resource, env, outcome)
            return outcome
    except OSError as error:
        raise volume.explain(error) from None
