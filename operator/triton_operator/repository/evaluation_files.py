"""What a model's folder of tests holds for spec.evaluation.

- the data, named by its digest;
- the answers that the served version and the last change gave to that data, on the volume of the replica that ran them;
- on the operator's volume, the settings and which data they were last read with. The trials of an ensemble's members
  use those.
"""

import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from triton_operator.api.evaluation import Evaluation
from triton_operator.repository.cache import CacheFile
from triton_operator.repository.digest import FileEntry
from triton_operator.repository.store import ModelStore

_DATA, _ANSWERS = ".data-", ".answers-"


@dataclass(frozen=True)
class StoredEvaluation:
    """A model's spec.evaluation, and its data as it was last pulled."""

    settings: Evaluation
    """Without its Secret, and without any signature in its URI."""
    data: FileEntry | None = None
    origin: str | None = None
    """The fingerprint of the listing that the data was pulled from."""


def _settings_file(store: ModelStore) -> CacheFile[StoredEvaluation]:
    return CacheFile(store.tests / "evaluation.json", StoredEvaluation)


def load(store: ModelStore) -> StoredEvaluation | None:
    return _settings_file(store).get("")


def save(store: ModelStore, stored: StoredEvaluation) -> None:
    if stored != load(store):
        _settings_file(store).put("", stored)


def update_settings(store: ModelStore, settings: Evaluation) -> None:
    """Replaces the stored settings, provided that the new settings name the same data."""
    if (stored := load(store)) and stored.settings.data == settings.shown:
        shown = settings.model_copy(update={"data": settings.shown, "secret_ref": None})
        save(store, replace(stored, settings=shown))


def data_path(store: ModelStore, data: FileEntry) -> Path:
    return store.tests / f"{_DATA}{data.digest}"


def has_data(store: ModelStore, data: FileEntry | None) -> bool:
    return bool(data and (path := data_path(store, data)).is_file() and path.stat().st_size == data.size)


def answers_folder(store: ModelStore, key: str) -> Path:
    return store.tests / f"{_ANSWERS}{key}"


def drop_other_data(store: ModelStore, data: FileEntry | None) -> None:
    for path in set(store.tests.glob(f"{_DATA}*")) - {data and data_path(store, data)}:
        path.unlink(missing_ok=True)


def keep_only(store: ModelStore, data: FileEntry | None, answers: Collection[str]) -> None:
    """Deletes all other data and answers."""
    drop_other_data(store, data)
    for folder in set(store.tests.glob(f"{_ANSWERS}*")) - {answers_folder(store, key) for key in answers}:
        shutil.rmtree(folder)


def remove(store: ModelStore) -> None:
    _settings_file(store).clear()
    keep_only(store, None, ())
