"""Describes the models that an evaluation compares, from their records and their files."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from triton_operator.formats.registry import manager_for
from triton_operator.managers.storage_info import FolderInfo
from triton_operator.modelconfig import lenient_parse
from triton_operator.modelconfig.ensemble import LATEST
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import Revision, content_digest
from triton_operator.repository.store import ModelStore
from triton_operator.repository.tree import OTHER_LABELS
from triton_operator.repository.volume import Volume
from triton_operator.rollout.compatibility import without_policy
from triton_operator.rollout.ensembles import published_revision
from triton_operator.rollout.evaluation.task import EvaluatedModel
from triton_operator.rollout.warmup import without_warmup


def content_key(
    volume: Volume,
    model: str,
    revisions: Mapping[str, Revision],
    version: int = LATEST,
    callers: frozenset[str] = frozenset(),
) -> str | None:
    """Digests everything that decides a version's answers, which includes the models that it calls.

    A model that is in `revisions` is taken from there, and any other as it is published.
    """
    revision = revisions.get(model) or published_revision(volume, model)
    found = revision and revision.versions.get(revision.number if version == LATEST else version)
    if not (revision and found) or model in callers:
        return None
    config = without_policy(lenient_parse(without_warmup(revision.config)))
    called = [(step.model_name, step.model_version) for step in config.ensemble_scheduling.step]
    called += [(name, LATEST) for name in revision.callees]
    return hash_value(
        [
            config.SerializeToString(deterministic=True).hex() or revision.config,
            content_digest(found.files),
            content_digest(revision.shared),
            [content_key(volume, name, revisions, number, callers | {model}) for name, number in called],
        ]
    )


def subject_of(
    volume: Volume, store: ModelStore, revision: Revision, revisions: Mapping[str, Revision], *roots: Path
) -> EvaluatedModel:
    """Describes a revision of the model in `store`. Each of its files is looked for in the `roots`, in turn."""
    content = content_key(volume, store.name, {**revisions, store.name: revision}) or ""
    return EvaluatedModel(
        content, _labels(store, revision, roots), revision.versions[revision.number].mixes_rows
    )


def _labels(store: ModelStore, revision: Revision, roots: tuple[Path, ...]) -> tuple[str, ...] | None:
    def root_of(path: str) -> Path:
        return next((root for root in roots if (root / path).exists()), roots[0])

    named = {each.label_filename for each in lenient_parse(revision.config).output} & revision.shared.keys()
    with suppress(OSError, ValueError):  # a damaged served version has no labels that we know
        if len(named) == 1:
            file = named.pop()
            return tuple((root_of(file) / file).read_text(encoding="utf-8-sig").rstrip().splitlines())
        info = FolderInfo(store.repository, store.name, revision.number, root_of(str(revision.number)))
        if isinstance(labels := manager_for(revision.format, info).labels(), list | tuple):
            return tuple(labels)
        return _labels_in((revision.conversion and revision.conversion.meaning) or {})
    return None


def _labels_in(meaning: dict[str, str]) -> tuple[str, ...] | None:
    """Reads the labels that a conversion has recorded. Returns None if it has only a digest of some of them."""
    labels: list[str] = []
    while (topic := f"label {len(labels)}") in meaning:
        labels.append(ast.literal_eval(meaning[topic]))
    return tuple(labels) if labels and OTHER_LABELS not in meaning else None
