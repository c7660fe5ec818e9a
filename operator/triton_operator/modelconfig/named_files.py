"""Lists the files that a config names: labels, warm-up data, initial states and a packed Python environment."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from triton_operator.modelconfig.proto import ModelConfig
from triton_operator.modelconfig.scheduler_rules import initial_state_files

_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY/"


class NamedFile(NamedTuple):
    """A file that a config needs, with the field that names it."""

    path: str
    """The path, relative to the model's directory."""
    field: str
    least_size: int = 0


def own_files(config: ModelConfig, model: str) -> Iterator[NamedFile]:
    """Lists the files that a config needs in the model's own directory."""
    for path, size in initial_state_files(config):
        yield NamedFile(path, "initial_state", size)
    for output in config.output:
        if output.label_filename:
            yield NamedFile(output.label_filename, "label_filename")
    for warmup in config.model_warmup:
        for tensor in warmup.inputs.values():
            if tensor.input_data_file:
                yield NamedFile(f"warmup/{tensor.input_data_file}", "model_warmup")
    folder, path = _environment(config, model)
    if folder == model and path:
        yield NamedFile(path, "EXECUTION_ENV_PATH")


def borrowed_files(config: ModelConfig, model: str) -> dict[str, str]:
    """Finds the files that a config needs from other folders of the repository. Maps each folder to the path in it."""
    folder, path = _environment(config, model)
    return {folder: path} if folder not in (model, "", ".", "..") else {}


def _environment(config: ModelConfig, model: str) -> tuple[str, str]:
    """Finds the packed Python environment: a folder of the repository, and the path in it."""
    parameter = config.parameters.get("EXECUTION_ENV_PATH")
    if not (parameter and parameter.string_value.startswith(_MODEL_DIRECTORY)):
        return "", ""
    path = posixpath.normpath(f"{model}/{parameter.string_value.removeprefix(_MODEL_DIRECTORY)}")
    folder, _, below = path.partition("/")
    return folder, below
