"""A real tritonserver on loopback, and a small client for it.

Its wheel has only the Python backend, so PyTorch and ONNX models are loaded by the stand-ins in
dev/backends/. Set TRITON_BACKEND_DIR to a folder of real backends to use those instead.
"""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

import numpy as np
import urllib3
from numpy.typing import NDArray
from tritonclient import utils as wire  # type: ignore[import-untyped]

from dev import ROOT, tools
from dev.process import HOST, Process, answers, free_port

Mode = Literal["explicit", "poll", "none"]

STAND_INS = ("pytorch", "onnxruntime")
MODE_FLAGS = {"explicit": ["--load-model=*"], "poll": ["--repository-poll-secs=1"], "none": []}
JSON_LENGTH = "Inference-Header-Content-Length"


class InferenceError(Exception):
    """Triton refused a request, or did not answer it."""


class Triton:
    """A tritonserver process on one model repository."""

    def __init__(
        self,
        repository: Path,
        folder: Path,
        mode: Mode = "explicit",
        flags: Sequence[str] = (),
        only_numpy: bool = False,
    ) -> None:
        self.repository = repository
        self.port, self.grpc_port, self.metrics_port = free_port(), free_port(), free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.address = f"{self.url}?grpc={self.grpc_port}"
        """For --triton-url."""
        self._shared_memory = f"triton-{uuid.uuid4().hex}"
        self._http = urllib3.PoolManager(maxsize=32, retries=False, timeout=120)
        # What makes any Triton command line run here, whatever else it says.
        self.local_flags = [
            f"--backend-directory={os.environ.get('TRITON_BACKEND_DIR') or _link_stand_ins(folder)}",
            f"--backend-config=python,shm-region-prefix-name={self._shared_memory}",
            f"--http-address={HOST}",
            f"--http-port={self.port}",
            f"--grpc-address={HOST}",
            f"--grpc-port={self.grpc_port}",
            f"--metrics-address={HOST}",
            f"--metrics-port={self.metrics_port}",
        ]
        self.process = Process(
            [
                tools.binary("tritonserver"),
                f"--model-repository={repository}",
                f"--model-control-mode={mode}",
                *MODE_FLAGS[mode],
                "--exit-on-error=false",
                "--strict-readiness=false",
                "--allow-metrics=false",
                *self.local_flags,
                *flags,
            ],
            folder / "triton.log",
            tools.triton_environment(only_numpy),
        )

    def start(self) -> Self:
        self.repository.mkdir(parents=True, exist_ok=True)
        self.process.start().wait_until_ready(lambda: answers(f"{self.url}/v2/health/ready"))
        return self

    def stop(self) -> None:
        self.process.kill()  # a clean exit takes seconds
        self._http.clear()
        for region in Path("/dev/shm").glob(f"{self._shared_memory}*"):
            region.unlink(missing_ok=True)

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def alive(self) -> bool:
        return self.process.alive

    def log(self) -> str:
        return self.process.output()

    def infer(
        self, model: str, inputs: Mapping[str, NDArray[Any]], version: int | None = None
    ) -> dict[str, NDArray[Any]]:
        blobs = {name: _encode(array) for name, array in inputs.items()}
        tensors = [
            {
                "name": name,
                "datatype": wire.np_to_triton_dtype(array.dtype),
                "shape": array.shape,
                "parameters": {"binary_data_size": len(blobs[name])},
            }
            for name, array in inputs.items()
        ]
        header = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
        response = self._request(
            "POST",
            f"{_model_path(model, version)}/infer",
            b"".join([header, *blobs.values()]),
            {JSON_LENGTH: str(len(header))},
        )
        offset = int(response.headers.get(JSON_LENGTH, len(response.data)))
        outputs = {}
        for tensor in json.loads(response.data[:offset])["outputs"]:
            end = offset + tensor.get("parameters", {}).get("binary_data_size", 0)
            flat = _decode(response.data[offset:end], tensor["datatype"])
            outputs[tensor["name"]], offset = flat.reshape(tensor["shape"]), end
        return outputs

    def load(self, model: str) -> None:
        self._request("POST", f"repository/{_model_path(model)}/load")

    def unload(self, model: str) -> None:
        self._request("POST", f"repository/{_model_path(model)}/unload")

    def index(self) -> list[dict[str, Any]]:
        return list(self._request("POST", "repository/index").json())

    def ready_models(self) -> set[str]:
        return {row["name"] for row in self.index() if row.get("state") == "READY"}

    def executions(self, model: str) -> int:
        """Counts the batches that a model has run."""
        stats = self._request("GET", f"{_model_path(model)}/stats").json()["model_stats"]
        return sum(each["execution_count"] for each in stats)

    def config(self, model: str, version: int | None = None) -> dict[str, Any]:
        return dict(self._request("GET", f"{_model_path(model, version)}/config").json())

    def _request(
        self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> urllib3.BaseHTTPResponse:
        try:
            response = self._http.request(method, f"{self.url}/v2/{path}", body=body or None, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise InferenceError(f"{path}: {error}") from error
        if response.status != 200:
            raise InferenceError(f"{path}: {response.status} {response.data.decode(errors='replace')}")
        return response

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


def _link_stand_ins(folder: Path) -> Path:
    backends = folder / "backends"
    backends.mkdir(parents=True, exist_ok=True)
    # Links, since a copy of the Python backend would lose the libraries that it finds by relative path.
    python = tools.triton_home() / "backends" / "python"
    for target in (python, *(ROOT / "dev" / "backends" / name for name in STAND_INS)):
        (backends / target.name).unlink(missing_ok=True)
        (backends / target.name).symlink_to(target)
    return backends


def _model_path(model: str, version: int | None = None) -> str:
    return f"models/{quote(model, safe='')}" + ("" if version is None else f"/versions/{version}")


def _encode(array: NDArray[Any]) -> bytes:
    if array.size and array.dtype.kind in "OS":
        return bytes(wire.serialize_byte_tensor(array).item())
    return array.tobytes()


def _decode(data: bytes, data_type: str) -> NDArray[Any]:
    if data_type == "BYTES":
        return np.asarray(wire.deserialize_bytes_tensor(data))
    return np.frombuffer(bytearray(data), wire.triton_to_np_dtype(data_type))
