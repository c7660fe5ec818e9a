"""A model, and its digest as the b3sum command in docs/sources.md prints it."""

from triton_operator.limits import MIB

PINNED = {
    "config.pbtxt": b"""\
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
""",
    "model.py": b"class TritonPythonModel:\n    def execute(self, requests):\n        return []\n",
    "weights.bin": b"0123456" * (9 * MIB // 7),  # more than one part
    "data/a b+%41#é.txt": b"a",
    "data/empty": b"",
    "data.txt": b"sorts before data/",
    "Z.txt": b"sorts first",
    "README.md": b"does not count",
}
DIGEST = "blake3:b841256ec9e84aba2a535b60971633180bc315b29ea1f856c0ca689e71374744"
