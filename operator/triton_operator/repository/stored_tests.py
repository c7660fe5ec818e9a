"""A model's tests as the volume keeps them: the files that they name, and an ensemble's for its members' trials."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, ValidationError

from triton_operator.api.tensors import ModelTest
from triton_operator.inspection.npz import AnyTest, FileTest
from triton_operator.repository import files
from triton_operator.repository.digest import hash_file, hash_value
from triton_operator.repository.store import ModelStore

_LIST = "tests.json"


def path_of(store: ModelStore, file: str) -> Path:
    return store.tests / f"{hash_value(file)}.npz"


def with_files(store: ModelStore, tests: Sequence[ModelTest]) -> tuple[AnyTest, ...]:
    return tuple(
        FileTest(test, path_of(store, test.file)) if test.file else test.in_tensors() for test in tests
    )


def lacks_files(store: ModelStore, tests: Sequence[ModelTest]) -> bool:
    return any(test.file and not path_of(store, test.file).is_file() for test in tests)


def prune(store: ModelStore, tests: Sequence[ModelTest]) -> None:
    wanted = {path_of(store, test.file) for test in (*tests, *load(store)) if test.file}
    for path in set(store.tests.glob("*.npz")) - wanted:
        path.unlink()


def save(store: ModelStore, tests: Sequence[ModelTest]) -> None:
    store.tests.mkdir(parents=True, exist_ok=True)
    files.write_atomically(store.tests / _LIST, _adapter().dump_json(list(tests)).decode())


def load(store: ModelStore) -> list[ModelTest]:
    """Reads an ensemble's tests. A damaged list is empty until the ensemble's next pass."""
    try:
        return _adapter().validate_json((store.tests / _LIST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return []


def identity(store: ModelStore) -> list[str]:
    return [hash_file(path) for path in sorted(store.tests.glob("[!.]*"))]


@cache
def _adapter() -> TypeAdapter[list[ModelTest]]:
    return TypeAdapter(list[ModelTest], config=ConfigDict(ser_json_inf_nan="constants"))
