"""Looks at the volume and the source. It loads nothing, and writes only the saved listings."""

from dataclasses import dataclass, field, replace

from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError, invalid_artifact
from triton_operator.formats.registry import manager_for
from triton_operator.limits import Limits
from triton_operator.managers.storage_info import FolderInfo
from triton_operator.prepare.waiting import is_staged
from triton_operator.reconcile import evaluation_data, ownership, refusals
from triton_operator.reconcile.alias_rollback import with_alias_rollback
from triton_operator.reconcile.environment import ControlPlane, Environment
from triton_operator.reconcile.evaluation_data import DataView
from triton_operator.reconcile.trust import read_trust
from triton_operator.repository import evaluation_files, history, spare_copy, stored_tests
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import Candidate, Failure, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.ensembles import check_members, members_identity
from triton_operator.rollout.evaluation.subjects import content_key
from triton_operator.rollout.volume_pass import DirectoryState, observe_directory
from triton_operator.sources.access import Access, AccessPolicy
from triton_operator.sources.listing import Listing
from triton_operator.sources.registry import resolve_access, resolve_beside_registry
from triton_operator.sources.saved_listings import SavedListings
from triton_operator.sources.signatures.keys import Trust


@dataclass(frozen=True)
class SourceView:
    """The source's listing, or the error that prevented it. An ensemble without a source has neither."""

    access: Access | None = None
    listing: Listing | None = None
    error: ModelError | None = None
    test_files: dict[str, Listing] = field(default_factory=dict)
    """The files of spec.tests that have a URI of their own."""
    data: DataView = field(default_factory=DataView)
    """The data of spec.evaluation."""
    trust: Trust | None = None
    """The keys of which one must have signed the source. None if none is required, or if `error` hides the keys."""


@dataclass(frozen=True)
class Observation(DirectoryState):
    """Everything that `plan` needs to know. The inherited fields are empty unless the record is this resource's."""

    rival: str | None = None
    """Another resource that has a better claim to the model's name. Nothing else is looked at then."""
    candidate: Candidate | None = None
    hold_stands: bool = False
    """The candidate waits for approval, its files are intact, and nothing that its checks depended on has changed."""
    has_spare_copy: bool = False
    needs_evaluation: bool = False
    """The published revision has not been evaluated with the present spec.evaluation and its present data."""
    deployed: bool = False
    for_other_python: bool = False
    """The published version's packages were resolved for another --triton-python."""
    members_error: ModelError | None = None
    """Why the published ensemble cannot be served."""

    lost_test_files: bool = False
    pools: frozenset[str] | None = None
    """The pools that exist. None if there is only the default pool."""

    restorable: tuple[int, ...] = ()
    """The numbers in the history that spec.rollbackTo may name."""
    source: SourceView | None = None
    """None until the source has been listed. During a rollback only the keys are read."""
    refusal: Failure | None = None
    """The last refusal in the record."""
    refusal_applies: bool = False
    """Nothing that the refusal depended on has changed."""
    listing_unchanged_since: float | None = None
    quiet_seconds: float = 0
    """How long a changed prefix must list the same before it is pulled."""
    min_age: float = 0
    """How many seconds old a prefix's newest file must be before the prefix is pulled."""

    @property
    def listing(self) -> Listing | None:
        return self.source.listing if self.source else None

    @property
    def fingerprint(self) -> str | None:
        return self.listing.fingerprint if self.listing else None

    @property
    def tests_fingerprint(self) -> str | None:
        listings = self.source.test_files if self.source else {}
        return hash_value({uri: each.fingerprint for uri, each in listings.items()}) if listings else None

    @property
    def all_fingerprints(self) -> str | None:
        """Identifies the source, the tests' files, the evaluation's data and the trusted keys together."""
        data = self.data.listing and self.data.listing.fingerprint
        others = list(filter(None, [self.tests_fingerprint, data, self.trust and repr(self.trust)]))
        return hash_value([self.fingerprint, *others]) if others else self.fingerprint

    @property
    def trust(self) -> Trust | None:
        return self.source.trust if self.source else None

    def untrusted_versions(self, revision: Revision | None) -> list[int]:
        """Lists a revision's versions that need a signature, and that no key which is trusted now has signed."""
        return self.trust.untrusted_versions(revision) if self.trust and revision else []

    @property
    def data(self) -> DataView:
        return self.source.data if self.source else DataView()

    @property
    def source_error(self) -> ModelError | None:
        return self.source.error if self.source else None


