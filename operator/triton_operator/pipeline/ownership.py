"""Who may change a model's directory."""

from dataclasses import replace

from triton_operator.api.resource import ADOPT, TritonModel
from triton_operator.api.spec import MODEL_NAME_RULE, is_model_name
from triton_operator.errors import Reason, StallingError
from triton_operator.pipeline.compatibility import lenient_parse
from triton_operator.pipeline.context import Surroundings
from triton_operator.repository.record import BYTECODE_CACHE, CONFIG, Record, Revision
from triton_operator.repository.store import ModelStore


def check_name(name: str) -> None:
    if not is_model_name(name):
        raise StallingError(
            Reason.INVALID_CONFIG,
            f"Triton cannot serve a model named {name!r}. "
            f"Re-create the resource with a spec.modelName of {MODEL_NAME_RULE}.",
        )


def owns(resource: TritonModel, record: Record | None) -> bool:
    return record is not None and bool(record.revisions) and record.owner == resource.metadata.owner


def rival(resource: TritonModel, record: Record | None, surroundings: Surroundings) -> str | None:
    """The resource that has a better claim to the name, if any."""
    if owns(resource, record):
        return None
    if record and record.revisions and surroundings.still_claims(record.owner, resource.model_name):
        return record.owner
    oldest = surroundings.claimants(resource.model_name)[:1]
    return oldest[0] if oldest and oldest[0] != resource.metadata.owner else None


def refuse_rival(resource: TritonModel, record: Record | None, surroundings: Surroundings) -> None:
    if other := rival(resource, record, surroundings):
        raise StallingError(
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


def recognise(found: Revision, wanted: Revision, store: ModelStore) -> Revision:
    """Claims a directory that holds just what would be published: its record was lost, or it was retained."""
    config = lenient_parse(wanted.config)
    same_config = found.config == wanted.config or (
        config.ByteSize() and config == lenient_parse(found.config)
    )
    if found.lacks(wanted) or not same_config or found.number != wanted.number:
        raise unowned(store)
    return replace(found, foreign=tuple(set(found.foreign) - {CONFIG, BYTECODE_CACHE, *wanted.entries()}))
