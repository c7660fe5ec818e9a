"""Turns an outcome into a status. The same outcome gives the same status, which then needs no write."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import Format
from triton_operator.api.status import (
    CandidateStatus,
    Condition,
    ConversionStatus,
    EvaluationStatus,
    HistoryEntry,
    HistorySource,
    MetricStatus,
    Progress,
    Servers,
    SignatureStatus,
    SignerStatus,
    Status,
    TensorStatus,
)
from triton_operator.api.text_models import TOKEN_COUNT
from triton_operator.errors import ModelError, Reason, StallingError, shortened
from triton_operator.modelconfig import TensorSignature, lenient_parse, signature_of
from triton_operator.reconcile import deadline
from triton_operator.reconcile.example_request import example_request
from triton_operator.reconcile.outcome import Activity, AwaitingApproval, Outcome
from triton_operator.reconcile.trust import why_untrusted
from triton_operator.replicas.count import ReplicaCount
from triton_operator.repository import candidates, history
from triton_operator.repository.evaluation_report import EvaluationReport, Figure
from triton_operator.repository.record import Record, Revision

DIGEST_PREFIX = "sha256:"
MAX_MESSAGE = 4000
_NOT_SERVED = "NotServed"
_UNSIGNED = "The signature ignores these files, so they were left out"
_UNPROVED = "An earlier release converted this version, which has not passed this release's proof."


class _State(NamedTuple):
    """A condition without its type, generation and time."""

    holds: bool
    reason: str
    message: str = ""


def _because(holds: bool, error: ModelError) -> _State:
    return _State(holds, error.reason, error.message)


def summarise(resource: TritonModel, outcome: Outcome) -> Status:
    previous, replicas, activity = resource.status, outcome.replicas, outcome.activity
    states = _states(outcome, resource.spec.rollback_to)
    since = _apply_deadline(resource, states, activity)
    conditions = [_condition(resource, kind, state) for kind, state in states.items()]
    reads_source = resource.spec.source and not resource.spec.rollback_to
    if not outcome.source_seen and reads_source and (source := previous.condition("SourceAvailable")):
        conditions.append(source)
    progress = activity.progress if activity else None
    return Status(
        observed_generation=resource.metadata.generation,
        deployed=outcome.deployed,
        model_name=resource.model_name,
        servers=_servers(replicas) if replicas else None,
        retrying_since=since,
        progress=Progress(bytes_done=progress[0], bytes_total=progress[1]) if progress else None,
        last_handled_reconcile_at=(outcome.finished and resource.metadata.requested_at)
        or previous.last_handled_reconcile_at,
        conditions=conditions,
        url=_url(outcome, resource.model_name) if outcome.published else None,
        example_request=outcome.published
        and example_request(
            resource.model_name, outcome.published.config, outcome.published.example, outcome.service_url
        ),
        evaluation=_evaluation(outcome.record.evaluation)
        if outcome.record and outcome.record.evaluation
        else None,
        candidate=_candidate(outcome, outcome.awaiting) if outcome.awaiting else None,
        source_revision=history.source_revision(outcome.record) if outcome.published else None,
        history=_history(outcome.record, resource),
        # With nothing on the volume, the last version, digests and packages keep the numbering and allow a recovery.
        **(
            _content(outcome.published)
            if outcome.published
            else previous.model_dump(include={"version", "digest", "revision_digest", "packages"})
        ),
    )


def with_serving(resource: TritonModel, outcome: Outcome) -> TritonModel:
    """Updates what the status says of the volume and the replicas, for a resource that gets no passes.

    If the model was Ready and is no longer served, Ready turns false with the reason NotServed, until it is again.
    """
    states, ready = _serving_states(outcome), resource.status.condition("Ready")
    if ready and (ready.status == "True" or ready.reason == _NOT_SERVED):
        failing = next((state for state in states.values() if not state.holds), None)
        if failing:
            states["Ready"] = _State(
                False, _NOT_SERVED, f"{failing.message} The operator has left the model as it is."
            )
        elif ready.status != "True":
            states["Ready"] = _succeeded(outcome, resource.spec.rollback_to)
    conditions = {each.type: each for each in resource.status.conditions}
    for kind, state in states.items():
        # The condition is still about the generation that was last reconciled.
        generation = (
            {"observed_generation": conditions[kind].observed_generation} if kind in conditions else {}
        )
        conditions[kind] = _condition(resource, kind, state).model_copy(update=generation)
    update = {
        "conditions": list(conditions.values()),
        "deployed": outcome.deployed,
        "servers": _servers(outcome.replicas) if outcome.replicas else None,
    }
    return resource.model_copy(update={"status": resource.status.model_copy(update=update)})


def suspended(resource: TritonModel) -> Status:
    """Returns a suspended resource's status. Its conditions stay, with the generation that they were about."""
    previous, ready = resource.status, resource.status.condition("Ready")
    conditions = [condition for condition in previous.conditions if condition.type != "Reconciling"]
    if not (previous.holds("Ready") or previous.holds("Stalled") or (ready and ready.reason == _NOT_SERVED)):
        conditions = [
            _condition(resource, "Ready", _State(False, "Suspended", "spec.suspend is true.")),
            *(each for each in conditions if each.type != "Ready"),
        ]
    return _with_conditions(resource, conditions, None)


