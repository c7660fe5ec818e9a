"""The folders from which Triton loads a change under a name that no client uses.

Such a folder lies in the repository, beside the model's. Its config.pbtxt does not parse, so a server loads the folder
only when the load call brings a config. Its name starts with a dot, which no model's name can.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from triton_operator.cancellation import Cancellation
from triton_operator.errors import StallingError
from triton_operator.limits import MIB
from triton_operator.repository import files
from triton_operator.repository.digest import hash_value
from triton_operator.repository.hidden_folders import model_in
from triton_operator.repository.record import BYTECODE_CACHE, CONFIG
from triton_operator.repository.store import ModelStore

_PREFIX = ".trial-"
_UNPARSABLE = "This folder is a trial. This file does not parse, so that a starting server leaves it alone.\n"
_LABEL = ".triton-operator-trial"
# A server with --model-config-name would find a config that parses in `configs`.
_LEFT_OUT = {CONFIG, BYTECODE_CACHE, "configs"}


def name_for(model: str, content: object) -> str:
    """Names a trial of a model, always alike for the same `content`. The result fits in 255 bytes."""
    return f"{_PREFIX}{model}-{hash_value(content)[:7]}"


def model_of(name: str) -> str:
    """Gives the model that a trial belongs to. Any other name is returned as it is."""
    return model_in(name, _PREFIX)


def present(store: ModelStore) -> list[str]:
    """Names the model's trials that have a folder."""
    return store.hidden_folders.of_model(_PREFIX, store.name)


def create(
    store: ModelStore,
    name: str,
    cancel: Cancellation,
    *,
    staged: Collection[str] = (),
    live: Collection[str] = (),
    copied: Collection[str] = (),
    unlinked: Collection[str] = (),
    empty: Collection[str] = (),
    written: Mapping[str, bytes] = {},
    writable: bool = False,
    label: str = "",
) -> None:
    """Makes a trial's folder, unless it exists.

    `staged`, `live`, `copied` and `empty` name top-level entries. Staged entries get hard links, because a symbolic
    link into staging would dangle in a server that mounts only the repository. Live entries get symbolic links,
    because a hard link would make Triton reload the served model. The files in `written` get that content instead,
    and the files in `unlinked` are copied.

    A `writable` model may write beside its own files. It gets version folders of its own, with copies of the small
    files at their top. `label` is kept for `label_of`.
    """
    if (store.repository / name).is_dir():
        return
    draft = store.staging / "trial"
    store.discard(draft)
    draft.mkdir(parents=True)

    for entry in set(staged) - _LEFT_OUT:
        _replicate(store.staged / entry, draft / entry, files.link_or_copy, cancel)
    for entry in set(copied) - _LEFT_OUT:
        _replicate(store.live / entry, draft / entry, files.copy_file, cancel)
    for entry in set(live) - _LEFT_OUT:
        _link_live(store, draft, Path(entry), cancel, writable=writable)
    for path in unlinked:
        _copy_over_link(store, draft, Path(path), cancel, is_staged=path.partition("/")[0] in staged)
    for entry in empty:
        (draft / entry).mkdir()
    for path, content in written.items():
        _write(store, draft, Path(path), content)
    _write(store, draft, Path(_LABEL), label.encode())
    (draft / BYTECODE_CACHE).touch()
    (draft / CONFIG).write_text(_UNPARSABLE, encoding="utf-8")
    files.flush(draft / CONFIG)  # an empty config parses
    os.rename(draft, store.repository / name)
    store.hidden_folders.add(name)


def label_of(store: ModelStore, name: str) -> str:
    """Returns the label of a trial's folder, or nothing if it has none."""
    try:
        return (store.repository / name / _LABEL).read_text(encoding="utf-8", errors="replace")
    except FileNotFoundError:
        return ""


def relabel(store: ModelStore, name: str, label: str) -> None:
    files.write_atomically(store.repository / name / _LABEL, label)


@contextmanager
def with_config(store: ModelStore, name: str, text: str) -> Iterator[None]:
    """Gives a trial's folder a real config.pbtxt during the block. A server that starts meanwhile loads the trial."""
    files.write_atomically(store.repository / name / CONFIG, text)
    try:
        yield
    finally:
        files.write_atomically(store.repository / name / CONFIG, _UNPARSABLE)


def _link_live(store: ModelStore, draft: Path, entry: Path, cancel: Cancellation, *, writable: bool) -> None:
    parts = [entry]
    if writable and entry.name.isdigit():
        (draft / entry).mkdir()
        parts = [entry / child for child in os.listdir(store.live / entry)]
    for part in parts:
        source = store.live / part
        if writable and source.is_file() and source.stat().st_size <= MIB:
            files.copy_file(source, draft / part, cancel)
        else:
            _symlink(store, draft, part)


def _symlink(store: ModelStore, draft: Path, path: Path) -> None:
    """Links to a served file or folder. The link resolves once the draft has moved into the repository."""
    (draft / path).symlink_to(Path(*[".."] * len(path.parts), store.name, path))


def _copy_over_link(
    store: ModelStore, draft: Path, path: Path, cancel: Cancellation, *, is_staged: bool
) -> None:
    """Replaces a link with a copy.

    If there is no room, a hard link or a link to the file's folder stays, since ONNX Runtime accepts those.
    """
    source = (store.staged if is_staged else store.live) / path
    try:
        files.require_space(draft, source.stat().st_size)
    except StallingError:
        if (draft / path).is_symlink():
            raise
        return
    files.copy_file(source, _vacated(store, draft, path), cancel)


def _write(store: ModelStore, draft: Path, path: Path, content: bytes) -> None:
    _vacated(store, draft, path).write_bytes(content)


def _vacated(store: ModelStore, draft: Path, path: Path) -> Path:
    """Makes room for a new file in the draft, so that no write goes through a link into a served or a staged file."""
    for folder in reversed(path.parents[:-1]):
        if (draft / folder).is_symlink():
            (draft / folder).unlink()
            (draft / folder).mkdir()
            for child in os.listdir(store.live / folder):
                _symlink(store, draft, folder / child)
        (draft / folder).mkdir(exist_ok=True)
    (draft / path).unlink(missing_ok=True)
    return draft / path


def _replicate(
    source: Path, target: Path, place: Callable[[Path, Path, Cancellation], None], cancel: Cancellation
) -> None:
    if not source.is_dir():
        place(source, target, cancel)
        return
    target.mkdir()
    for path in source.iterdir():
        _replicate(path, target / path.name, place, cancel)
