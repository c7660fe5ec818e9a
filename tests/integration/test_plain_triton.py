"""What plain Triton serves correctly, the operator serves too."""

import io
import tarfile

import numpy as np
import pytest

from dev import tools
from dev.samples import FAIL_ON_LOAD, ask, expecting, python_scaler
from tests.support import graphs
from tests.support.examining import MODULE_SOURCE
from tests.support.graphs import onnx_config, onnx_file, tensor
from tests.support.models import message, reason, versions_on_disk
from tests.support.pipeline import sandbox
from tests.support.served import ROW, install_backend, site, triton
from triton_operator.errors import TransientError

__all__ = ["sandbox", "site", "triton"]
pytestmark = pytest.mark.slow

CONFIG = python_scaler(1)["config.pbtxt"]
# It answers with the number in the file that Triton names, and completes what the config leaves out.
READS_ITS_FILE = """\
import json, pathlib
import triton_python_backend_utils as pb

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1, 3]})
        config.add_output({"name": "output", "data_type": "TYPE_FP32", "dims": [1, 3]})
        return config

    def initialize(self, args):
        name = json.loads(args["model_config"])["default_model_filename"] or "%s"
        self.factor = float(pathlib.Path(pb.get_model_dir(), name).read_text())

    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("output", r.inputs()[0].as_numpy() * self.factor)]) for r in requests]
"""
CALLS = """\
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        answers = []
        for request in requests:
            call = pb.InferenceRequest(model_name="callee", requested_output_names=["output"], inputs=request.inputs())
            answer = call.exec()
            if answer.has_error():
                raise RuntimeError(%s)
            answers.append(pb.InferenceResponse(answer.output_tensors()))
        return answers
"""
WARM_UP = b"""\
model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 3 zero_data: true } } }
"""


def versions(policy=b"", **scalers):
    files = {f"{name[1:]}/model.py": code["model.py"] for name, code in scalers.items()}
    return files | {"config.pbtxt": CONFIG + policy}


def specific(number):
    return b"version_policy { specific { versions: [%d] } }" % number


def notes(status):
    return " ".join(status.notes)


def test_an_onnx_scalar_has_one_axis_of_one(site, triton):
    status = site.publish("m", site.upload("m", {"model.onnx": graphs.SCALES}))
    assert {each.name: each.shape for each in status.signature.inputs} == {"x": [-1, 3], "k": [1]}
    rows = np.concatenate([ROW, ROW])
    assert triton.infer("m", {"x": rows, "k": np.float32([2])})["y"].tolist() == (rows * 2).tolist()

    config = onnx_config(0, [-1, 3], [-1, 3], tensor("input", "k", [1, 1]))
    status = site.publish("n", site.upload("n", {"1/model.onnx": graphs.SCALES, "config.pbtxt": config}))
    assert "several axes" in notes(status)
    assert triton.infer("n", {"x": ROW, "k": np.float32([[3]])})["y"].tolist() == [[3, 6, 9]]


def test_an_onnx_initializer_is_an_optional_input(site, triton):
    def files(extra):
        config = onnx_config(0, [-1, 3], [-1, 3], tensor("input", "bias", [3], extra=extra))
        return {"1/model.onnx": graphs.HAS_DEFAULT, "config.pbtxt": config}

    def test(answer, **inputs):
        def listed(tensors):
            return [{"name": n, "dataType": "FP32", "shape": s, "data": d} for n, (s, d) in tensors.items()]

        given = listed({"x": ([1, 3], [1, 1, 1])} | inputs)
        return {"name": "-".join(["x", *inputs]), "inputs": given, "outputs": listed({"y": ([1, 3], answer)})}

    assert "optional: true" in message(site.apply("m", site.upload("m", files(""))))
    uri = site.upload("m", files("optional: true"))
    assert reason(site.apply("m", uri, tests=[test([2, 3, 4], bias=([3], [0, 0, 0]))])) == "TestFailed"
    site.publish("m", uri, tests=[test([2, 3, 4]), test([1, 1, 1], bias=([3], [0, 0, 0]))])
    assert triton.infer("m", {"x": ROW})["y"].tolist() == [[2, 4, 6]]
    assert triton.infer("m", {"x": ROW, "bias": np.float32([9, 9, 9])})["y"].tolist() == [[10, 11, 12]]


