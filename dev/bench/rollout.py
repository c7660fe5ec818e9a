"""What a rollout costs clients: the first request after it, and the requests to other models during a load."""

import http.client
import json
import os
import statistics
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from dev import pretrained
from dev.minio import Minio
from dev.process import HOST
from dev.running import COMMAND
from dev.samples import model_manifest, python_scaler, torchscript_scaler, upload
from dev.triton import Triton

RUNS, LATER_REQUESTS = 5, 20
CONNECTIONS, LOAD_SECONDS = 32, 4


class _Stack:
    def __init__(self, minio: Minio, triton: Triton) -> None:
        self.minio, self.triton, self.bucket = minio, triton, minio.create_bucket("models")

    def publish(self, uri: str, address: str, **spec: Any) -> str:
        name = uuid.uuid4().hex
        subprocess.run(
            [COMMAND, "sync", "-f", "-", "--volume", self.triton.repository.parent, "--triton-url", address],
            input=json.dumps(model_manifest(name, uri, source={"secretRef": None}, **spec)).encode(),
            env=os.environ | self.minio.environment(),
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return name


def run() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Minio(Path(folder, "minio")) as minio,
        Triton(Path(folder, "volume/repository"), Path(folder, "triton")) as triton,
    ):
        stack = _Stack(minio, triton)
        _first_requests(stack)
        _slow_load(stack)


def _first_requests(stack: _Stack) -> None:
    tokens = dict.fromkeys(("input_ids", "attention_mask"), np.ones((1, 16), np.int64))
    types = {"token_type_ids": np.zeros((1, 16), np.int64)}
    image = {"pixel_values": np.ones((1, 3, 224, 224), np.float32)}
    models = {
        "A small traced model": ("small.pt", torchscript_scaler(2), {"x": np.ones((1, 3), np.float32)}),
        "MiniLM, TorchScript": ("minilm.pt", pretrained.minilm_torchscript().read_bytes(), tokens),
        "MiniLM, ONNX": ("minilm.onnx", pretrained.minilm_onnx().read_bytes(), tokens | types),
        "ResNet-50, TorchScript": ("resnet.pt", pretrained.resnet50_torchscript().read_bytes(), image),
    }
    print(
        f"The first request's time over the median of the next {LATER_REQUESTS}; medians of {RUNS} rollouts.\n"
    )
    print("| Model | With the warm-up | With `modelWarmup: []` |\n|---|---|---|")
    for label, (key, content, inputs) in models.items():
        stack.bucket.put(key, content)
        runs = [
            [
                _first_request(stack, stack.bucket.uri(key), inputs, config)
                for config in ({}, {"modelWarmup": []})
            ]
            for _ in range(RUNS)
        ]
        ratios = (f"{statistics.median(column):.1f}" for column in zip(*runs, strict=True))
        print(f"| {label} | {' | '.join(ratios)} |", flush=True)


def _first_request(stack: _Stack, uri: str, inputs: dict[str, Any], config: dict[str, Any]) -> float:
    name, seconds = stack.publish(uri, stack.triton.address, config=config), []
    stack.triton.index()  # opens the client's connection
    for _ in range(1 + LATER_REQUESTS):
        time.sleep(0.05)  # so that the later requests, like the first, find idle cores
        began = time.perf_counter()
        stack.triton.infer(name, inputs)
        seconds.append(time.perf_counter() - began)
    stack.triton.unload(name)
    return seconds[0] / statistics.median(seconds[1:])


def _slow_load(stack: _Stack) -> None:
    triton = stack.triton
    other = stack.publish(upload(stack.bucket, "other", python_scaler(1)), triton.address)
    slow = upload(stack.bucket, "slow", python_scaler(1, on_load=f"import time; time.sleep({LOAD_SECONDS})"))
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 1, 1]}]})
    print(f"\n{CONNECTIONS} kept connections ask one model while another takes {LOAD_SECONDS} s to load.\n")
    print("| Loaded over | Connections that waited over 1 s | The longest wait |\n|---|---|---|")
    for label, address in (("HTTP", triton.url), ("gRPC", triton.address)):
        with ThreadPoolExecutor(1 + CONNECTIONS) as pool:
            published = pool.submit(stack.publish, slow, address)

            def longest_wait(_: int, published: Any = published) -> float:
                connection, longest = http.client.HTTPConnection(HOST, triton.port), 0.0
                while not published.done():
                    began = time.perf_counter()
                    connection.request("POST", f"/v2/models/{other}/infer", body)
                    connection.getresponse().read()
                    longest = max(longest, time.perf_counter() - began)
                    time.sleep(0.1)
                connection.close()
                return longest

            waits = list(pool.map(longest_wait, range(CONNECTIONS)))
        published.result()
        print(f"| {label} | {sum(wait > 1 for wait in waits)} | {max(waits):.2f} s |", flush=True)
