"""ONNX's libraries refuse external data that is a link, and a trial's folder is made of links."""

import pytest

from dev.samples import ask, offset, python_scaler
from tests.support.examining import onnx_model
from tests.support.models import contents, leftovers, snapshot
from triton_operator.cancellation import Cancellation
from triton_operator.errors import StallingError
from triton_operator.repository import files as volume_files
from triton_operator.repository import trial_folders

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


def test_a_full_volume_refuses_only_a_trial_whose_external_data_would_be_a_link_itself(pipeline, monkeypatch):
    weights = {"net.data": bytes(2 << 20), "encoder/net.data": b"weights"}
    pipeline.publish("m", pipeline.upload("m", python_scaler(2) | weights))
    store, require_space = pipeline.runtime.volume.store("m"), volume_files.require_space
    monkeypatch.setattr(volume_files, "require_space", lambda folder, _: require_space(folder, 1 << 62))

    def create(name, path):
        trial_folders.create(store, name, Cancellation(), live={"1"}, unlinked=[path], writable=True)

    with pytest.raises(StallingError, match="bytes free"):
        create(".trial-m-a", "1/net.data")
    create(".trial-m-b", "1/encoder/net.data")
    assert (pipeline.repository / ".trial-m-b/1/encoder/net.data").read_bytes() == b"weights"
