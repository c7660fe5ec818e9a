"""Looks at the volume and the source. It writes nothing and loads nothing."""

from dataclasses import dataclass, field, replace

from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError
from triton_operator.formats.registry import manager_for
from triton_operator.limits import Limits
from triton_operator.managers.storage_info import ModelStorageInfo
from triton_operator.reconcile import ownership, refusals
from triton_operator.reconcile.environment import ControlPlane, Environment
from triton_operator.repository import journal
from triton_operator.repository.record import Failure, Record, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.survey import Drift, compare
from triton_operator.rollout.ensembles import check_members
from triton_operator.sources.access import Access, AccessPolicy, resolve_access
from triton_operator.sources.listing import Listing, list_source


@dataclass(frozen=True)
class SourceView:
    """A listing, or the error that prevented one. An ensemble without a source has neither."""

    access: Access | None = None
    listing: Listing | None = None
    error: ModelError | None = None


@dataclass(frozen=True)
class Observation:
    """Everything that `plan` needs to know."""

    rival: str | None = None
    """Another resource that has a better claim to the model's name. Nothing else is looked at then."""
    record: Record | None = None
    """The model's record, if it is this resource's and holds a revision or a rollout."""
    lost_in_rollout: tuple[str, ...] = ()
    """Files that an unfinished rollout needs, and that are gone."""

    # How the published revision fares. These are not looked at while a rollout is unfinished.
    current: Revision | None = None
    """The published revision, with its files' present timestamps."""
    has_directory: bool = False
    deployed: bool = False
    drift: Drift = field(default_factory=Drift)
    newly_changed: bool = False
    """The files or their timestamps differ from the record, and this pass has not seen that before."""
    members_error: ModelError | None = None
    """Why the published ensemble cannot be served."""

    source: SourceView | None = None
    """None until it has been listed."""
    refusal: Failure | None = None
    """The last refusal, even if it no longer stands."""
    refusal_stands: bool = False
    listing_unchanged_since: float | None = None
    quiet_seconds: float = 0
    """How long a changed prefix must list the same before it is pulled."""

    @property
    def listing(self) -> Listing | None:
        return self.source.listing if self.source else None

    @property
    def fingerprint(self) -> str | None:
        return self.listing.fingerprint if self.listing else None

    @property
    def source_error(self) -> ModelError | None:
        return self.source.error if self.source else None

    @property
    def differs_from_record(self) -> bool:
        return bool(self.record and self.current and (self.drift or self.current != self.record.current))


def observe(resource: TritonModel, env: Environment, earlier: Observation | None = None) -> Observation:
    """Describes how things stand. `earlier` is this pass's last observation, whose listing is reused."""
    stored = env.store.read()
    if rival := ownership.rival(resource, stored, env.control_plane):
        return Observation(rival=rival)
    seen = (
        _observe_volume(resource, env, stored)
        if stored and ownership.owns(resource, stored)
        else Observation()
    )
    source = earlier.source if earlier else None
    if seen.differs_from_record and not (earlier and earlier.differs_from_record):
        # The source is left for the next look, so that a repair never waits for one that is down.
        return replace(seen, newly_changed=True, source=source)

    seen = replace(seen, source=source or _observe_source(resource, env))
    debounce = env.runtime.debounce
    return replace(
        seen,
        refusal=stored.failure if stored else None,
        refusal_stands=stored is not None and refusals.still_stands(resource, env, seen.fingerprint, stored),
        listing_unchanged_since=debounce.unchanged_since(env.store.name, seen.fingerprint),
        quiet_seconds=debounce.quiet_seconds,
    )


def is_deployed(store: ModelStore, revision: Revision) -> bool:
    """Asks the format's manager whether the newest version, the config and the files beside them exist."""
    if not revision.versions:
        return False
    info = ModelStorageInfo(store.repository, store.name, revision.number)
    artifacts = [*revision.versions[revision.number].files, *(f"../{path}" for path in revision.shared)]
    return manager_for(revision.format, info, artifacts=artifacts).is_model_deployed()


def read_source(
    resource: TritonModel,
    policy: AccessPolicy,
    limits: Limits,
    control_plane: ControlPlane,
    cancel: Cancellation,
) -> SourceView:
    """Resolves the credentials and lists the source, or raises."""
    source = resource.spec.source
    if source is None:
        return SourceView()
    secret = control_plane.secret(source.secret_ref.name) if source.secret_ref else None
    access = resolve_access(source, secret, policy)
    return SourceView(access, list_source(source, access, limits, cancel))


def _observe_source(resource: TritonModel, env: Environment) -> SourceView:
    try:
        return read_source(resource, env.runtime.policy, env.runtime.limits, env.control_plane, env.cancel)
    except ModelError as error:
        return SourceView(error=error)


def _observe_volume(resource: TritonModel, env: Environment, record: Record) -> Observation:
    if record.rollout:
        return Observation(record=record, lost_in_rollout=journal.lost_files(env.store, record.rollout))
    assert record.current
    rehash = resource.reconcile_requested
    current, drift = compare(env.store.live, record.current, rehash=rehash, cancel=env.cancel)
    return Observation(
        record=record,
        current=current,
        has_directory=env.store.live.is_dir(),
        deployed=is_deployed(env.store, current),
        drift=drift,
        members_error=_members_error(env, current),
    )


def _members_error(env: Environment, revision: Revision) -> ModelError | None:
    try:
        check_members(env.runtime.volume, revision)
    except ModelError as error:
        return error
    return None
