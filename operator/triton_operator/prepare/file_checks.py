"""Checks that a model's folder has what its config needs, and that its alternative configs are sound."""

import os
from pathlib import Path

from triton_operator import modelconfig
from triton_operator.api.spec import Format
from triton_operator.errors import Reason, StallingError, invalid_artifact
from triton_operator.formats.base import FormatManager
from triton_operator.formats.declared import shared_files
from triton_operator.limits import Limits
from triton_operator.modelconfig import ModelConfig, backend_of
from triton_operator.modelconfig.problems import invalid


def check_files(
    manager: FormatManager, format: Format, model_dir: Path, folder: Path, declared: ModelConfig
) -> None:
    backend = backend_of(declared)
    if manager.backend and backend not in ("", manager.backend):
        raise invalid(f"The format is {format}, but the config is for {backend}. Correct one of them.")
    start = len(f"{folder}/")
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    files = {path[start:]: path for path in paths}
    manager.check_files(files, declared, "The model")
    for path, field, least_size in shared_files(declared):
        target = Path(os.path.normpath(model_dir / path))
        if not (target.is_relative_to(os.path.normpath(model_dir)) and os.path.exists(target)):
            raise invalid_artifact(
                f"The config's {field} needs {path!r} beside the versions, and the source has no such "
                "file there. Upload it, or correct the config.",
            )
        if least_size and not (target.is_file() and target.stat().st_size >= least_size):
            raise invalid_artifact(
                f"The config's {field} needs {path!r} to be a file of at least {least_size} bytes. "
                "Upload the whole file, or correct the dims and the data type.",
            )


def check_alternatives(model_dir: Path, name: str, limits: Limits) -> None:
    """Triton takes one of these for the config under --model-config-name. It fills in a missing name."""
    paths = sorted(filter(Path.is_file, model_dir.glob("configs/*.pbtxt")))
    if sum(path.stat().st_size for path in paths) > limits.max_config_bytes:
        raise StallingError(
            Reason.LIMIT_EXCEEDED,
            f"The files in configs/ have over {limits.max_config_bytes} bytes. "
            "Leave some out, or raise --max-config-bytes.",
        )
    for path in paths:
        origin = f"configs/{path.name}"
        text = modelconfig.read_text(path, limits, origin)
        config = modelconfig.parse(text, origin)
        if config.name not in ("", name):
            raise invalid(
                f"{origin} names the model {config.name!r}, but it is {name!r}. "
                "Remove that name, or leave the file out with source.exclude."
            )
        modelconfig.validate(config, text=text, origin=origin)
