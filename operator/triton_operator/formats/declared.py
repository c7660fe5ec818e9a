"""What a model's author and its resource say about it, before anything is inspected."""

from collections.abc import Iterator
from typing import NamedTuple

from triton_operator import modelconfig
from triton_operator.api.spec import Check, Spec
from triton_operator.errors import StallingError
from triton_operator.modelconfig import ModelConfig

_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY/"


def parse_bundled(text: str, spec: Spec) -> ModelConfig:
    return modelconfig.parse(text, allow_placeholders=Check.CONFIG in spec.skip_checks)


def declared_config(bundled: str | None, spec: Spec) -> ModelConfig | None:
    """The bundled config under spec.config. None for one that does not parse and is to be passed through."""
    try:
        base = parse_bundled(bundled or "", spec)
    except StallingError:
        if Check.CONFIG in spec.skip_checks and not spec.config:
            return None
        raise
    return modelconfig.merge(base, spec.config or {})


class SharedFile(NamedTuple):
    path: str
    """From the model's folder."""
    field: str
    least_size: int = 0


def shared_files(config: ModelConfig) -> Iterator[SharedFile]:
    """What a config refers to beside the versions."""
    for path, size in modelconfig.initial_state_files(config):
        yield SharedFile(path, "initial_state", size)
    for output in config.output:
        if output.label_filename:
            yield SharedFile(output.label_filename, "label_filename")
    for warmup in config.model_warmup:
        for tensor in warmup.inputs.values():
            if tensor.input_data_file:
                yield SharedFile(f"warmup/{tensor.input_data_file}", "model_warmup")
    if "EXECUTION_ENV_PATH" in config.parameters:
        path = config.parameters["EXECUTION_ENV_PATH"].string_value
        if path.startswith(_MODEL_DIRECTORY):
            yield SharedFile(path.removeprefix(_MODEL_DIRECTORY), "EXECUTION_ENV_PATH")
