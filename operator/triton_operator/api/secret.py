"""A Kubernetes Secret, from a cluster or a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Secret:
    name: str
    data: Mapping[str, str] = field(repr=False)
    # kubectl apply copies the data into an annotation.
    annotations: Mapping[str, str] = field(default_factory=dict, repr=False)
