"""Arranges the files around a conversion: those that the sandbox reads, and those that the operator adds afterwards."""

import codecs
import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from triton_operator.cancellation import Cancellation
from triton_operator.conversion import runtime, settings
from triton_operator.formats.converted import RUNTIME
from triton_operator.prepare.pillow_copy import add_pillow
from triton_operator.repository import files, network_folders
from triton_operator.repository.digest import FileEntry, hash_file
from triton_operator.repository.record import Files

EARLIER = ".earlier-conversion"
"""The folder, beside the source's files, in which the sandbox finds a conversion that it is to prove again."""
MAX_SETTINGS_BYTES = 4 * settings.MAX_BYTES
_TOKENIZERS = "tokenizers.abi3.so"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def readable_source(source: Path, earlier: Mapping[str, Path], spare: Path, cancel: Cancellation) -> Path:
    """Gives the one folder that the sandbox may read: the source itself, or else links to its files in `spare`.

    The links are needed to add the files of an `earlier` conversion, and to replace a JSON file that an editor saved
    with a byte order mark, which the libraries do not read.
    """
    paths = {str(path.relative_to(source)): path for path in source.rglob("*") if path.is_file()}
    marked = {name for name, path in paths.items() if _has_byte_order_mark(path)}
    if not (earlier or marked):
        return source
    for name, path in (paths | {f"{EARLIER}/{name}": path for name, path in earlier.items()}).items():
        (spare / name).parent.mkdir(parents=True, exist_ok=True)
        if name in marked:
            data = path.read_bytes()
            (spare / name).write_text(data.decode(json.detect_encoding(data), "replace"), encoding="utf-8")
        else:  # a link to a published file would make Triton reload it
            (files.link_or_copy if name in paths else files.copy_file)(path, spare / name, cancel)
    return spare


def add_runtime(version: Path, cancel: Cancellation) -> None:
    """Adds the code that serves a text model, with the one library that Triton's image lacks."""
    library = find_spec("tokenizers")
    assert library
    assert library.origin
    _add_code(version, Path(runtime.__file__).parent)
    (version / _TOKENIZERS).write_bytes(Path(library.origin).with_name(_TOKENIZERS).read_bytes())
    _name_network(version, cancel)


def add_image_runtime(version: Path, cancel: Cancellation) -> None:
    """Adds the code that serves an image model, with the library that decodes images."""
    package = Path(runtime.__file__).parent
    _add_code(version, package / "images", package / "backend.py", package / "turns.py")
    add_pillow(version, cancel)
    _name_network(version, cancel)


def _name_network(version: Path, cancel: Cancellation) -> None:
    (version / network_folders.NETWORK_LOCK).write_bytes(b"")
    (version / network_folders.NETWORK_ID).write_text(
        network_folders.id_of(entries_in(version, cancel)), encoding="utf-8"
    )


def add_table_runtime(version: Path) -> None:
    """Adds the code that serves a tabular model."""
    _add_code(version, Path(runtime.__file__).parent / "tables")


def _add_code(version: Path, package: Path, *shared: Path) -> None:
    (version / RUNTIME).unlink(missing_ok=True)  # the sandbox leaves only plain files, under any names
    (version / RUNTIME).mkdir()
    for path in (*package.glob("*.py"), *shared):
        folder = version if path.name == "model.py" else version / RUNTIME
        (folder / path.name).write_bytes(path.read_bytes())


def entries_in(root: Path, cancel: Cancellation) -> Files:
    """Hashes every file below a folder."""
    paths = sorted(filter(Path.is_file, root.rglob("*")))
    return {
        str(path.relative_to(root)): FileEntry(path.stat().st_size, hash_file(path, cancel)) for path in paths
    }


def _has_byte_order_mark(path: Path) -> bool:
    if path.suffix != ".json" or path.stat().st_size > MAX_SETTINGS_BYTES:
        return False
    with path.open("rb") as file:
        return file.read(3).startswith(_BYTE_ORDER_MARKS)