def blocked(resource: TritonModel, error: ModelError) -> Status:
    """Returns the status for a pass that could not begin or a deletion that must wait. Other fields are kept."""
    kind = "Stalled" if isinstance(error, StallingError) else "Reconciling"
    states = {"Ready": _because(False, error), kind: _because(True, error)}
    since = _apply_deadline(resource, states, None)
    conditions = [
        *(_condition(resource, kind, state) for kind, state in states.items()),
        *(old for old in resource.status.conditions if old.type not in ("Ready", "Stalled", "Reconciling")),
    ]
    return _with_conditions(resource, conditions, since)


def _with_conditions(resource: TritonModel, conditions: list[Condition], since: str | None) -> Status:
    """Returns the resource's status with new conditions and no progress. `since` is when its failures began."""
    return resource.status.model_copy(
        update={
            "observed_generation": resource.metadata.generation,
            "conditions": conditions,
            "progress": None,
            "retrying_since": since,
        }
    )


def _apply_deadline(
    resource: TritonModel, states: dict[str, _State], activity: Activity | None
) -> str | None:
    """Turns Reconciling into Stalled once it has failed for too long. Gives the time at which the failures began."""
    if "Reconciling" not in states or states["Ready"].holds:
        return None
    since = deadline.started(resource) or (None if activity else _now())
    stalled = resource.status.condition("Stalled")
    if not since or deadline.seconds_left(resource, since) > 0:
        return since
    if not activity:
        _, reason, cause = states.pop("Reconciling")
        message = (
            f"Not ready after {resource.spec.progress_deadline} of retries, which go on. {reason}: {cause}"
        )
        states["Stalled"] = _State(True, deadline.EXCEEDED, message)
    elif stalled and not activity.progress:  # another try is no progress yet, but arriving bytes are
        del states["Reconciling"]
        states["Stalled"] = _State(True, stalled.reason, stalled.message)
    return since


def _servers(replicas: ReplicaCount) -> Servers:
    return Servers(
        loaded=replicas.loaded,
        total=replicas.total,
        waiting=replicas.waiting or None,
        devices=list(replicas.devices) or None,
        message=replicas.message and shortened(replicas.message, MAX_MESSAGE),
    )


def _url(outcome: Outcome, model: str | None) -> str | None:
    return f"{outcome.service_url}/v2/models/{model}/infer" if outcome.service_url and model else None


def _candidate(outcome: Outcome, awaiting: AwaitingApproval) -> CandidateStatus:
    name = awaiting.preview
    return CandidateStatus(id=awaiting.id, version=awaiting.version, model_name=name, url=_url(outcome, name))


def _evaluation(report: EvaluationReport) -> EvaluationStatus:
    return EvaluationStatus(
        version=report.version,
        served_version=report.served_version,
        rows=report.rows,
        passed=report.passed,
        message=report.problem and shortened(report.problem, MAX_MESSAGE),
        metrics=_metrics(report.figures),
    )


