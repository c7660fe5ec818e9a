"""Failures that reach a resource's status. A message names the thing, the cause and the fix."""

from enum import StrEnum


class Reason(StrEnum):
    """The reason of a failure, as a condition states it. reconcile/retries.py says how each is retried."""

    SOURCE_NOT_FOUND = "SourceNotFound"
    SOURCE_UNREACHABLE = "SourceUnreachable"
    SOURCE_RATE_LIMITED = "SourceRateLimited"
    SOURCE_CHANGING = "SourceChanging"
    ACCESS_DENIED = "AccessDenied"
    SECRET_NOT_FOUND = "SecretNotFound"
    CHECKSUM_MISMATCH = "ChecksumMismatch"
    DIGEST_MISMATCH = "DigestMismatch"
    SIGNATURE_INVALID = "SignatureInvalid"
    INVALID_ARTIFACT = "InvalidArtifact"
    INVALID_CONFIG = "InvalidConfig"
    INVALID_REQUIREMENTS = "InvalidRequirements"
    PACKAGE_INDEX_UNAVAILABLE = "PackageIndexUnavailable"
    CONVERSION_FAILED = "ConversionFailed"
    INSPECTION_FAILED = "InspectionFailed"
    TEST_FAILED = "TestFailed"
    TRIAL_FAILED = "TrialFailed"
    EVALUATION_FAILED = "EvaluationFailed"
    REVISION_NOT_FOUND = "RevisionNotFound"
    BREAKING_CHANGE = "BreakingChange"
    NAME_CONFLICT = "NameConflict"
    DEPENDENCY_NOT_READY = "DependencyNotReady"
    UNKNOWN_POOL = "UnknownPool"
    LOAD_FAILED = "LoadFailed"
    LOAD_PENDING = "LoadPending"
    INSUFFICIENT_SPACE = "InsufficientSpace"
    VOLUME_NOT_WRITABLE = "VolumeNotWritable"
    LIMIT_EXCEEDED = "LimitExceeded"
    UNSUPPORTED_RECORD = "UnsupportedRecord"
    JOB_QUEUED = "JobQueued"
    JOB_FAILED = "JobFailed"
    INTERNAL_ERROR = "InternalError"


class ModelError(Exception):
    """A failure whose cause is known, with the reason and the message for the status."""

    def __init__(self, reason: Reason, message: str, *, absent_models: tuple[str, ...] = ()) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message
        self.absent_models = absent_models
        """The models that the failing one called or read files of, and that Triton did not have."""

    def __str__(self) -> str:
        return self.message


class StallingError(ModelError):
    """A person must act."""


class TransientError(ModelError):
    """A retry may succeed."""


def invalid_artifact(message: str) -> StallingError:
    return StallingError(Reason.INVALID_ARTIFACT, message)


def shortened(text: str, limit: int) -> str:
    """Cuts out the middle of a long text. Its subject comes first, and Triton and Python give the cause last."""
    if len(text) <= limit:
        return text
    head = limit // 3
    return f"{text[:head]} [...] {text[head + len(' [...] ') - limit :]}"
