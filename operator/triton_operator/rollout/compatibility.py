"""What a change of config means for clients, and for the versions that stay."""

from copy import deepcopy
from dataclasses import asdict, replace

from triton_operator.api import text_models
from triton_operator.api.spec import Spec
from triton_operator.errors import Reason, StallingError
from triton_operator.formats.text import GATHERED_TEXTS
from triton_operator.inspection.findings import GATHERED_ROWS, MOST_ROWS
from triton_operator.modelconfig import ModelConfig, backend_of, breaking_change, lenient_parse, signature_of
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import Record, Revision


def without_policy(config: ModelConfig) -> ModelConfig:
    """Copies a config without its version policy, since changing only that reloads nothing."""
    copy = deepcopy(config)
    copy.ClearField("version_policy")
    return copy


def batching_level(config: ModelConfig) -> int:
    """Says how far a config batches. 0: never. 1: within a request. 2: across requests."""
    return 0 if not config.max_batch_size else 2 if config.WhichOneof("scheduling_choice") else 1


def same_tensors(old: ModelConfig, new: ModelConfig) -> bool:
    first, second = signature_of(old), signature_of(new)
    return (first.inputs, first.outputs) == (second.inputs, second.outputs)


def interchangeable(old: ModelConfig, new: ModelConfig) -> bool:
    """Whether a version made for either config loads and answers rightly under the other."""

    def essentials(config: ModelConfig) -> object:
        return (
            backend_of(config),
            config.runtime,
            config.parameters.get(text_models.NETWORK),
            config.default_model_filename,
            config.max_batch_size > 0,
            [
                (tensor.HasField("reshape"), list(tensor.reshape.shape))
                for tensor in (*config.input, *config.output)
            ],
        )

    return same_tensors(old, new) and essentials(old) == essentials(new)


def signature_digest(revision: Revision) -> str:
    """Identifies what a revision's clients rely on: its tensors and, after a conversion, what they mean."""
    tensors, meaning = asdict(signature_of(lenient_parse(revision.config))), _meaning(revision)
    return hash_value([tensors, meaning] if meaning else tensors)


def _meaning(revision: Revision) -> dict[str, str] | None:
    return revision.conversion.meaning if revision.conversion else None


def _changed_meaning(old: Revision, new: Revision) -> str | None:
    """Says how tensors of the same shape would come to mean something else, as with labels in another order."""
    before, after = _meaning(old), _meaning(new)
    if before is None or after is None:
        return None
    for topic, value in before.items():
        if topic not in after:
            return f"{topic} would be gone"
        if after[topic] != value:
            return f"{topic} would change from {value} to {after[topic]}"
    return None


def refuse_breaking_change(record: Record, new: Revision, spec: Spec) -> None:
    """Raises if clients of the published revision could not go on using the new one, unless the spec allows that."""
    if (
        not record.current
        or spec.allow_breaking_changes
        or signature_digest(new) == record.previous_signature
    ):
        return
    old_config, new_config = lenient_parse(record.current.config), lenient_parse(new.config)
    # An output that is now seen to vary in size did so before, if only the weights are new.
    retrained = new.architecture is not None and new.architecture == record.current.architecture
    old, wanted = signature_of(old_config), signature_of(new_config)
    # Stating a limit for the first time is a choice, and may undercut the generous one that was generated.
    moderate = old_config.dynamic_batching.preferred_batch_size in ([GATHERED_ROWS], [GATHERED_TEXTS])
    if moderate and old.max_batch_size == MOST_ROWS and "maxBatchSize" in (spec.config or {}):
        old = replace(old, max_batch_size=GATHERED_ROWS)
    difference = breaking_change(old, wanted, outputs_may_widen=retrained)
    if difference := difference or _changed_meaning(record.current, new):
        raise StallingError(
            Reason.BREAKING_CHANGE,
            f"The new signature would break existing clients: {difference.rstrip('.')}. "
            "Set spec.allowBreakingChanges, or publish under another modelName.",
        )
