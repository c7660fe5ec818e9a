"""Whether a pass has work to do. Pure."""

from enum import Enum, auto

from triton_operator.api.spec import Spec
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import Revision


class Work(Enum):
    NONE = auto()
    NEW_SOURCE = auto()
    """The bucket changed under the same spec, so an upload may still be in progress."""
    NOW = auto()


def spec_digest(spec: Spec) -> str:
    """Without defaults, so that a field added by a later release changes no stored digest."""
    ignored = {"interval", "suspend", "deletion_policy"}
    return hash_value(spec.model_dump(mode="json", exclude=ignored, exclude_defaults=True))


def plan(current: Revision | None, wanted: str, fingerprint: str | None, *, intact: bool) -> Work:
    """`wanted` is the spec's digest. With no fingerprint, the source could not be seen or there is none."""
    if current is None or current.spec_digest != wanted:
        return Work.NOW
    if fingerprint not in (None, current.origin):
        return Work.NEW_SOURCE
    return Work.NONE if intact else Work.NOW
