"""Remembers content that failed, so that it is not pulled and tried again until something changes."""

from dataclasses import asdict, replace

from triton_operator.api.resource import TritonModel
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.pipeline.context import Runtime
from triton_operator.pipeline.ensembles import members_identity
from triton_operator.pipeline.plan import spec_digest
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import Failure, Record
from triton_operator.repository.store import ModelStore

_VERDICTS = {
    Reason.INVALID_ARTIFACT,
    Reason.INVALID_CONFIG,
    Reason.INSPECTION_FAILED,
    Reason.TEST_FAILED,
    Reason.BREAKING_CHANGE,
    Reason.NAME_CONFLICT,
    Reason.LOAD_FAILED,
    Reason.LIMIT_EXCEEDED,
}
_REFUSED_LISTING = {Reason.INVALID_ARTIFACT, Reason.LIMIT_EXCEEDED}
_OF_THE_SOURCE = {*_REFUSED_LISTING, Reason.SOURCE_NOT_FOUND, Reason.ACCESS_DENIED, Reason.SECRET_NOT_FOUND}


class FailureMemory:
    def __init__(
        self, resource: TritonModel, fingerprint: str | None, store: ModelStore, runtime: Runtime
    ) -> None:
        self._resource, self._fingerprint = resource, fingerprint
        self._store, self._runtime = store, runtime

    def recall(self, record: Record | None) -> None:
        failure = record.failure if record else None
        if record and failure and failure.key == self._key(record, failure.reason, failure.members):
            raise StallingError(failure.reason, failure.message)

    def uphold(self, record: Record | None, source_error: ModelError) -> None:
        """For a model that is intact, while its source fails. Raises unless it may count as up to date."""
        if source_error.reason in _REFUSED_LISTING:
            raise source_error
        status, failure = self._resource.status, record and record.failure
        stalled, ready = status.condition("Stalled"), status.condition("Ready")
        if not (stalled and ready and ready.reason == stalled.reason):
            return
        # Nothing shows that what was refused has been replaced.
        refused = stalled.reason in _OF_THE_SOURCE or (
            failure and failure.message.startswith(stalled.message)
        )
        if refused and stalled.observed_generation == self._resource.metadata.generation:
            if isinstance(source_error, StallingError):
                raise source_error
            raise StallingError(Reason(stalled.reason), stalled.message)

    def remember(self, error: StallingError, members: tuple[str, ...]) -> None:
        source = self._resource.spec.source
        # Without a pinned digest, a mismatch may have happened in transit.
        pinned = error.reason is Reason.CHECKSUM_MISMATCH and source and source.sha256
        if error.reason in _VERDICTS or pinned:
            record = self._store.read() or Record(self._resource.metadata.owner)
            failure = Failure(self._key(record, error.reason, members), error.reason, error.message, members)
            self._store.write(replace(record, failure=failure))

    def _key(self, record: Record, reason: Reason, members: tuple[str, ...]) -> str:
        metadata, live = self._resource.metadata, self._store.live
        # A first version that awaits its withdrawal is as good as gone.
        present = self._store.exists() and bool(record.current or not record.rollout)
        return hash_value(
            [
                metadata.owner,
                metadata.uid,
                metadata.requested_at,
                metadata.adopts,
                spec_digest(self._resource.spec),
                self._fingerprint,
                asdict(self._runtime.limits),
                self._runtime.setup,
                members_identity(self._runtime.volume, members),
                present and (reason is not Reason.NAME_CONFLICT or live.lstat().st_ctime_ns),
            ]
        )
