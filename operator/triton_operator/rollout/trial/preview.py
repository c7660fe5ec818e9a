"""Serves a candidate that waits for approval under its trial's name, on every replica of one volume."""

from dataclasses import replace

from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, StallingError
from triton_operator.repository import network_folders
from triton_operator.repository.record import Revision
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.attempts import Attempts, KillsServer
from triton_operator.rollout.leftovers import end_trials, retire_networks
from triton_operator.rollout.trial.loader import TrialLoader
from triton_operator.rollout.trial.names import unique_name
from triton_operator.rollout.trial_plan import plan_trial
from triton_operator.triton.errors import Unreachable, pending
from triton_operator.triton.fleet import Fleet


def load_preview(
    store: ModelStore, fleet: Fleet, old: Revision | None, target: Revision, cancel: Cancellation
) -> list[ModelError]:
    """Loads the newest version of `target` on each replica that lacks it. Returns the errors of those that fail.

    Raises if a server dies of the load, so that the candidate does not go on to the other servers.
    """
    plan = plan_trial(old, target, frozenset())
    # A directory that is yet to be adopted has no record, so `old` does not tell what stays in it.
    in_place = frozenset(entry for entry in plan.staged if not (store.staged / entry).exists())
    plan = replace(plan, staged=plan.staged - in_place, live=plan.live | in_place)
    loader = TrialLoader(store, fleet, target, plan, cancel)
    # Whoever asks a candidate must never reach its successor under the same name.
    name = unique_name(store.name, target, target.number)
    attempts, problems = Attempts(store, target), list[ModelError]()
    attempts.require_recovery(fleet)
    end_trials(store, fleet, keep=frozenset([name]))
    retire_networks(store, fleet, keep=network_folders.needed_by(store.name, target))
    for replica in sorted(fleet.replicas, key=lambda each: each.url != attempts.suspect):
        try:
            if not replica.ready_versions(name):
                loader.create_folder(replica, name, target.number)
                with attempts.watching(name, replica, outlasts_call=True) as attempt:
                    loader.load_version(replica, name, target.number, attempt, cold=False)
        except Unreachable as error:
            problems += [pending(replica.explain(error))] if replica.takes_traffic else []
        except KillsServer:
            raise
        except StallingError as error:
            problems.append(error)
    return problems