@pytest.mark.parametrize(
    ("graph", "rows", "answer"),
    [
        (graphs.CENTRES, 8, [0, 0, 0]),
        (
            onnx_file(
                "g (float[N,3] x) => (float[N,3] y, float sum) { y = Add(x, x) sum = ReduceSum<keepdims=0>(x) }"
            ),
            8,
            [2, 4, 6],
        ),
        (
            onnx_file(
                "g (float[N,3] x) => (float[M,3] y) <int64[2] most = {1, 3}> "
                "{ z = Add(x, x) s = Shape(z) one = Min(s, most) y = Reshape(z, one) }"
            ),
            1,
            [2, 4, 6],
        ),
    ],
    ids=["no batcher is added", "an output that is not listed", "one row at a time"],
)
def test_an_onnx_config_that_is_safe_as_it_stands_is_served(site, triton, graph, rows, answer):
    site.publish("m", site.upload("m", {"1/model.onnx": graph, "config.pbtxt": onnx_config(rows, [3], [3])}))
    assert triton.infer("m", {"x": ROW})["y"].tolist() == [answer]
    assert "dynamic_batching" not in triton.config("m")


def test_what_cannot_be_run_here_is_left_to_the_trial(site, triton):
    # It takes only rows of 5 values, which no probe guesses.
    fives = onnx_file("g (float[N,K] x) => (float[N,5] y) <int64[2] to = {0, 5}> { y = Reshape(x, to) }")
    uri = site.upload("m", {"1/model.onnx": fives, "config.pbtxt": onnx_config(0, [-1, -1], [-1, 5])})
    assert "Not run before publishing: the model does not run on x FP32" in notes(site.publish("m", uri))
    assert triton.infer("m", {"x": np.ones((1, 5), np.float32)})["y"].tolist() == [[1] * 5]

    uri = site.upload("n", {"model.onnx": graphs.CUSTOM_OPERATOR})
    assert "Triton would batch the requests of different clients" in message(site.apply("n", uri))
    status = site.apply("n", uri, skipChecks=["Batching"])
    assert reason(status) == "LoadFailed"
    assert "Twist" in message(status)


def test_a_successor_that_no_longer_runs_here_is_refused(site):
    config = {"config.pbtxt": onnx_config(0, [-1, -1], [-1, -1])}
    good = onnx_file("g (float[N,K] x) => (float[N,K] y) { y = Add(x, x) }")
    bad = onnx_file(
        "g (float[N,K] x) => (float[N,K] y) <int64[1] at = {99999}> { y = Gather<axis=1>(x, at) }"
    )
    site.publish("m", site.upload("a", {"model.onnx": good} | config))
    assert reason(site.apply("m", site.upload("b", {"model.onnx": bad} | config))) == "InspectionFailed"


def test_the_version_that_the_policy_names_is_tested_served_and_reported(site, triton):
    broken = python_scaler(9, on_load=FAIL_ON_LOAD)
    files = versions(specific(2), v1=broken, v2=python_scaler(2), v3=python_scaler(3))
    status = site.publish("m", site.upload("m", files), tests=expecting(2))
    assert (status.version, status.versions, ask(triton, "m")) == (2, [1, 2, 3], 2)

    status = site.publish("m", site.upload("m", versions(specific(3), v4=broken)), tests=expecting(3))
    assert (status.version, status.versions, ask(triton, "m")) == (3, [1, 2, 3, 4], 3)
    assert reason(site.apply("m", site.upload("m", versions(specific(4))))) == "LoadFailed"
    status = site.publish("m", site.upload("m", versions(specific(2))), tests=expecting(2))
    assert (status.version, versions_on_disk(site.repository / "m"), ask(triton, "m")) == (2, [1, 2, 3, 4], 2)


def test_only_the_served_version_is_inspected(site, triton):
    files = {"1/notes.md": b"gone", "2/model.onnx": graphs.DOUBLES, "3/model.onnx": b"half"}
    config = onnx_config(8, [3], [3], specific(2).decode())
    assert "ran the model" in notes(site.publish("m", site.upload("m", files | {"config.pbtxt": config})))
    assert triton.infer("m", {"x": ROW})["y"].tolist() == [[2, 4, 6]]


