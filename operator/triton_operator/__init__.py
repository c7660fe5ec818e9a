"""Gets models into NVIDIA Triton."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triton_operator.errors import ModelError
    from triton_operator.formats.torchscript import TorchScriptStorageManager
    from triton_operator.managers.base import TritonModelStorageManager
    from triton_operator.managers.storage_info import ModelStorageInfo

__all__ = ["ModelError", "ModelStorageInfo", "TorchScriptStorageManager", "TritonModelStorageManager"]

# Every command imports this package, so the library is loaded only when it is asked for.
_MODULES = {
    "ModelError": "errors",
    "ModelStorageInfo": "managers.storage_info",
    "TorchScriptStorageManager": "formats.torchscript",
    "TritonModelStorageManager": "managers.base",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
