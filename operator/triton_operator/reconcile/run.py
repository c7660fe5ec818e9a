"""One pass over one model.

A pass observes, plans, and carries the decision out. The decisions that `_put_in_order` takes are followed by another
observation, and every other decision ends the pass. However it ends, the pass then loads the published version on any
replica that lacks it, and returns an Outcome, from which status.py derives the status.
"""

import time
from dataclasses import replace

from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import check_model_name
from triton_operator.errors import ModelError
from triton_operator.reconcile import actions, approval, ownership, refusals, served
from triton_operator.reconcile.alias_rollback import with_alias_rollback
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.evaluating import evaluate_published
from triton_operator.reconcile.observe import Observation, observe
from triton_operator.reconcile.outcome import Outcome
from triton_operator.reconcile.plan import (
    AwaitApproval,
    Decision,
    DropCandidate,
    Evaluate,
    ProveAgain,
    Refuse,
    Release,
    RestorePublished,
    Update,
    UpToDate,
    Wait,
    plan,
)
from triton_operator.reconcile.recovery import recover_lost_model
from triton_operator.reconcile.reproof import prove_again
from triton_operator.reconcile.rolling_out import RollingOut
from triton_operator.reconcile.update import release, update
from triton_operator.rollout.ensembles import ensembles_above
from triton_operator.rollout.volume_pass import Repair, Resume, Withdraw


def run_pass(resource: TritonModel, env: Environment) -> Outcome:
    """Runs a pass under the model's lock. A ModelError or an OSError is not raised, but put in the outcome."""
    try:
        check_model_name(resource.model_name)
        # A rival may hold the lock for a long download, so this is decided without it.
        if rival := ownership.rival(resource, env.store.read(), env.control_plane):
            decision = _plan(resource, env, Observation(rival=rival), time.monotonic())
            assert isinstance(decision, Refuse)
            raise decision.error
        with env.runtime.volume.exclusive(resource.model_name, env.cancel):
            outcome = reconcile(resource, env)
            env.cancel.check()
            actions.wrap_up(resource, env, outcome)
            outcome = served.check_served(resource, env, outcome, load=outcome.safe_to_load)
            served.announce_incidents(resource, env, outcome)
    except (ModelError, OSError) as error:
        outcome = replace(
            actions.failed(resource, env, None, error), replicas=served.none_loaded(resource, env)
        )
    # An ensemble may be what holds this model's change up or had it refused, so a change to it must wake this model.
    above = ensembles_above(env.runtime.volume, resource.model_name) if outcome.error else []
    return replace(outcome, finished=True, depends_on=outcome.depends_on | set(above))


def reconcile(resource: TritonModel, env: Environment) -> Outcome:
    """Observes, plans and acts until a decision ends the pass."""
    seen = None
    try:
        env.runtime.volume.open()
        recover_lost_model(resource, env)
        actions.store_for_replicas(resource, env)
        while True:
            wanted, seen, decision = _observe_and_plan(resource, env, seen)
            outcome = _carry_out(wanted, env, seen, decision)
            # Once an alias's rollback is done, the spec applies again, as it does when spec.rollbackTo is removed.
            if outcome and not (
                wanted is not resource and isinstance(decision, Update) and outcome.up_to_date
            ):
                return outcome
    except (ModelError, OSError) as caught:
        return actions.failed(resource, env, seen, caught)


def _put_in_order(resource: TritonModel, env: Environment, seen: Observation, decision: Decision) -> None:
    """Acts on a decision that must come before any new change."""
    match decision:
        case Repair():
            actions.repair(resource, env, seen, decision)
        case RestorePublished():
            approval.restore_published(env, seen)
        case Resume(record=record):
            RollingOut(resource, env, seen, record).resume()
        case Withdraw(record=record):
            actions.withdraw(env, record)
        case DropCandidate():
            actions.drop_candidate(env)


def _carry_out(
    resource: TritonModel, env: Environment, seen: Observation, decision: Decision
) -> Outcome | None:
    """Acts on a decision. Returns the outcome if that ends the pass."""
    match decision:
        case AwaitApproval():
            return approval.keep_waiting(resource, env, seen)
        case Release():
            return release(resource, env, seen)
        case Evaluate():
            return evaluate_published(resource, env, seen)
        case Update(unsettled_seconds=seconds):
            ownership.refuse_foreign_adoption(resource, env)
            return update(resource, env, seen, seconds)
        case ProveAgain():
            return prove_again(resource, env, seen)
        case UpToDate():
            return actions.tidy_up(resource, env, seen)
        case Wait(seconds=seconds) if seconds:
            return actions.await_upload(resource, env, seen, seconds)
        case Wait(error=error) | Refuse(error=error):
            if seen.refusal_applies and seen.listing:
                refusals.mark_superseded(env, False)
            return replace(actions.outcome_of(resource, seen), error=error)
    _put_in_order(resource, env, seen, decision)
    return None


def _observe_and_plan(
    resource: TritonModel, env: Environment, earlier: Observation | None
) -> tuple[TritonModel, Observation, Decision]:
    """Returns the resource as this step is to treat it, what was observed, and the decision."""
    started = time.monotonic()
    with served.kept_loaded(resource, env, earlier):  # a listing can be slow
        seen = observe(resource, env, earlier)
    wanted = with_alias_rollback(resource, seen.record, seen.listing)
    return wanted, seen, _plan(wanted, env, seen, started)


def _plan(resource: TritonModel, env: Environment, seen: Observation, started: float) -> Decision:
    """Decides, and logs the observation that began at `started` and the decision."""
    observed = time.monotonic()
    decision = plan(resource, seen, observed)
    name, idle = type(decision).__name__, _is_old_news(resource, decision)
    env.log.write("observe", _describe(seen), observed - started, idle=idle)
    env.log.write("plan", f"{name}: {decision.why}", time.monotonic() - observed, idle=idle, decision=name)
    return decision


def _is_old_news(resource: TritonModel, decision: Decision) -> bool:
    """Says whether a decision does no work, for a reason that the status already gives."""
    if isinstance(decision, Wait | Refuse) and decision.error:
        ready = resource.status.condition("Ready")
        return ready is not None and ready.reason == decision.error.reason
    return isinstance(decision, UpToDate | AwaitApproval)


def _describe(seen: Observation) -> str:
    if seen.rival:
        return f"the name belongs to {seen.rival}"
    current = seen.record.current if seen.record else None
    volume = f"version {current.number} is published" if current else "nothing is published"
    if seen.listing:
        return f"{volume}; the source has {len(seen.listing.files)} file(s), {seen.listing.size} bytes"
    return f"{volume}; the source gave {seen.source_error.reason}" if seen.source_error else volume