def test_versioning_source_mirrors_the_folders_as_they_are(site, triton, bucket):
    def sync(**scalers):
        status = site.publish("m", site.upload("m", versions(**scalers)), versioning="Source")
        return status.version, versions_on_disk(site.repository / "m"), ask(triton, "m")

    assert sync(v0=python_scaler(5)) == (0, [0], 5)
    assert sync(v0=python_scaler(6)) == (0, [0], 6)
    assert sync(v7=python_scaler(7)) == (7, [0, 7], 7)
    assert [row["version"] for row in triton.index() if row.get("state") == "READY"] == ["7"]
    bucket.delete("m/0/model.py")
    bucket.delete("m/7/model.py")
    assert sync(v8=python_scaler(8)) == (8, [8], 8)
    assert (site.repository / "m/config.pbtxt").read_bytes().replace(b'name: "m"\n', b"") == CONFIG


@pytest.mark.parametrize(
    "older",
    [
        {"1/model.py": python_scaler(1, on_load=FAIL_ON_LOAD)["model.py"]},
        {"1/x.md": b"x"},
        {"1_old/model.py": b"x"},
    ],
    ids=["fails to load", "has no model", "is no version"],
)
def test_an_older_folder_that_plain_triton_never_loads_is_no_obstacle(site, triton, older):
    status = site.publish("m", site.upload("m", older | versions(v2=python_scaler(2))))
    assert (status.version, ask(triton, "m")) == (2, 2)


def test_weights_that_are_opened_through_the_models_own_folder_are_never_stale(site, triton):
    code = python_scaler(1, on_load=f"self.offset = float(open('{site.repository}/m/1/weights').read())")
    for weights in (10, 20):
        status = site.publish("m", site.upload("m", versions(v1=code) | {"1/weights": b"%d" % weights}))
        assert (status.version, ask(triton, "m")) == (1, weights + 1)
    assert "model.py names that folder" in notes(status)


@pytest.mark.parametrize(
    ("name", "backend", "files"),
    [
        ("pre.dali", "dali", {"1/model.dali": b"4", "config.pbtxt": b""}),
        ("pre.dali", "dali", {"1/model.dali": b"4", "1/mean.pth": b"?"}),
        ("m", "dali", {"1/model.dali": b"4", "config.pbtxt": b'backend: "dali" input { name: "x" }'}),
        ("m", "openvino", {"1/model.xml": b"4", "1/model.bin": b"?"}),
    ],
)
def test_the_backend_is_the_one_that_triton_would_choose_and_completes_the_config(
    site, triton, name, backend, files
):
    install_backend(triton, backend, READS_ITS_FILE % "model.dali")
    assert site.publish(name, site.upload("m", files), tests=expecting(4)).format == "other"
    assert (triton.config(name)["backend"], ask(triton, name)) == (backend, 4)


