"""The TritonModel as a whole: its names, metadata and annotations."""

from typing import Literal

from pydantic import ConfigDict, Field

from triton_operator.api.base import RESOURCE_NAME_PATTERN, ApiModel
from triton_operator.api.spec import Spec
from triton_operator.api.status import Status

GROUP = "triton-operator.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "TritonModel"
PLURAL = "tritonmodels"

FINALIZER = f"{GROUP}/finalizer"
ADOPT = f"{GROUP}/adopt"
REQUESTED_AT = (f"{GROUP}/requestedAt", "reconcile.fluxcd.io/requestedAt")


class Metadata(ApiModel):
    """The fields of Kubernetes' ObjectMeta that the operator reads."""

    model_config = ConfigDict(extra="ignore")

    name: str = Field(pattern=RESOURCE_NAME_PATTERN, max_length=253)
    namespace: str = "default"
    uid: str | None = None
    generation: int = 1
    resource_version: str | None = None
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}
    finalizers: list[str] = []

    @property
    def owner(self) -> str:
        """The resource as namespace/name. Records use this, not the UID, so a re-created resource keeps its files."""
        return f"{self.namespace}/{self.name}"

    @property
    def requested_at(self) -> str | None:
        return ",".join(self.annotations[key] for key in REQUESTED_AT if key in self.annotations) or None

    @property
    def adopts(self) -> bool:
        return self.annotations.get(ADOPT) == "true"


class TritonModel(ApiModel):
    """One resource, from a cluster or a manifest."""

    api_version: Literal["triton-operator.dev/v1alpha1"] = "triton-operator.dev/v1alpha1"
    kind: Literal["TritonModel"] = "TritonModel"
    metadata: Metadata
    spec: Spec
    status: Status = Field(default_factory=Status)

    @property
    def model_name(self) -> str:
        return self.spec.model_name or self.metadata.name

    @property
    def reconcile_requested(self) -> bool:
        """Whether the requestedAt annotation has a value that no pass has acted on yet."""
        return self.metadata.requested_at not in (None, self.status.last_handled_reconcile_at)