def observe(resource: TritonModel, env: Environment, earlier: Observation | None = None) -> Observation:
    """Describes how things stand. `earlier` is this pass's last observation, whose listing is reused."""
    stored = env.store.read()
    if rival := ownership.rival(resource, stored, env.control_plane):
        return Observation(rival=rival)
    record = stored if ownership.owns(resource, stored) else None
    directory = observe_directory(env.store, record, earlier, env.cancel, rehash=resource.reconcile_requested)
    seen = Observation(**vars(directory), candidate=stored.candidate if stored else None)
    if current := seen.current:
        seen = replace(
            seen,
            deployed=is_deployed(env.store, current),
            for_other_python=current.number in current.versions
            and current.versions[current.number].is_for_other_python(env.runtime.python.minor_version),
            has_spare_copy=spare_copy.exists(record),
            members_error=_members_error(env, current),
            lost_test_files=stored_tests.lacks_files(env.store, resource.spec.tests_in_force)
            or stored_tests.lacks_copies(env.store, current.tests),
        )
    source = earlier.source if earlier else None
    if seen.newly_changed:
        # The source is left for the next look, so that a repair never waits for one that is down.
        return replace(seen, source=source)

    seen = replace(seen, source=source or _observe_source(resource, env))
    resource = with_alias_rollback(resource, record, seen.listing)
    debounce = env.runtime.debounce
    return replace(
        seen,
        refusal=stored.failure if stored else None,
        refusal_applies=stored is not None
        and refusals.still_applies(resource, env, seen.all_fingerprints, stored),
        restorable=tuple(entry.number for entry in history.restorable_entries(seen.record))
        if seen.record
        else (),
        listing_unchanged_since=debounce.unchanged_since(env.store.name, seen.fingerprint),
        quiet_seconds=debounce.quiet_seconds,
        min_age=debounce.min_age,
        pools=env.replicas.known_pools(),
        hold_stands=_hold_stands(resource, env, seen),
        needs_evaluation=bool(seen.current and resource.spec.evaluation and not resource.spec.rollback_to)
        and _is_unevaluated(resource, env, seen),
    )


def evaluation_key(resource: TritonModel, env: Environment, data: DataView, revision: Revision) -> str | None:
    """Digests all that the result of a revision's own evaluation depends on. None without spec.evaluation."""
    if not (settings := resource.spec.evaluation):
        return None
    content = content_key(env.runtime.volume, env.store.name, {env.store.name: revision})
    return hash_value([settings.to_json(), evaluation_data.origin_of(env, settings, data, revision), content])


def hold_key(resource: TritonModel, env: Environment, seen: Observation, revision: Revision) -> str:
    """Digests what the checks of a change depended on, apart from its own files and spec."""
    return hash_value(
        [
            seen.current and seen.current.identity,
            evaluation_key(resource, env, seen.data, revision),
            members_identity(env.runtime.volume, revision.members),
            refusals.ensembles_identity(env),
        ]
    )


def _hold_stands(resource: TritonModel, env: Environment, seen: Observation) -> bool:
    if not (seen.candidate and (hold := seen.candidate.hold)) or (seen.record and seen.record.rollout):
        return False
    revision = hold.change.revision
    return (
        hold.key == hold_key(resource, env, seen, revision)
        and not stored_tests.lacks_copies(env.store, revision.tests)
        and (not hold.staged or is_staged(env.store, revision, env.cancel))
    )


def _is_unevaluated(resource: TritonModel, env: Environment, seen: Observation) -> bool:
    assert seen.current
    stored = evaluation_files.load(env.store)
    lost = not stored or (stored.data and not evaluation_files.has_data(env.store, stored.data))
    return bool(lost) or seen.current.evaluated != evaluation_key(resource, env, seen.data, seen.current)


