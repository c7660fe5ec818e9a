"""Records refused content on the volume, so that it is not pulled and tried again until something changes."""

from dataclasses import asdict, replace

from triton_operator.api.resource import TritonModel
from triton_operator.errors import Reason, StallingError
from triton_operator.reconcile.environment import Environment
from triton_operator.reconcile.retries import POLICIES
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import Failure, Record, spec_digest
from triton_operator.rollout.ensembles import members_identity


def remember(
    resource: TritonModel,
    env: Environment,
    fingerprint: str | None,
    error: StallingError,
    members: tuple[str, ...] = (),
) -> None:
    """Records a refusal of the source with this fingerprint, if its reason is one that is remembered."""
    source = resource.spec.source
    # Without a pinned digest, a mismatch may have happened in transit.
    pinned = error.reason is Reason.CHECKSUM_MISMATCH and source and source.sha256
    if POLICIES[error.reason].remembered or pinned:
        record = env.store.read() or Record(resource.metadata.owner)
        key = _key(resource, env, fingerprint, record, error.reason, members)
        env.store.write(replace(record, failure=Failure(key, error.reason, error.message, members)))


def still_stands(resource: TritonModel, env: Environment, fingerprint: str | None, record: Record) -> bool:
    """Says whether the record has a refusal, and everything that it depended on is unchanged."""
    failure = record.failure
    return failure is not None and failure.key == _key(
        resource, env, fingerprint, record, failure.reason, failure.members
    )


def _key(
    resource: TritonModel,
    env: Environment,
    fingerprint: str | None,
    record: Record,
    reason: Reason,
    members: tuple[str, ...],
) -> str:
    metadata, runtime = resource.metadata, env.runtime
    # A first version that awaits its withdrawal is as good as gone.
    present = env.store.exists() and bool(record.current or not record.rollout)
    return hash_value(
        [
            metadata.owner,
            metadata.uid,
            metadata.requested_at,
            metadata.adopts,
            spec_digest(resource.spec),
            fingerprint,
            asdict(runtime.limits),
            runtime.setup,
            members_identity(runtime.volume, members),
            present and (reason is not Reason.NAME_CONFLICT or env.store.live.lstat().st_ctime_ns),
        ]
    )
