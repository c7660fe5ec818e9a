"""What a model's author and its resource say about it, before anything is inspected."""

from collections.abc import Iterator

from triton_operator import modelconfig
from triton_operator.api.spec import Check, Spec
from triton_operator.errors import StallingError
from triton_operator.modelconfig import ModelConfig

_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY/"
_PLATFORMS = {
    "pytorch_libtorch": "pytorch",
    "libtorch": "pytorch",
    "onnxruntime_onnx": "onnxruntime",
    "tensorrt_plan": "tensorrt",
}


def declared_config(bundled: str | None, spec: Spec) -> ModelConfig | None:
    """The bundled config under spec.config. None for one that does not parse and is to be passed through."""
    try:
        base = modelconfig.parse(bundled or "")
    except StallingError:
        if Check.CONFIG in spec.skip_checks and not spec.config:
            return None
        raise
    return modelconfig.merge(base, spec.config or {})


def backend_of(config: ModelConfig) -> str:
    if config.HasField("ensemble_scheduling"):
        return "ensemble"
    if config.platform == "torch_aoti":  # the PyTorch backend too, but with files of its own
        return "torch_aoti"
    return str(config.backend or _PLATFORMS.get(config.platform, config.platform))


def shared_files(config: ModelConfig) -> Iterator[tuple[str, str]]:
    """The paths, from the model's folder, that a config refers to, each with the field that does."""
    for output in config.output:
        if output.label_filename:
            yield output.label_filename, "label_filename"
    for warmup in config.model_warmup:
        for tensor in warmup.inputs.values():
            if tensor.input_data_file:
                yield f"warmup/{tensor.input_data_file}", "model_warmup"
    if "EXECUTION_ENV_PATH" in config.parameters:
        path = config.parameters["EXECUTION_ENV_PATH"].string_value
        if path.startswith(_MODEL_DIRECTORY):
            yield path.removeprefix(_MODEL_DIRECTORY), "EXECUTION_ENV_PATH"
