"""The folders from which Triton loads a change under a name that no client uses.

Such a folder lies in the repository, beside the model's. Its own config does not parse, so a server loads it only
when it is given one. Its name starts with a dot, which no TritonModel's can.
"""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from triton_operator.cancellation import Cancellation
from triton_operator.limits import MIB
from triton_operator.repository import files
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import BYTECODE_CACHE, CONFIG
from triton_operator.repository.store import ModelStore

_PREFIX = ".trial-"
_UNPARSABLE = "This folder is a trial. This file does not parse, so that a starting server leaves it alone.\n"
# A server with --model-config-name would find a config that parses in `configs`.
_LEFT_OUT = {CONFIG, BYTECODE_CACHE, "configs"}


def name_for(model: str, content: object) -> str:
    """Names a trial after its content, so that a slow load is found again. The longest model name just fits."""
    return f"{_PREFIX}{model}-{hash_value(content)[:7]}"


def by_model(repository: Path) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in os.listdir(repository):
        if name.startswith(_PREFIX):
            found.setdefault(name.removeprefix(_PREFIX).rpartition("-")[0], []).append(name)
    return found


def create(
    store: ModelStore,
    name: str,
    cancel: Cancellation,
    *,
    staged: Collection[str] = (),
    live: Collection[str] = (),
    copied: Collection[str] = (),
    empty: Collection[str] = (),
    writable: bool = False,
) -> None:
    """Makes the folder out of top-level entries of the staged and the live model, copying few.

    A hard link to a live file would make Triton reload it, and a symbolic link into staging would dangle in a
    server that mounts only the repository. A `writable` model is one that may write beside its own files, and so
    gets version folders of its own, with copies of the small files at their top.
    """
    if (store.repository / name).is_dir():
        return
    draft = store.staging / "trial"
    store.discard(draft)
    draft.mkdir(parents=True)

    for entry in set(staged) - _LEFT_OUT:
        _mirror(store.staged / entry, draft / entry, files.link_or_copy, cancel)
    for entry in set(copied) - _LEFT_OUT:
        _mirror(store.live / entry, draft / entry, files.copy_file, cancel)

    for entry in set(live) - _LEFT_OUT:
        parts = [Path(entry)]
        if writable and entry.isdigit():
            (draft / entry).mkdir()
            parts = [Path(entry, child) for child in os.listdir(store.live / entry)]
        for part in parts:
            source = store.live / part
            if writable and source.is_file() and source.stat().st_size <= MIB:
                files.copy_file(source, draft / part, cancel)
            else:
                (draft / part).symlink_to(Path(*[".."] * len(part.parts), store.name, part))
    for entry in empty:
        (draft / entry).mkdir()
    (draft / BYTECODE_CACHE).touch()
    (draft / CONFIG).write_text(_UNPARSABLE, encoding="utf-8")
    files.flush(draft / CONFIG)  # an empty config parses
    os.rename(draft, store.repository / name)


def _mirror(
    source: Path, target: Path, place: Callable[[Path, Path, Cancellation], None], cancel: Cancellation
) -> None:
    if not source.is_dir():
        place(source, target, cancel)
        return
    target.mkdir()
    for path in source.iterdir():
        _mirror(path, target / path.name, place, cancel)
