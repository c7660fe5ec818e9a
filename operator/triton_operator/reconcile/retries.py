"""The one table of what each Reason means for trying again."""

from dataclasses import dataclass
from enum import Enum, auto

from triton_operator.errors import Reason

SOON_SECONDS = 30.0


class Retry(Enum):
    """How far the delay between passes grows. It starts at a second, and doubles with each failure."""

    SOON = auto()
    """To SOON_SECONDS, or to spec.interval if that is shorter."""
    AT_INTERVAL = auto()
    """To spec.interval, because a retry repeats a download, a long listing, a copy or a Job."""


class SourceState(Enum):
    """What a reason means for the source, if it came from listing or pulling the source."""

    NOTHING = auto()
    UNAVAILABLE = auto()
    """The source cannot be read. A model that is intact on the volume stays Ready."""
    REFUSED = auto()
    """The source was read, and holds something that cannot be served."""


@dataclass(frozen=True)
class Policy:
    """How the operator treats a failure with a given reason."""

    retry: Retry
    source: SourceState = SourceState.NOTHING
    remembered: bool = False
    """The refusal is recorded on the volume. Nothing is pulled again until something that it depended on changes."""
    keeps_download: bool = False
    """A refusal says nothing against what was downloaded so far, so the next try resumes."""
    repeated_by_sync: bool = False
    """`sync`, which otherwise tries once, tries again in the same run."""


POLICIES = {
    Reason.SOURCE_NOT_FOUND: Policy(Retry.SOON, SourceState.UNAVAILABLE, keeps_download=True),
    Reason.SOURCE_UNREACHABLE: Policy(Retry.SOON, SourceState.UNAVAILABLE, keeps_download=True),
    # Until the limit ends, a pass fails without sending a request.
    Reason.SOURCE_RATE_LIMITED: Policy(Retry.SOON, SourceState.UNAVAILABLE, keeps_download=True),
    Reason.ACCESS_DENIED: Policy(Retry.SOON, SourceState.UNAVAILABLE, keeps_download=True),
    Reason.SECRET_NOT_FOUND: Policy(Retry.SOON, SourceState.UNAVAILABLE, keeps_download=True),
    Reason.SOURCE_CHANGING: Policy(Retry.SOON, repeated_by_sync=True),
    Reason.CHECKSUM_MISMATCH: Policy(Retry.AT_INTERVAL),  # remembered only against spec.source.sha256
    Reason.DIGEST_MISMATCH: Policy(Retry.SOON, SourceState.REFUSED, remembered=True),
    Reason.SIGNATURE_INVALID: Policy(Retry.SOON, SourceState.REFUSED, remembered=True),
    Reason.INVALID_ARTIFACT: Policy(Retry.SOON, SourceState.REFUSED, remembered=True),
    Reason.LIMIT_EXCEEDED: Policy(Retry.AT_INTERVAL, SourceState.REFUSED, remembered=True),
    Reason.INVALID_CONFIG: Policy(Retry.SOON, remembered=True),
    Reason.INVALID_REQUIREMENTS: Policy(Retry.SOON, remembered=True),
    Reason.PACKAGE_INDEX_UNAVAILABLE: Policy(Retry.AT_INTERVAL, keeps_download=True),
    Reason.CONVERSION_FAILED: Policy(Retry.SOON, remembered=True),
    Reason.INSPECTION_FAILED: Policy(Retry.SOON, remembered=True),
    Reason.TEST_FAILED: Policy(Retry.SOON, remembered=True),
    Reason.TRIAL_FAILED: Policy(Retry.SOON, remembered=True),
    Reason.EVALUATION_FAILED: Policy(Retry.SOON, remembered=True),
    Reason.REVISION_NOT_FOUND: Policy(Retry.AT_INTERVAL),
    Reason.BREAKING_CHANGE: Policy(Retry.SOON, remembered=True),
    Reason.NAME_CONFLICT: Policy(Retry.SOON, remembered=True),
    Reason.UNKNOWN_POOL: Policy(Retry.SOON),
    Reason.LOAD_FAILED: Policy(Retry.SOON, remembered=True),
    Reason.LOAD_PENDING: Policy(Retry.SOON),
    Reason.DEPENDENCY_NOT_READY: Policy(Retry.AT_INTERVAL, repeated_by_sync=True),
    Reason.INSUFFICIENT_SPACE: Policy(Retry.AT_INTERVAL),
    Reason.VOLUME_NOT_WRITABLE: Policy(Retry.SOON),
    Reason.UNSUPPORTED_RECORD: Policy(Retry.SOON),
    Reason.JOB_QUEUED: Policy(Retry.SOON),
    Reason.JOB_FAILED: Policy(Retry.AT_INTERVAL, keeps_download=True),
    Reason.INTERNAL_ERROR: Policy(Retry.AT_INTERVAL),
}


def longest_delay(reason: Reason, interval: float) -> float:
    """Gives the most seconds between two passes that fail for this reason."""
    return interval if POLICIES[reason].retry is Retry.AT_INTERVAL else min(interval, SOON_SECONDS)
