"""Tests whose tensors are in an .npz file."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from triton_operator.api.tensors import ModelTest, Tensor
from triton_operator.api.uri import shown
from triton_operator.errors import Reason, StallingError, invalid_artifact
from triton_operator.limits import MIB

MAX_FILE_BYTES = 64 * MIB
_MAX_VALUES = 2_000_000
_MAX_ARRAYS = 64
_SAVE = "Save it with numpy.savez(file, NAME=array, ...)"


@dataclass(frozen=True)
class FileTest:
    """A test that has a file. Only the model's signature tells which of its arrays are inputs."""

    test: ModelTest
    path: Path

    def read(self) -> dict[str, Any]:
        """Gives the arrays by name, or refuses the file."""
        import numpy as np  # most operators never need it

        try:
            with zipfile.ZipFile(self.path) as archive:
                entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > MAX_FILE_BYTES or len(entries) > _MAX_ARRAYS:
                raise self.too_large()
            with np.load(self.path, allow_pickle=False) as file:
                arrays = dict(file)
        except (StallingError, FileNotFoundError):
            raise
        except Exception as error:
            if "allow_pickle" in str(error):
                raise self._refuse(
                    f"holds pickled objects, which are never opened. {_SAVE}, with text as dtype=str"
                ) from None
            raise self._refuse(f"is not a readable .npz ({error}). {_SAVE}") from None
        for name, array in arrays.items():
            if not isinstance(array, np.ndarray) or array.dtype.kind not in "biufSU":
                raise self._refuse(f"has {name!r}, which is not an array of numbers or text. {_SAVE}")
        if sum(array.size for array in arrays.values()) > _MAX_VALUES:
            raise self.too_large()
        return arrays

    def for_model(self, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> ModelTest:
        """Makes an ordinary test for a model with these tensors, each given as its name and type."""
        arrays = self.read()
        given = [name for name in arrays if name in inputs]
        expected = [name for name in arrays if name in outputs and name not in inputs]
        if not (given and expected) or len(given) + len(expected) < len(arrays):
            raise StallingError(
                Reason.TEST_FAILED,
                f"{self._subject} has the arrays {', '.join(arrays) or '(none)'}, but the model takes "
                f"{', '.join(inputs)} and gives {', '.join(outputs)}. {_SAVE}, under those names.",
            )
        tensors = {
            "inputs": [self._tensor(name, arrays[name], inputs[name]) for name in given],
            "outputs": [self._tensor(name, arrays[name], outputs[name]) for name in expected],
        }
        return self.test.model_copy(update={"file": None, **tensors})

    def too_large(self) -> StallingError:
        return StallingError(
            Reason.LIMIT_EXCEEDED,
            f"{self._subject} has more than {MAX_FILE_BYTES // MIB} MiB, {_MAX_VALUES} values or "
            f"{_MAX_ARRAYS} arrays. Split it into several tests.",
        )

    def _tensor(self, name: str, array: Any, data_type: Any) -> Tensor:
        """Gives an array the model's type, since numpy's defaults are FP64 and INT64."""
        values = array.ravel().tolist()
        if array.dtype.kind == "S":
            values = [value.decode(errors="surrogateescape") for value in values]
        tensor = Tensor.model_construct(name=name, data_type=data_type, shape=list(array.shape), data=values)
        for value in values:
            if not tensor.holds(value):
                raise StallingError(
                    Reason.TEST_FAILED,
                    f"{self._subject} has {value!r} in {name!r}, which the model's {data_type} cannot hold.",
                )
        return tensor

    @property
    def _subject(self) -> str:
        return f"The file {shown(self.test.file or '')} of test {self.test.name!r}"

    def _refuse(self, problem: str) -> StallingError:
        return invalid_artifact(f"{self._subject} {problem}.")


AnyTest = ModelTest | FileTest
