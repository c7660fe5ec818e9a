"""Who may change a model's directory."""

from copy import deepcopy
from dataclasses import replace

from triton_operator.api.resource import ADOPT, TritonModel
from triton_operator.errors import Reason, StallingError
from triton_operator.inspection.findings import GATHERED_ROWS
from triton_operator.modelconfig import ModelConfig, lenient_parse
from triton_operator.reconcile.environment import ControlPlane
from triton_operator.repository.record import BYTECODE_CACHE, CONFIG, Record, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.warmup import without_warmup


def owns(resource: TritonModel, record: Record | None) -> bool:
    return record is not None and bool(record.revisions) and record.owner == resource.metadata.owner


def rival(resource: TritonModel, record: Record | None, control_plane: ControlPlane) -> str | None:
    """Names the resource that has a better claim to the name, if any."""
    if owns(resource, record):
        return None
    if record and record.revisions and control_plane.still_claims(record.owner, resource.model_name):
        return record.owner
    oldest = control_plane.claimants(resource.model_name)[:1]
    return oldest[0] if oldest and oldest[0] != resource.metadata.owner else None


def name_conflict(resource: TritonModel, other: str) -> StallingError:
    return StallingError(
        Reason.NAME_CONFLICT,
        f"The model name {resource.model_name!r} belongs to TritonModel {other}. "
        "Delete that resource, or re-create this one with another spec.modelName.",
    )


def unowned(store: ModelStore) -> StallingError:
    if store.live.is_symlink() or not store.live.is_dir():
        return StallingError(
            Reason.NAME_CONFLICT,
            f"{store.live} is not a directory. Remove it, or use another spec.modelName.",
        )
    return StallingError(
        Reason.NAME_CONFLICT,
        f"The repository already has a directory {store.name!r}, which no resource owns and whose content "
        f'differs. Annotate this resource with {ADOPT}: "true" to take it over, or use another spec.modelName.',
    )


def recognise(found: Revision, wanted: Revision, store: ModelStore, *, generated: bool) -> Revision:
    """Claims a directory that holds just what would be published: its record was lost, or it was retained."""
    read = _essentials if generated else lenient_parse
    theirs, ours = read(without_warmup(found.config)), read(wanted.config)
    same_config = found.config == wanted.config or (ours.ByteSize() and ours == theirs)
    if found.lacks(wanted) or not same_config or found.number != wanted.number:
        raise unowned(store)
    return replace(found, foreign=tuple(set(found.foreign) - {CONFIG, BYTECODE_CACHE, *wanted.entries()}))


def _essentials(generated: str) -> ModelConfig:
    """Leaves out of a generated config what format 1's release generated otherwise."""
    config = deepcopy(lenient_parse(generated))
    config.max_batch_size = min(config.max_batch_size, GATHERED_ROWS)
    if list(config.dynamic_batching.preferred_batch_size) == [GATHERED_ROWS]:
        config.dynamic_batching.ClearField("preferred_batch_size")
    for group in config.instance_group:
        group.kind = group.KIND_AUTO if group.kind == group.KIND_CPU else group.kind
    return config
