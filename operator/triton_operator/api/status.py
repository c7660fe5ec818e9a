"""The status of a TritonModel: what the operator reports about it."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from triton_operator.api.base import ApiModel
from triton_operator.api.evaluation import Metric
from triton_operator.api.spec import Format, ModelTask

_BRIEF_WHILE_TRUE = ("Deployed", "Loaded", "SourceAvailable")


class StatusModel(ApiModel):
    # A newer release may have written fields that this one lacks.
    model_config = ConfigDict(extra="ignore")


class Condition(StatusModel):
    type: str
    """AwaitingApproval, Deployed, Loaded, Ready, Reconciling, Stalled, SourceAvailable or Verified."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str = ""
    """Why, in one word."""
    message: str = ""
    """What went wrong, why, and how to fix it; or what is being done. Absent where the reason says it all."""
    observed_generation: int | None = None
    """The generation that this condition is about. A true Deployed, Loaded or SourceAvailable has none if it is the status's own."""  # noqa: E501
    last_transition_time: str | None = Field(default=None, json_schema_extra={"format": "date-time"})
    """When its status last changed."""

    @model_serializer(mode="wrap")
    def _without_empty_text(self, serialize: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {name: value for name, value in serialize(self).items() if value != ""}


class TensorStatus(StatusModel):
    name: str
    """The name that clients use."""
    data_type: str
    """The data type, as a request spells it: BYTES for text."""
    shape: list[int]
    """The whole shape; -1 is any size."""
    optional: bool | None = None
    """True for an input that a request may leave out."""


class SignatureStatus(StatusModel):
    inputs: list[TensorStatus]
    """The tensors of a request."""
    outputs: list[TensorStatus]
    """The tensors of an answer."""
    max_batch_size: int
    """The most rows in a request; 0 if Triton does not batch."""


class ConversionStatus(StatusModel):
    task: ModelTask
    """What the model is served for."""
    largest_difference: float
    """The largest difference that was found between the answers of the original and of the converted model."""
    precision: Literal["FP16"] | None = None
    """Present if the model was converted to compute in FP16."""
    preprocessing: str | None = None
    """What a client must do to an image that it sends as pixel_values."""


class Servers(StatusModel):
    loaded: int
    """Replicas that serve the version."""
    total: int
    """Known replicas."""
    waiting: int | None = None
    """Known replicas whose pods take no traffic. They do not count against Ready."""
    devices: list[str] | None = None
    """Where those replicas that serve the version run it: CPU, GPU, or ChosenByModel for KIND_MODEL. An ensemble has its members' devices."""  # noqa: E501
    message: str | None = None
    """Why a pod takes no traffic, and any kill for memory or death of the model's process in the last hour."""


class Progress(StatusModel):
    bytes_done: int
    """Bytes downloaded so far."""
    bytes_total: int
    """Bytes in the source."""


class MetricStatus(StatusModel):
    metric: Metric
    """What was measured."""
    ensemble: str | None = None
    """The ensemble that was measured with the change as its member. Absent for the model's own metrics."""
    value: float | None = None
    """The value for the evaluated version. Absent for Agreement if nothing was served."""
    served: float | None = None
    """The value for the version that was served at the time."""
    missed: str | None = None
    """The bounds that the value misses. Absent if it meets them all."""


class EvaluationStatus(StatusModel):
    version: int
    """The number of the evaluated version, or the number that it would have had."""
    served_version: int | None = None
    """The version that it was compared with."""
    rows: int | None = None
    """The number of rows in the data."""
    passed: bool
    """Whether every bound was met."""
    message: str | None = None
    """Why the metrics could not be computed."""
    metrics: list[MetricStatus] | None = None
    """Each required metric."""


class CandidateStatus(StatusModel):
    id: str
    """The value for spec.approved. It depends only on the model's files and the spec."""
    version: int
    """The version that an approval would publish."""
    model_name: str | None = None
    """The name under which the replicas serve the candidate meanwhile. Absent if it had no trial."""
    url: str | None = None
    """Where to send requests to the candidate. Absent unless Triton's Service is known."""


class HistorySource(StatusModel):
    uri: str
    """The source's URI at the time."""
    revision: str | None = None
    """What the source held: a commit, a manifest's digest, an object's version or ETag, or a digest of a prefix's listing."""  # noqa: E501


class SignerStatus(StatusModel):
    key: str
    """The name that the public key had in its Secret or folder."""
    fingerprint: str
    """The SHA-256 of the public key, in PEM as openssl writes it."""


class HistoryEntry(StatusModel):
    revision: int
    """The number of this change. spec.rollbackTo takes this number."""
    version: int | None = None
    """The version that the change published."""
    digest: str | None = None
    """Identifies the content, if the change got as far as being checked."""
    source: HistorySource | None = None
    """Where the content came from."""
    time: str | None = Field(default=None, json_schema_extra={"format": "date-time"})
    """When the change ended."""
    result: Literal["Published", "Restored", "Refused"]
    """How the change ended. Restored means that spec.rollbackTo brought it back."""
    reason: str | None = None
    """Why the change was refused, in one word."""
    restorable: bool
    """Whether spec.rollbackTo can bring this revision back."""
    id: str | None = None
    """Identifies the files and the spec, as status.candidate.id does. Present only with spec.evaluation or approval: Manual."""  # noqa: E501
    metrics: list[MetricStatus] | None = None
    """What the change's evaluation measured."""


def _is_brief(condition: object) -> bool:
    return (
        isinstance(condition, dict)
        and condition.get("type") in _BRIEF_WHILE_TRUE
        and condition.get("status") == "True"
    )


class Status(StatusModel):
    observed_generation: int = -1
    """The generation that this status is about; -1 before the first pass."""
    deployed: bool | None = None
    """Whether the version's folder, its config and every artifact exist on the volume."""
    model_name: str | None = None
    """The name in Triton."""
    format: Format | None = None
    """The format of the published version."""
    version: int | None = None
    """The published version, which unversioned requests reach."""
    versions: list[int] | None = None
    """Every version in the repository."""
    digest: str | None = None
    """Identifies the published version's content."""
    revision_digest: str | None = None
    """Identifies the config and the files of all versions. After a wipe, only such a copy is taken from a mirror."""
    source_revision: str | None = None
    """The commit, digest, version or ETag that the published version was pulled from. For models:/, the version in the registry."""  # noqa: E501
    source_digest: str | None = None
    """Identifies the source's files that the published version was made from. As source.digest, it pins them."""
    signed_by: SignerStatus | None = None
    """The key that signed the published version's source. The condition Verified says whether it is still trusted."""
    size_bytes: int | None = None
    """The size of the published version and the files beside it."""
    signature: SignatureStatus | None = None
    """The tensors in the published config."""
    conversion: ConversionStatus | None = None
    """Present if the published version was converted from what the source holds."""
    packages: list[str] | None = None
    """The packages of the published version, each as NAME==VERSION."""
    evaluation: EvaluationStatus | None = None
    """The last evaluation: of a change, or of the published version after an edit of spec.evaluation or its data."""
    candidate: CandidateStatus | None = None
    """The change that has passed every check, and waits for spec.approved."""
    notes: list[str] | None = None
    """What inspection and the trial concluded, and why."""
    url: str | None = None
    """Where clients send requests. Absent unless Triton's Service is known."""
    example_request: str | None = None
    """A curl command that asks the model. Outside the cluster, set TRITON_URL first. Absent if the inputs are unknown."""  # noqa: E501
    history: list[HistoryEntry] | None = None
    """The last ten changes, newest first, and any older change that can still be restored."""
    servers: Servers | None = None
    """How many Triton replicas serve the version. Absent if no Triton is configured."""
    progress: Progress | None = None
    """How far the download has got. Present only while the model is being pulled."""
    retrying_since: str | None = Field(default=None, json_schema_extra={"format": "date-time"})
    """When the failures that are being retried began. spec.progressDeadline counts from here."""
    last_handled_reconcile_at: str | None = None
    """The last value of the requestedAt annotation that was acted on."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The state of the model."""

    @model_serializer(mode="wrap")
    def _without_repeated_generations(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Shortens `kubectl describe`. For a condition without a generation, `kubectl wait` reads the status's."""
        status: dict[str, Any] = serialize(self)
        for each in status.get("conditions", ()):
            if _is_brief(each) and each.get("observedGeneration") == self.observed_generation:
                del each["observedGeneration"]
        return status

    @model_validator(mode="before")
    @classmethod
    def _with_every_generation(cls, status: Any) -> Any:
        """Gives back what the serializer left out, so that a condition which outlasts an edit keeps its generation."""
        if not (isinstance(status, dict) and "observedGeneration" in status and status.get("conditions")):
            return status
        own = {"observedGeneration": status["observedGeneration"]}
        return status | {
            "conditions": [own | each if _is_brief(each) else each for each in status["conditions"]]
        }

    def condition(self, kind: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == kind), None)

    def last_published(self) -> list[HistoryEntry]:
        """Returns the entry of the last published revision, and after a rollback, the earlier entries of its files."""
        entries = [each for each in self.history or () if each.result != "Refused"]
        if entries and entries[0].result == "Restored":
            return [each for each in entries if each.digest == entries[0].digest]
        return entries[:1]

    def holds(self, kind: str) -> bool:
        condition = self.condition(kind)
        return condition is not None and condition.status == "True"
