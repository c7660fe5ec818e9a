"""The manager of each format."""

from collections.abc import Sequence

from triton_operator.api.spec import Format
from triton_operator.managers.custom import CustomStorageManager
from triton_operator.managers.ensemble import EnsembleStorageManager
from triton_operator.managers.format_manager import FormatManager
from triton_operator.managers.onnx import OnnxStorageManager
from triton_operator.managers.other import OtherStorageManager
from triton_operator.managers.python import PythonStorageManager
from triton_operator.managers.pytorch import PyTorchStorageManager
from triton_operator.managers.storage_info import ModelStorageInfo
from triton_operator.managers.tensorrt import TensorRTStorageManager
from triton_operator.managers.torchscript import TorchScriptStorageManager

MANAGERS: dict[Format, type[FormatManager]] = {
    Format.TORCHSCRIPT: TorchScriptStorageManager,
    Format.PYTORCH: PyTorchStorageManager,
    Format.ONNX: OnnxStorageManager,
    Format.PYTHON: PythonStorageManager,
    Format.TENSORRT: TensorRTStorageManager,
    Format.CUSTOM: CustomStorageManager,
    Format.ENSEMBLE: EnsembleStorageManager,
    Format.OTHER: OtherStorageManager,
}


def manager_for(
    format: Format, storage_info: ModelStorageInfo, *, artifacts: Sequence[str] = ()
) -> FormatManager:
    """With `artifacts`, is_model_deployed() requires those files rather than the format's usual ones."""
    return MANAGERS[format](storage_info, artifacts=artifacts)
