"""Keeps a released import path of the library working. The class lives with the other formats."""

from triton_operator.formats.torchscript import TorchScriptStorageManager

__all__ = ["TorchScriptStorageManager"]