def _metrics(figures: tuple[Figure, ...]) -> list[MetricStatus] | None:
    def rounded(value: float | None) -> float | None:
        return value and float(f"{value:.8g}")

    return [
        MetricStatus(
            metric=each.metric,
            ensemble=each.ensemble,
            value=rounded(each.value),
            served=rounded(each.served),
            missed=each.missed,
        )
        for each in figures
    ] or None


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _states(outcome: Outcome, rollback_to: int | None) -> dict[str, _State]:
    replicas, problem, activity = outcome.replicas, outcome.problem, outcome.activity
    version = _subject(outcome)
    loaded = replicas is None or replicas.served
    ready = outcome.up_to_date and outcome.deployed and loaded and not outcome.error

    states = {"AwaitingApproval": _awaiting(outcome.awaiting)} if outcome.awaiting else {}
    # Only an approval can make a first version Ready, so the operator has nothing to retry or to give up on.
    only_waits = outcome.awaiting and not outcome.published
    if ready:
        states["Ready"] = _succeeded(outcome, rollback_to)
    elif only_waits:
        states["Ready"] = states["AwaitingApproval"]._replace(holds=False, reason="AwaitingApproval")
    elif activity:
        states["Ready"] = _State(False, activity.reason, activity.message)
    elif problem:
        states["Ready"] = _because(False, problem)
    else:
        states["Ready"] = _State(False, "Progressing", f"{version} is not ready yet.")

    if activity:
        states["Reconciling"] = _State(True, activity.reason, activity.message)
    elif isinstance(problem, StallingError):
        states["Stalled"] = _because(True, problem)
    elif not (ready or only_waits):
        states["Reconciling"] = states["Ready"]._replace(holds=True)

    states |= _serving_states(outcome)
    if outcome.source_error:
        states["SourceAvailable"] = _because(False, outcome.source_error)
    elif outcome.source_seen:
        states["SourceAvailable"] = _State(True, "Listed")
    return states | _verified(outcome)


def _verified(outcome: Outcome) -> dict[str, _State]:
    """Returns the condition Verified, which shows a withdrawn key even while Ready reports another problem."""
    published = outcome.published
    if not (published and outcome.trust):
        return {}
    if why := why_untrusted(published, outcome.trust, _subject(outcome)):
        return {"Verified": _State(False, Reason.SIGNATURE_INVALID, why)}
    signer = published.versions[published.number].signer
    return {"Verified": _State(True, "Signed", f"{signer.key} signed the source.")} if signer else {}


def _awaiting(candidate: AwaitingApproval) -> _State:
    message = f"Version {candidate.version} has passed every check. To publish it, set spec.approved to {candidate.id}."
    if candidate.preview_problem:
        message += f" Not every replica serves it as {candidate.preview} yet: {candidate.preview_problem}"
    return _State(True, "Proven", message)


def _subject(outcome: Outcome) -> str:
    return f"Version {outcome.published.number}" if outcome.published else "The model"


def _succeeded(outcome: Outcome, rollback_to: int | None) -> _State:
    pinned = f" It is revision {rollback_to}, until spec.rollbackTo is removed." if rollback_to else ""
    return _State(
        True, "Succeeded", f"{_subject(outcome)} is {'served' if outcome.replicas else 'deployed'}.{pinned}"
    )


def _serving_states(outcome: Outcome) -> dict[str, _State]:
    """Returns the conditions Deployed and, if a Triton is configured, Loaded."""
    version, replicas = _subject(outcome), outcome.replicas
    states = {
        "Deployed": _State(True, "ArtifactsPresent")
        if outcome.deployed
        else _State(False, "ArtifactsMissing", f"{version} is absent or incomplete.")
    }
    if replicas and replicas.problem:
        states["Loaded"] = _because(False, replicas.problem)
    elif replicas and replicas.served:
        states["Loaded"] = _State(True, "Served")
    elif replicas:
        message = f"{version} is served by {replicas.loaded} of {replicas.total} replicas."
        states["Loaded"] = _State(False, _NOT_SERVED, message)
    return states


