"""Takes out of the image's virtual environment what the operator never runs, and compiles what it does."""

import importlib
import pkgutil
import re
import shutil
import sysconfig
from pathlib import Path
from typing import get_args

UNUSED = (
    "setuptools/tests",
    "torch/include",
    "torch/share",
    "torch/test",
    "torch/bin/*",
    "torch/lib/lib*test.so",
    "torch/lib/libaoti_custom_ops.so",
    "torch/lib/libbackend_with_compiler.so",
    "onnxruntime/capi/libonnxruntime.so*",  # for C programs; the Python module holds a second copy
    "onnxruntime/quantization",
    "onnxruntime/tools",
    "onnxruntime/transformers",
    "onnx/backend/test",
    "kubernetes/aio",
    "botocore/data/*/",
    "hf_xet*",  # files come from the Hub over plain HTTP
    "numpy/*/tests",
    "pandas/tests",
    "pyarrow/include",
    "pyarrow/tests",
    # Only local Parquet files are read.
    *(f"pyarrow/*_{part}*.so*" for part in ("flight", "s3", "gcs", "azure")),
    "scipy/**/tests",
    "skops/**/tests",
    "sklearn/**/tests",
    "sympy/**/tests",
    "networkx/**/tests",
)
# torch looks for the first on import. The others are the AWS services that give files and credentials.
KEPT = {"torch_shm_manager", "s3", "sts", "sso", "sso-oidc", "signin"}


def main() -> None:
    packages = Path(sysconfig.get_path("purelib"))
    for path in [path for pattern in UNUSED for path in packages.glob(pattern) if path.name not in KEPT]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()

    # A pod's root is read-only, so whatever is not compiled here is compiled at each start.
    import triton_operator

    for module in pkgutil.walk_packages(triton_operator.__path__, "triton_operator."):
        # Only Triton can import the modules that this leaves out.
        if not re.fullmatch(r".*\.runtime\.((\w+\.)?model|backend)", module.name):
            importlib.import_module(module.name)
    from triton_operator.conversion.export import mlflow_loader
    from triton_operator.conversion.recipe import ConverterName
    from triton_operator.formats.registry import FORMATS
    from triton_operator.sandbox.work import warm_up

    for library in {
        *(manager.library for manager in FORMATS.values() if manager.library),
        *get_args(ConverterName),
    }:
        warm_up(library)
    for flavour in ("pytorch", "transformers", "sklearn", "xgboost", "lightgbm"):
        mlflow_loader.flavour(flavour)
    for name in ("tritonclient.grpc", "pip._internal.commands.download"):
        importlib.import_module(name)


if __name__ == "__main__":
    main()