def packed_environment():
    """The least that Triton takes for one. The packages are still those of its own Python."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        script, entry = b"export PACKED=40\n", tarfile.TarInfo("bin/activate")
        entry.size = len(script)
        archive.addfile(entry, io.BytesIO(script))
    return file.getvalue()


def test_an_environment_in_another_models_folder_is_waited_for_and_kept(site, triton):
    path = b"""parameters {
        key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/../other/env.tar.gz" }
    }"""
    code = python_scaler(2, on_load="import os; self.offset = float(os.environ['PACKED'])")
    status = site.apply("m", site.upload("m", versions(path, v1=code)))
    assert reason(status) == "DependencyNotReady"
    assert "other" in site.outcome.depends_on
    site.publish(
        "other", site.upload("other", versions(v1=python_scaler(1)) | {"env.tar.gz": packed_environment()})
    )
    assert site.again("m").holds("Ready")
    assert ask(triton, "m") == 42
    with pytest.raises(TransientError, match=r"'m'.*could not be loaded again"):
        site.delete("other")


@pytest.mark.parametrize(
    ("error", "waits_as"), [("answer.error().message()", "DependencyNotReady"), ("'no luck'", "TrialFailed")]
)
def test_a_model_whose_warm_up_calls_a_later_one_is_ready_once_that_is(site, triton, error, waits_as):
    uri = site.upload("m", {"1/model.py": (CALLS % error).encode(), "config.pbtxt": CONFIG + WARM_UP})
    assert reason(site.apply("m", uri)) == waits_as
    assert "callee" in site.outcome.depends_on
    assert reason(site.again("m")) == waits_as
    assert "callee" in site.outcome.depends_on
    site.publish("callee", site.upload("callee", python_scaler(3)))
    assert site.again("m").holds("Ready")
    assert ask(triton, "m") == 3


def test_a_model_that_reads_a_later_ones_file_is_ready_once_that_is(site, triton):
    reads = "self.offset = float(open(args['model_repository'] + '/../later/1/w').read())"
    assert reason(site.apply("m", site.upload("m", python_scaler(1, on_load=reads)))) == "DependencyNotReady"
    assert "later" in site.outcome.depends_on
    site.publish("later", site.upload("later", python_scaler(1) | {"w": b"10"}))
    assert (site.again("m").holds("Ready"), ask(triton, "m")) == (True, 11)


def test_a_number_that_only_running_reveals_leads_to_versioning_source(site, triton):
    reads = "self.offset = float(open(args['model_repository'] + f'/{3 - 2}/w').read())"
    code = python_scaler(1, on_load=reads)
    files = {"config.pbtxt": code["config.pbtxt"], "1/model.py": code["model.py"], "1/w": b"10"}
    uri = site.upload("m", files)
    assert "set spec.versioning to Source" in message(site.apply("m", uri, version=2))
    site.publish("m", uri, versioning="Source")
    assert ask(triton, "m") == 11


@pytest.mark.parametrize("path", ["envs/env.tar.gz", "env.tar.gz"])
def test_an_environment_that_is_in_no_models_folder_is_named_with_where_to_put_it(site, path):
    config = {"parameters": {"EXECUTION_ENV_PATH": {"stringValue": f"$$TRITON_MODEL_DIRECTORY/../{path}"}}}
    status = site.apply("m", site.upload("m", python_scaler(1)), config=config)
    assert f"waits for {path!r}" in message(status)
    assert "set the path to $$TRITON_MODEL_DIRECTORY/env.tar.gz" in message(status)


def test_a_stub_of_the_models_own_is_the_one_that_runs(site, triton):
    real = tools.triton_home() / "backends/python/triton_python_backend_stub"
    stub = {real.name: f'#!/bin/sh\nOWN_STUB=50 exec {real} "$@"\n'.encode()}
    code = python_scaler(2, on_load="import os; self.offset = float(os.environ['OWN_STUB'])")
    site.publish("m", site.upload("m", code | stub))
    assert (site.repository / "m" / real.name).stat().st_mode & 0o777 == 0o755
    assert ask(triton, "m") == 52
    site.publish("m", site.upload("m", {"extra.txt": b"new"}))
    assert (site.publish("m", site.upload("m", {}), rollbackTo=1).version, ask(triton, "m")) == (1, 52)


def test_a_module_without_weights_needs_no_state_dict(site, triton):
    def files(body):
        code = MODULE_SOURCE.replace("torch.nn.Linear(4, 2)", body)
        config = CONFIG.replace(b'"python"', b'"pytorch" runtime: "model.py"')
        return {"1/model.py": code.encode(), "config.pbtxt": config}

    assert "random weights" in message(site.apply("m", site.upload("m", files("torch.nn.Linear(3, 3)"))))
    site.publish("m", site.upload("m", files("torch.nn.ReLU()")))
    assert ask(triton, "m") == 1


def test_what_triton_does_not_read_or_takes_as_text_gets_only_a_note(site, triton):
    unfilled = b'parameters { key: "beams" value { string_value: "${max_beam_width}" } }'
    files = versions(unfilled, v1=python_scaler(2)) | {"configs/old.pbtxt": b"max_batch_size: -1"}
    said = notes(site.publish("m", site.upload("m", files)))
    assert "${max_beam_width}" in said
    assert "--model-config-name=old" in said
    assert ask(triton, "m") == 2