def _condition(resource: TritonModel, kind: str, state: _State) -> Condition:
    old = resource.status.condition(kind)
    unchanged = old and old.status == str(state.holds) and old.last_transition_time
    return Condition(
        type=kind,
        status="True" if state.holds else "False",
        reason=str(state.reason),
        message=shortened(state.message, MAX_MESSAGE),
        observed_generation=resource.metadata.generation,
        last_transition_time=unchanged or _now(),
    )


def _history(record: Record | None, resource: TritonModel) -> list[HistoryEntry] | None:
    previous, spec = resource.status, resource.spec
    if not (record and record.history):  # with nothing on the volume, the last entries keep the numbering
        return _as_lost(previous.history or []) or None
    # Until a wiped model is published again, only these entries tell what it was.
    lost = [] if history.published_entries(record) else _as_lost(previous.last_published())
    restorable = history.restorable_entries(record)
    # After a wipe, the served revision's ID spares it the evaluation and the approval. So its entry must have that ID,
    # also if an earlier release wrote the entry, or if an edit that gave clients nothing new has added none.
    needs_ids = bool(spec.evaluation) or spec.approval == "Manual"
    served = history.published_entries(record)[-1:] if needs_ids else []
    served_id = candidates.id_of(record.current) if served and record.current else None
    return [
        HistoryEntry(
            revision=entry.number,
            version=entry.version,
            digest=entry.digest and DIGEST_PREFIX + entry.digest,
            source=HistorySource(uri=entry.uri, revision=entry.source_revision) if entry.uri else None,
            time=entry.time,
            result=entry.result,
            reason=entry.reason,
            restorable=entry in restorable,
            id=served_id if entry in served else entry.id if needs_ids else None,
            metrics=_metrics(entry.figures),
        )
        for entry in reversed(record.history)
    ] + lost


def _as_lost(entries: list[HistoryEntry]) -> list[HistoryEntry]:
    return [entry.model_copy(update={"restorable": False}) for entry in entries]


def _content(revision: Revision) -> dict[str, Any]:
    def tensors(signatures: tuple[TensorSignature, ...]) -> list[TensorStatus]:
        return [
            TensorStatus(
                name=each.name,
                data_type=each.api_type,
                shape=list(each.shape),
                optional=each.optional or None,
            )
            for each in signatures
        ]

    version = revision.versions[revision.number]
    signature = signature_of(lenient_parse(revision.config))
    # A text model sends its count of tokens only to a request with a parameter for that.
    outputs = tuple(
        each for each in signature.outputs if (revision.format, each.name) != (Format.TEXT, TOKEN_COUNT)
    )
    conversion = revision.conversion
    unproved = conversion and conversion.needs_proof and _UNPROVED
    signer = version.signer
    unsigned = signer and signer.left_out and f"{_UNSIGNED}: {', '.join(signer.left_out)}."
    return {
        "conversion": conversion
        and ConversionStatus(
            task=conversion.task,
            largest_difference=float(f"{conversion.difference:.2g}"),
            precision="FP16" if conversion.in_fp16 else None,
            preprocessing=conversion.preprocessing,
        ),
        "packages": list(version.packages.pins) if version.packages else None,
        "format": revision.format,
        "version": revision.number,
        "versions": sorted(revision.versions),
        "digest": DIGEST_PREFIX + version.digest,
        "revision_digest": DIGEST_PREFIX + revision.identity,
        "source_digest": revision.source_digest,
        "signed_by": signer and SignerStatus(key=signer.key, fingerprint=signer.fingerprint),
        "size_bytes": sum(entry.size for entry in (*version.files.values(), *revision.shared.values())),
        "signature": SignatureStatus(
            inputs=tensors(signature.inputs),
            outputs=tensors(outputs),
            max_batch_size=signature.max_batch_size,
        ),
        "notes": [*revision.notes, *filter(None, [revision.trial, unproved, unsigned or None])] or None,
    }
