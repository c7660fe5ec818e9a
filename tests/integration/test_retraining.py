"""Other weights lead the probes to other conclusions, and clients must not notice."""

import io
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dev.samples import python_scaler
from tests.support.models import reason, snapshot
from triton_operator import modelconfig


class Classifier(torch.nn.Module):
    """With a large bias, every made-up row gets the same label."""

    def __init__(self, seed, bias):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = torch.nn.Linear(4, 3)
        self.layer.bias.data[0] = bias

    def forward(self, x):
        return self.layer(x).argmax(1)


class Pooled(Classifier):
    def forward(self, x):
        return self.layer(x.mean(1)).argmax(1)


class Detector(Classifier):
    """With a large bias, everything is detected, and so the answer's size looks fixed."""

    def forward(self, x):
        return (self.layer(x[0])[:, 0] > 0).nonzero().T


def upload(pipeline, module, shape):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, torch.rand(shape)), file)
    pipeline.bucket.put("m.pt", file.getvalue())
    return pipeline.bucket.uri("m.pt")


@pytest.mark.parametrize(("kind", "shape"), [(Classifier, (1, 4)), (Pooled, (1, 6, 4))])
def test_weights_do_not_decide_the_shapes(pipeline, kind, shape):
    signatures, notes = [], set()
    for index, (seed, bias) in enumerate(itertools.product(range(3), (0, 5, 1e9))):
        uri = upload(pipeline, kind(seed, bias), shape)
        for name in ("retrained", f"fresh-{index}"):
            status = pipeline.publish(name, uri)
            signatures.append((status.signature.inputs, status.signature.outputs))
        notes |= {note.partition(",")[0] for note in status.notes if "batching" in note}
    assert notes == {"Dynamic batching is on", "Dynamic batching is off"}
    assert all(each == signatures[0] for each in signatures)
    assert signatures[0][1][0].shape == [-1, 1]


def test_an_answer_whose_size_turns_out_to_vary_is_no_breaking_change(pipeline):
    shapes = []
    for bias in (1e9, 0, 1e9):
        status = pipeline.publish("m", upload(pipeline, Detector(0, bias), (1, 6, 4)))
        shapes.append(status.signature.outputs[0].shape)
    assert shapes[1] == shapes[2] == [1, -1]


def test_another_architecture_is_still_a_breaking_change(pipeline):
    pipeline.publish("m", upload(pipeline, Classifier(0, 0), (1, 4)))
    assert reason(pipeline.apply("m", upload(pipeline, Pooled(0, 0), (1, 6, 4)))) == "BreakingChange"


@pytest.mark.slow
def test_shapes_that_an_earlier_release_published_are_kept_and_served(pipeline, start_triton):
    """It gave an unproven classifier's labels as [B], which is also what maxBatchSize 0 asks for."""
    pipeline.publish("m", upload(pipeline, Classifier(0, 1e9), (1, 4)), config={"maxBatchSize": 0})
    status = pipeline.publish("m", uri := upload(pipeline, Classifier(0, 0), (1, 4)))
    assert (status.signature.outputs[0].shape, status.signature.max_batch_size) == ([-1], 0)
    assert any("Set spec.allowBreakingChanges" in note for note in status.notes)
    assert pipeline.publish("m", uri, allowBreakingChanges=True).signature.max_batch_size == 1024

    pipeline.serve_with(triton := start_triton(pipeline.repository))
    assert pipeline.publish("m", upload(pipeline, Classifier(0, 1e9), (1, 4))).signature.max_batch_size == 0
    assert triton.infer("m", {"x": np.ones((100, 4), np.float32)})["output"].tolist() == [[0]] * 100


def test_a_directory_with_the_earlier_batch_limit_is_neither_reloaded_nor_disowned(pipeline):
    uri = pipeline.scaler(1)
    pipeline.publish("m", uri)
    config, record = pipeline.repository / "m/config.pbtxt", pipeline.root / ".triton-operator/records/m.json"
    earlier = config.read_text().replace("1024", "16").replace("  preferred_batch_size: [16]\n", "")
    assert modelconfig.parse(earlier).dynamic_batching.ByteSize() == 0
    config.write_text(earlier)
    stored = json.loads(record.read_text())
    stored["current"]["config"] = earlier
    record.write_text(json.dumps(stored))

    before = snapshot(pipeline.repository)
    pipeline.restart()
    assert (pipeline.again("m").signature.max_batch_size, snapshot(pipeline.repository)) == (16, before)
    shutil.rmtree(pipeline.root / ".triton-operator")
    assert pipeline.again("m").holds("Ready")


def test_triton_gathers_no_more_than_the_preferred_size(pipeline, start_triton, tmp_path):
    pipeline.publish("traced", pipeline.scaler(1))
    generated = modelconfig.parse((pipeline.repository / "traced/config.pbtxt").read_text())
    pipeline.delete("traced")
    sizes, files = tmp_path / "sizes", python_scaler(1)
    rows = "sum(len(each.inputs()[0].as_numpy()) for each in requests)"
    note = f"import time; time.sleep(0.2); print({rows}, file=open({str(sizes)!r}, 'a'), flush=True)"
    files["model.py"] = files["model.py"].replace(
        b"        inputs =", f"        {note}\n        inputs =".encode()
    )
    batching = {
        "maxBatchSize": generated.max_batch_size,
        "dynamicBatching": {"preferredBatchSize": list(generated.dynamic_batching.preferred_batch_size)},
    }
    pipeline.publish("m", pipeline.upload("m", files), config=batching)
    triton = start_triton(pipeline.repository)
    with ThreadPoolExecutor(60) as pool:
        list(
            pool.map(lambda rows: triton.infer("m", {"x": np.ones((rows, 3), np.float32)}), [1] * 59 + [100])
        )
    *gathered, large = sorted(map(int, sizes.read_text().split()))
    assert (large, sum(gathered)) == (100, 59)
    assert 1 < max(gathered) <= 16
