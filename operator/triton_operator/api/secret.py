"""A Kubernetes Secret, from a cluster or a file, and the field that names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import Field

from triton_operator.api.base import RESOURCE_NAME_PATTERN, ApiModel


class SecretRef(ApiModel):
    name: str = Field(min_length=1, max_length=253, pattern=RESOURCE_NAME_PATTERN)
    """The Secret's name."""
    key: str | None = None
    """Picks a JSON entry of a KServe or ModelMesh storage-config Secret, one of several Google service accounts, or one public key."""  # noqa: E501


@dataclass(frozen=True)
class Secret:
    """A Secret with its values decoded."""

    name: str
    data: Mapping[str, str] = field(repr=False)
    # Kept out of the repr, because kubectl apply copies the data into an annotation.
    annotations: Mapping[str, str] = field(default_factory=dict, repr=False)
    namespace: str | None = None
    """None for a Secret that was not read from a cluster."""
