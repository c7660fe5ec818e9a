"""ONNX's libraries refuse external data that is a link, and a trial's folder is made of links."""

import pytest

from dev.samples import ask, offset, python_scaler
from tests.support.examining import onnx_model
from tests.support.models import contents, leftovers, snapshot

LOADERS = {
    "onnxruntime": "import onnxruntime; onnxruntime.InferenceSession(graph)",
    "onnx": "import onnx; onnx.load(graph)",
}


@pytest.mark.slow
@pytest.mark.parametrize(("loader", "folder"), [("onnxruntime", ""), ("onnx", "encoder/")])
def test_a_python_model_loads_onnx_external_data_in_its_trials(
    pipeline, start_triton, tmp_path, loader, folder
):
    (saved := tmp_path / "saved").mkdir()
    onnx_model(external=True)(saved / "net.onnx")
    with (saved / "net.data").open("ab") as data:
        data.write(bytes(2 << 20))  # a small file would be copied anyway
    load = f"import os; graph = os.path.dirname(__file__) + '/{folder}net.onnx'; {LOADERS[loader]}"
    files = {folder + name: content for name, content in contents(saved).items()}
    uri = pipeline.upload("m", python_scaler(2, on_load=load) | files)
    pipeline.serve_with(triton := start_triton(pipeline.repository))
    assert pipeline.publish("m", uri).notes[-1].startswith("Passed a trial")

    before = snapshot(pipeline.repository / "m/1")
    assert pipeline.publish("m", uri, config=offset(1)).notes[-1].startswith("Passed a trial")
    assert (ask(triton, "m"), leftovers(pipeline.root)) == (3, [])
    assert snapshot(pipeline.repository / "m/1") == before
