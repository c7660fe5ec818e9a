"""Finds the manager of each format.

The `Format` enum, from which the CRD is generated, is the registry: its line `ONNX = "onnx"` stands for
`MANAGER` in `formats/onnx.py`.
"""

from collections.abc import Sequence
from importlib import import_module

from triton_operator.api.spec import Format
from triton_operator.formats.base import FormatManager
from triton_operator.managers.storage_info import ModelStorageInfo

FORMATS: dict[Format, type[FormatManager]] = {
    format: import_module(f"{__package__}.{format}").MANAGER for format in Format
}


def manager_for(
    format: Format, storage_info: ModelStorageInfo, *, artifacts: Sequence[str] = ()
) -> FormatManager:
    """Makes a format's manager. Given `artifacts`, is_model_deployed() requires those, not the usual files."""
    return FORMATS[format](storage_info, artifacts=artifacts)
