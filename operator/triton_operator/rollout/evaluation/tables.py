"""Reads a file of data in chunks of rows, so that memory does not grow with the file."""

import json
import math
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from triton_operator.errors import ModelError
from triton_operator.limits import MIB
from triton_operator.rollout.evaluation.task import unusable

Array = NDArray[Any]

CHUNK_ROWS, CHUNK_BYTES = 4096, MIB
MAX_ROW_BYTES = 32 * MIB
_MAX_TRANSPOSED_BYTES = 256 * MIB
_ROWS_THAT_NAME_COLUMNS = 1000


@dataclass(frozen=True)
class Chunk:
    """Some consecutive rows. Text, gaps and lists of unequal length are held in arrays of Python objects."""

    first: int
    """The number of the first row. The file's first row of data is 1."""
    rows: int
    columns: dict[str, Array]


def objects(values: Sequence[Any]) -> Array:
    return np.fromiter(values, object, len(values))


class Table:
    """A file of data. A subclass reads one file format."""

    advice = ""
    """How to save a file that can be read."""

    def __init__(self, path: Path, expected: Collection[str]) -> None:
        """`expected` are the names that the file's columns should have."""
        self.path = path
        with self._reading():
            self.names = self._read_names(expected) if path.stat().st_size else []

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        first = 1
        with self._reading():
            for rows, columns in self._read(names) if self.names else ():
                yield Chunk(first, rows, columns)
                first += rows

    def number(self, text: str) -> float:
        """Reads a number that the file holds as text. Raises ValueError if the text is no number."""
        return float(text)

    def _read_names(self, expected: Collection[str]) -> list[str]:
        raise NotImplementedError

    def _read(self, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Array]]]:
        """Yields the number of rows and the named columns of each chunk."""
        raise NotImplementedError

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ModelError, FileNotFoundError, MemoryError):
            raise
        except Exception as error:
            raise unusable(f"The file cannot be read ({type(error).__name__}). {self.advice}") from None


class ParquetTable(Table):
    """A .parquet file."""

    advice = "Save it as Parquet again."

    def _open(self) -> Any:
        from pyarrow import parquet

        return parquet.ParquetFile(self.path, buffer_size=MIB, pre_buffer=False)

    def _read_names(self, expected: Collection[str]) -> list[str]:
        with self._open() as file:
            return [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]

    def _read(self, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Array]]]:
        with self._open() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            widest = max((_row_bytes(group) for group in groups if group.num_rows), default=1)
            rows = int(min(CHUNK_ROWS, max(1, CHUNK_BYTES // widest)))
            for batch in file.iter_batches(rows, columns=list(names), use_threads=False):
                yield batch.num_rows, {name: _from_arrow(batch[name]) for name in names}


def _row_bytes(group: Any) -> float:
    """Estimates the size of a row of a Parquet row group in memory, where repeated values are not compressed."""
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    return float(max(1, max(group.total_byte_size, 8 * values) / group.num_rows))


def _from_arrow(column: Any) -> Array:
    from pyarrow import types

    shape, values = [len(column)], column
    while not values.null_count and hasattr(values.type, "value_field") and not types.is_map(values.type):
        sizes = (
            np.diff(np.from_dlpack(values.offsets)) if hasattr(values, "offsets") else [values.type.list_size]
        )
        if len(set(sizes)) != 1:
            break
        shape, values = [*shape, int(sizes[0])], values.flatten()
    if not values.null_count and (types.is_integer(values.type) or types.is_floating(values.type)):
        return np.from_dlpack(values).reshape(shape)  # to_numpy would import pandas
    return objects(column.to_pylist())


class JsonLinesTable(Table):
    """A .jsonl file, with an object for each row."""

    advice = "Save it as UTF-8, with one JSON object on each line."

    def _records(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Yields each line's object and length."""
        with self.path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES), ""), 1):
                try:
                    record = json.loads(line) if line.strip() else {}
                except ValueError:
                    record = None
                if not isinstance(record, dict):
                    raise unusable(
                        f"Line {number} is not a JSON object of at most {MAX_ROW_BYTES // MIB} MiB. {self.advice}"
                    )
                if record:
                    yield record, len(line)

    def _read_names(self, expected: Collection[str]) -> list[str]:
        first = islice(self._records(), _ROWS_THAT_NAME_COLUMNS)
        return list(dict.fromkeys(name for record, _ in first for name in record))

    def _read(self, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Array]]]:
        return in_chunks(names, (([*map(record.get, names)], size) for record, size in self._records()))


def in_chunks(
    names: Sequence[str], rows: Iterator[tuple[list[Any], int]]
) -> Iterator[tuple[int, dict[str, Array]]]:
    """Gathers rows into the columns of chunks. Each row comes with its size in the file."""
    while True:
        chunk, size = [], 0
        for row, row_size in rows:
            chunk.append(row)
            size += row_size
            if len(chunk) == CHUNK_ROWS or size > CHUNK_BYTES:
                break
        if not chunk:
            return
        yield len(chunk), dict(zip(names, map(objects, zip(*chunk, strict=True)), strict=True))


class NpzTable(Table):
    """An .npz file, with an array for each column."""

    advice = "Save it with numpy.savez(file, NAME=array, ...), with text as dtype=str."

    def _read_names(self, expected: Collection[str]) -> list[str]:
        with zipfile.ZipFile(self.path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]

    def _read(self, names: Sequence[str]) -> Iterator[tuple[int, dict[str, Array]]]:
        with zipfile.ZipFile(self.path) as archive, ExitStack() as stack:
            arrays = {
                name: _StoredArray(name, stack.enter_context(archive.open(f"{name}.npy")))
                for name in names or self.names[:1]
            }
            lengths = {name: array.shape[0] for name, array in arrays.items()}
            if len(set(lengths.values())) > 1:
                listed = ", ".join(f"{name} has {rows}" for name, rows in lengths.items())
                raise unusable(f"The arrays differ in their number of rows: {listed}.")
            total, width = max(lengths.values()), sum(array.row_bytes for array in arrays.values())
            step = min(CHUNK_ROWS, max(1, CHUNK_BYTES // max(1, width)))
            for start in range(0, total, step):
                rows = min(step, total - start)
                yield rows, {name: arrays[name].read(start, rows) for name in names}


class _StoredArray:
    """One array of an .npz file, which is read from its first row to its last."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        npy = np.lib.format
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, by_column, self._dtype = header(file)
        self._file, self._whole = file, None
        self.row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize
        if self._dtype.kind not in "biufSU" or not self.shape or self.row_bytes > MAX_ROW_BYTES:
            raise unusable(
                f"The array {name} does not have rows of numbers or text, of at most {MAX_ROW_BYTES // MIB} MiB "
                f"each. {NpzTable.advice}"
            )
        if by_column:
            if (size := self.shape[0] * self.row_bytes) > _MAX_TRANSPOSED_BYTES:
                raise unusable(f"The array {name} is stored by column. Save numpy.ascontiguousarray({name}).")
            self._whole = np.frombuffer(file.read(size), self._dtype).reshape(self.shape, order="F")

    def read(self, start: int, rows: int) -> Array:
        if self._whole is not None:
            return self._whole[start : start + rows]
        return np.frombuffer(self._file.read(rows * self.row_bytes), self._dtype).reshape(
            rows, *self.shape[1:]
        )
