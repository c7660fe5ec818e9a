"""The hidden models that run the networks of text and image models.

Such a model's version holds its network's files, so the record, repairs and rollbacks know only one directory.
Triton needs the network as a model of its own, and gets one that is derived from those files. It is named after
them and its settings, so it never changes. Its name starts with a dot, which no TritonModel's can.
"""

import fcntl
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from triton_operator.api import text_models
from triton_operator.api.spec import Format
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError
from triton_operator.modelconfig import ModelConfig, lenient_parse, render
from triton_operator.repository import files
from triton_operator.repository.digest import hash_value
from triton_operator.repository.hidden_folders import model_in
from triton_operator.repository.record import CONFIG, Files, Revision, content_digest
from triton_operator.repository.store import ModelStore

NETWORK, NETWORK_CONFIG, NETWORK_ID = "network.onnx", "network.pbtxt", "network-id"
NETWORK_LOCK = "network.lock"
"""Every loaded instance of a text model holds a shared lock on this file in its network's folder."""

_PREFIX = ".net-"
_DESCRIPTION = (text_models.TASK, text_models.PROMPTS, text_models.ACTIVATION)
_MAX_MODEL_NAME = 200


def id_of(version: Files) -> str:
    return content_digest(_network_files(version))[:16]


def adapt(config: ModelConfig) -> list[str]:
    """Tells a text or an image model what its networks are called, and takes out its warm-up. Returns notes.

    A Triton that is starting lets no model call another, and the failed warm-up can kill it at every start.
    """
    if len(config.name) > _MAX_MODEL_NAME:
        raise StallingError(
            Reason.INVALID_CONFIG,
            f"This model's name may have {_MAX_MODEL_NAME} characters. Re-create it with a shorter spec.modelName.",
        )
    config.parameters[text_models.NETWORK].string_value = _stem(config.name, config)
    if not config.model_warmup:
        return []
    config.ClearField("model_warmup")
    return [
        "The config's model_warmup is left out, because it would fail on a Triton that is starting. "
        "The model's network has a warm-up of its own."
    ]


def needed_by(model: str, revision: Revision) -> dict[str, int]:
    """Gives the networks of the served versions, each with the highest version that has its files."""
    if revision.format not in (Format.TEXT, Format.IMAGE):
        return {}
    stem = _stem(model, lenient_parse(revision.config))
    served = {number: revision.versions[number].files for number in sorted(revision.served)}
    return {stem + id_of(entries): number for number, entries in served.items() if NETWORK in entries}


def model_of(name: str) -> str:
    """Gives the model that a name in Triton belongs to."""
    return model_in(name, _PREFIX)


def present(store: ModelStore) -> list[str]:
    """Names the model's networks that have a folder."""
    return store.hidden_folders.of_model(_PREFIX, store.name)


def is_in_use(repository: Path, network: str) -> bool | None:
    """Says whether any Triton on this volume has a model loaded that calls the network.

    A replaced version goes on answering the requests that it had queued, and Triton's API does not always show it.
    Gives None for a network that format 2 stored, whose callers take no lock.
    """
    try:
        with (repository / network / "1" / NETWORK_LOCK).open("r+b") as file:  # NFS wants it writable
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return None
    except BlockingIOError:
        return True
    return False


def provide(store: ModelStore, revision: Revision, cancel: Cancellation) -> None:
    """Makes each network's folder that is missing or damaged, from the staged files or else the live ones."""
    for name, number in needed_by(store.name, revision).items():
        entries = _network_files(revision.versions[number].files)
        if not _is_intact(store.repository / name, entries):
            _create(store, name, number, entries, lenient_parse(revision.config), cancel)


def _network_files(version: Files) -> Files:
    return {path: entry for path, entry in version.items() if path.startswith("network.")}


def _settings(config: ModelConfig) -> ModelConfig:
    """Picks out of a text model's config what says where and how its network runs."""
    settings = ModelConfig(instance_group=config.instance_group)
    if config.HasField("optimization"):
        settings.optimization.CopyFrom(config.optimization)
    for key in config.parameters.keys() - {text_models.NETWORK, *_DESCRIPTION}:
        settings.parameters[key].CopyFrom(config.parameters[key])
    return settings


def _stem(model: str, config: ModelConfig) -> str:
    settings = _settings(config).SerializeToString(deterministic=True)
    return f"{_PREFIX}{model}-{hash_value(settings.hex())[:8]}"


def _is_intact(folder: Path, entries: Files) -> bool:
    with suppress(OSError):
        found = {path: (folder / "1" / path).stat() for path in entries}
        sizes_agree = all(found[path].st_size == entry.size for path, entry in entries.items())
        return sizes_agree and _stamp(found) == (folder / CONFIG).stat().st_mtime_ns
    return False


def _stamp(found: Mapping[str, os.stat_result]) -> int:
    """The config is given this mtime, so a later write to any of the files shows."""
    return max(status.st_mtime_ns for status in found.values())


def _create(
    store: ModelStore, name: str, number: int, entries: Files, config: ModelConfig, cancel: Cancellation
) -> None:
    staged, draft = store.staged / str(number), store.staging / "network"
    # A link to a live file would make Triton reload it.
    source, place = (
        (staged, files.link_or_copy) if _has(staged, entries) else (store.live / str(number), files.copy_file)
    )
    store.discard(draft)
    (draft / "1").mkdir(parents=True)
    for path in entries:
        place(source / path, draft / "1" / path, cancel)
    own = ModelConfig(name=name)
    own.MergeFrom(lenient_parse((source / NETWORK_CONFIG).read_text(encoding="utf-8", errors="replace")))
    own.MergeFrom(_settings(config))
    own.name = name
    (draft / CONFIG).write_text(render(own), encoding="utf-8")
    stamp = _stamp({path: (draft / "1" / path).stat() for path in entries})
    os.utime(draft / CONFIG, ns=(stamp, stamp))
    files.flush_tree(draft)
    if not ((store.repository / name).exists() and files.exchange(draft, store.repository / name)):
        store.discard(store.repository / name)
        os.rename(draft, store.repository / name)
    store.hidden_folders.add(name)
    store.discard(draft)
    files.flush(store.repository)


def _has(folder: Path, entries: Files) -> bool:
    """Staging may hold another revision under the same number, whose files have other times."""
    with suppress(OSError):
        return all((folder / path).stat().st_mtime_ns == entry.mtime_ns for path, entry in entries.items())
    return False