def is_deployed(store: ModelStore, revision: Revision) -> bool:
    """Asks the format's manager whether the newest version, the config and the files beside them exist."""
    if not revision.versions:
        return False
    info = FolderInfo(store.repository, store.name, revision.number, store.live)
    artifacts = [*revision.versions[revision.number].files, *(f"../{path}" for path in revision.shared)]
    return manager_for(revision.format, info, artifacts=artifacts).is_model_deployed()


def read_source(
    resource: TritonModel,
    policy: AccessPolicy,
    limits: Limits,
    control_plane: ControlPlane,
    cancel: Cancellation,
    *,
    signed: bool,
    saved: SavedListings = SavedListings(),  # noqa: B008
) -> SourceView:
    """Resolves the credentials, and lists the source and the tests' files. Raises a ModelError if it cannot."""
    spec, source = resource.spec, resource.spec.source
    uris = sorted({test.named_file for test in spec.tests if test.named_file and test.has_uri})
    # A local path needs no credentials, so its manifest may name a Secret that only the cluster has.
    reference = source.secret_ref if source and (uris or not source.is_local) else None
    secret = control_plane.secret(reference.name) if reference else None
    access = resolve_access(source, secret, policy) if source else None
    listing = (
        saved.list_source(
            "source", source, access, limits, cancel, drop_unused=spec.leaves_format_open, signed=signed
        )
        if source and access
        else None
    )
    test_files = {}
    first = None if source and source.is_local else source
    for number, uri in enumerate(uris):
        theirs = spec.source_of(uri)
        first = first or theirs
        if not first.in_registry and theirs.server != first.server:
            raise StallingError(
                Reason.INVALID_CONFIG,
                f"The test file {theirs.shown} is not in the store of {first.shown}, whose credentials it is read "
                "with. Move it there.",
            )
        try:
            resolve = resolve_beside_registry if first.in_registry else resolve_access
            their_access = resolve(theirs, secret, policy)  # also checks that the bucket is allowed
            test_files[uri] = saved.list_source(f"test-{number}", theirs, their_access, limits, cancel)
        except ModelError as error:
            whose = (
                "the source's credentials"
                if source
                else "the operator's own credentials, as there is no source"
            )
            cause = "It does not exist." if error.reason is Reason.SOURCE_NOT_FOUND else error.message
            raise type(error)(
                error.reason, f"The test file {theirs.shown} cannot be read with {whose}. {cause}"
            ) from None
        if not test_files[uri].single_object:
            raise invalid_artifact(f"The test file {theirs.shown} is a prefix. Name one file.")
        access = access or their_access
        access = replace(access, files=(*access.files, (uri, their_access)))
    return SourceView(access, listing, test_files=test_files)


def _observe_source(resource: TritonModel, env: Environment) -> SourceView:
    policy, limits, view, trust = env.runtime.policy, env.runtime.limits, SourceView(), None
    try:
        trust = read_trust(resource, policy, env.control_plane)
        if not resource.spec.rollback_to:
            view = read_source(
                resource,
                policy,
                limits,
                env.control_plane,
                env.cancel,
                signed=bool(trust),
                saved=env.saved_listings(resource),
            )
    except ModelError as error:
        view = SourceView(error=error)
    view = replace(view, trust=trust)
    if resource.spec.rollback_to or not (settings := resource.spec.evaluation):
        return view
    if settings.has_uri:
        return replace(view, data=evaluation_data.list_data(resource, env, settings))
    return replace(view, data=DataView(resource.spec.source, view.access, view.listing, view.error, trust))


def require_members(env: Environment, revision: Revision) -> None:
    """Raises unless an ensemble's members are published, fit it, and are served in its pools."""
    check_members(env.runtime.volume, env.store.name, revision)
    env.replicas.require_members(revision)


def _members_error(env: Environment, revision: Revision) -> ModelError | None:
    try:
        require_members(env, revision)
    except ModelError as error:
        return error
    return None
