"""Runs spec.tests against a server. Tensors travel as bytes, since Triton's JSON has no FP16, BF16 or NaN."""

import json
import struct
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from triton_operator.api.tensors import ModelTest, Tensor
from triton_operator.errors import Reason, StallingError
from triton_operator.serving.replica import Refused, Replica

_HEADER_LENGTH = "Inference-Header-Content-Length"
_TIMEOUT = 120.0
_CODES = {
    "BOOL": "?", "UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q",
    "INT8": "b", "INT16": "h", "INT32": "i", "INT64": "q", "FP16": "e", "FP32": "f", "FP64": "d",
}  # fmt: skip


def run_tests(replica: Replica, model: str, version: int, tests: Sequence[ModelTest]) -> None:
    for test in tests:
        try:
            problem = test.mismatch(_infer(replica, model, version, test))
        except (Refused, OverflowError) as error:
            problem = str(error)
        if problem:
            raise StallingError(
                Reason.TEST_FAILED,
                f"Test {test.name!r} failed on Triton at {replica.url}: {problem}. Fix the model or the test.",
            )


def _infer(replica: Replica, model: str, version: int, test: ModelTest) -> dict[str, Tensor]:
    """Only values that the test compares are unpacked, so that its own size bounds the memory they take."""
    payloads = [_pack(tensor) for tensor in test.inputs]
    described = [
        {
            "name": tensor.name,
            "datatype": "BYTES" if tensor.is_text else tensor.data_type,
            "shape": tensor.shape,
            "parameters": {"binary_data_size": len(payload)},
        }
        for tensor, payload in zip(test.inputs, payloads, strict=True)
    ]
    # A test is a whole sequence of one request, which stateless models ignore.
    parameters = {
        "sequence_id": 2**62,
        "sequence_start": True,
        "sequence_end": True,
    }
    wanted = [
        {"name": name, "parameters": {"binary_data": True}} for name in {each.name for each in test.outputs}
    ]
    compared = [(tensor.name, tensor.shape) for tensor in test.outputs if tensor.data is not None]
    header = json.dumps({"inputs": described, "outputs": wanted, "parameters": parameters}).encode()
    response = replica.request(
        "POST",
        f"models/{quote(model)}/versions/{version}/infer",
        body=header + b"".join(payloads),
        headers={_HEADER_LENGTH: str(len(header)), "Content-Type": "application/octet-stream"},
        timeout=_TIMEOUT,
    )
    offset = int(response.headers.get(_HEADER_LENGTH, len(response.data)))
    outputs = {}
    for output in json.loads(response.data[:offset])["outputs"]:
        size = output.get("parameters", {}).get("binary_data_size", 0)
        data = None
        if (output["name"], output["shape"]) in compared:
            data = _unpack(output["datatype"], response.data[offset : offset + size])
        offset += size
        outputs[output["name"]] = Tensor.model_construct(
            name=output["name"], data_type=output["datatype"], shape=output["shape"], data=data
        )
    return outputs


def _pack(tensor: Tensor) -> bytes:
    data = tensor.data or []
    if tensor.is_text:
        return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, data))
    if tensor.data_type == "BF16":
        return b"".join(struct.pack("<f", value)[2:] for value in data)
    values = map(int, data) if "INT" in tensor.data_type else data
    return struct.pack(f"<{len(data)}{_CODES[tensor.data_type]}", *values)


def _unpack(data_type: str, payload: bytes) -> list[Any]:
    if data_type == "BF16":
        return [struct.unpack("<f", b"\0\0" + half)[0] for (half,) in struct.iter_unpack("2s", payload)]
    if data_type != "BYTES":
        return [value for (value,) in struct.iter_unpack(f"<{_CODES[data_type]}", payload)]
    texts, offset = [], 0
    while offset < len(payload):
        (length,) = struct.unpack_from("<I", payload, offset)
        offset += 4 + length
        texts.append(payload[offset - length : offset].decode(errors="replace"))
    return texts
