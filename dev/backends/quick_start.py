"""Shortens the start of the processes in which the tests' Triton runs Python models.

The tests load thousands of models. Triton starts two processes for each, and importing numpy takes most of their
time, although one of the two never sees a tensor. So numpy is imported when it is first used.
"""

import gc
import importlib
import sys
from types import ModuleType


class _LateNumpy(ModuleType):
    def __getattr__(self, name):
        caller = sys._getframe(1)
        # Triton's helpers list the types as they are imported, and numpy takes a type's name in its place.
        if (caller.f_globals["__name__"], caller.f_code.co_name) == (
            "triton_python_backend_utils",
            "<module>",
        ):
            return name
        if sys.modules["numpy"] is self:
            del sys.modules["numpy"]
        return getattr(importlib.import_module("numpy"), name)


gc.set_threshold(100_000)
sys.modules["numpy"] = _LateNumpy("numpy")
