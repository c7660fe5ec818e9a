"""From an image checkpoint to the label of a photo, on a Triton whose Python has only numpy."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import transformers
from transformers.image_utils import load_image

from dev import tools
from dev.package_index import PackageIndex
from dev.pretrained import RESNET
from dev.triton import InferenceError, Triton
from tests.support.checkpoints import saved, texts
from tests.support.graphs import onnx_file
from tests.support.images import LABELS, answers_of, black_png, classifier, encoded
from tests.support.models import message, reason
from tests.support.packages import LOCAL_PYTHON
from tests.support.pipeline import sandbox
from tests.support.replicas import fed
from tests.support.served import site, triton_fixture
from triton_operator.prepare import conversion_files
from triton_operator.prepare.pillow_copy import add_pillow

__all__ = ["fed", "sandbox", "site"]
pytestmark = pytest.mark.slow

FILES = [
    encoded((40 + seed, 70 - seed), kind, seed=seed) for seed, kind in enumerate(["JPEG", "PNG", "WEBP"] * 14)
]


triton = triton_fixture(only_numpy=True)  # its Python has nothing else, as in NVIDIA's image


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives the checkpoint's files, and its pipeline's labels and scores for FILES."""
    model, processor = classifier()
    labels, scores = answers_of(
        transformers.pipeline("image-classification", model, image_processor=processor), FILES
    )
    assert len(set(labels)) > 1
    return saved(tmp_path_factory.mktemp("checkpoint"), model, processor), labels, scores


def pixels(processor, data):
    return processor(load_image(base64.b64encode(data).decode()), return_tensors="np")["pixel_values"]


def ensemble_with(name, kind, dims):
    """Gives the config of an ensemble that passes its one input to the model m."""
    step = {"modelName": "m", "inputMap": {name: name}, "outputMap": {"scores": "scores"}}
    return {
        "maxBatchSize": 4,
        "input": [{"name": name, "dataType": f"TYPE_{kind}", "dims": dims}],
        "output": [{"name": "scores", "dataType": "TYPE_FP32", "dims": [3]}],
        "ensembleScheduling": {"step": [step]},
    }


def curled(triton, model, photo):
    """Sends a file with the command of docs/images.md."""
    command = f"""printf '{{"image": "%s"}}' "$(base64 < "$1" | tr -d '\\n')" |
        curl -s --noproxy '*' -d @- {triton.url}/v2/models/{model}/generate"""
    return json.loads(subprocess.check_output(["sh", "-c", command, "sh", photo]))


def test_resnet_labels_a_jpeg_from_curl_as_its_pipeline_does_on_a_mirror(fed, monkeypatch):
    environment = tools.triton_environment(only_numpy=True)
    monkeypatch.setattr(tools, "triton_environment", lambda only_numpy: environment)
    photo, pod = files("sklearn.datasets.images") / "flower.jpg", fed.pod("a")
    fed.publish("resnet", f"hf://{RESNET}", source={"secretRef": None})
    answer = curled(pod.triton, "resnet", photo)
    best = transformers.pipeline("image-classification", RESNET)(str(photo))[0]
    assert (answer["label"], max(answer["scores"])) == (best["label"], pytest.approx(best["score"], abs=1e-4))


def test_files_and_pixels_get_the_pipelines_answers_and_a_bad_file_fails_alone(
    site, triton, checkpoint, tmp_path
):
    source, labels, scores = checkpoint
    uri = site.upload("m", source)
    # It takes the place of an ONNX file that an ensemble calls, as after an upgrade.
    graph = """g (float[N,3,8,8] pixel_values) => (float[N,3] scores) {
        scores = ReduceMean<axes=[2,3], keepdims=0>(pixel_values)
    }"""
    site.publish("m", site.upload("bare", {"model.onnx": onnx_file(graph, opsets='"" : 17')}))
    site.publish("pixel-values", None, config=ensemble_with("pixel_values", "FP32", [3, 8, 8]))
    assert site.publish("m", uri).format == "image"
    answer = triton.infer("pixel-values", {"pixel_values": pixels(classifier()[1], FILES[0])})
    np.testing.assert_allclose(answer["scores"], scores[:1], atol=1e-4)
    assert [each["name"] for each in triton.config("m")["input"]] == ["pixel_values", "image"]
    (network,) = site.repository.glob(".net-m-*")
    assert [each["name"] for each in triton.config(network.name)["model_warmup"]] == ["zeros"]
    (tmp_path / "photo.jpg").write_bytes(FILES[0])
    answer = curled(triton, "m", tmp_path / "photo.jpg")
    assert (answer["label"], answer["scores"]) == (labels[0], pytest.approx(scores[0], abs=1e-4))
    for count in (3, len(FILES)):  # the second is more than one run of the network
        answer = triton.infer("m", {"image": texts(*FILES[:count])})
        assert [each.decode() for each in answer["label"].ravel()] == labels[:count]
        np.testing.assert_allclose(answer["scores"], scores[:count], atol=1e-4)
    prepared = np.concatenate([pixels(classifier()[1], each) for each in FILES])
    np.testing.assert_allclose(triton.infer("m", {"pixel_values": prepared})["scores"], scores, atol=1e-4)

    bad = [
        (FILES[0][:-40], "truncated"),
        (b"hello", "not a JPEG"),
        (black_png(20000, 20000), "20000 by 20000"),
    ]

    def ask(index):
        if index % 3 == 2:
            data, problem = bad[index // 3 % 3]
            with pytest.raises(InferenceError, match=f"400 .*image 1 .*{problem}"):
                triton.infer("m", {"image": texts(FILES[0], data)})
            return
        request = {"image": texts(FILES[index])} if index % 3 else {"pixel_values": prepared[index][None]}
        np.testing.assert_allclose(triton.infer("m", request)["scores"][0], scores[index], atol=1e-4)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(ask, range(len(FILES))))

    # Ensembles call it with either input, and go on working when its config changes.
    site.publish("image", None, config=ensemble_with("image", "STRING", [1]))
    zeros = {"pixel_values": {"dataType": "TYPE_FP32", "dims": [3, 8, 8], "zeroData": True}}
    config = {
        "parameters": {"MAX_PIXELS": {"stringValue": "100000"}},  # which some files of the proof are over
        "modelWarmup": [{"name": "own", "batchSize": 1, "inputs": zeros}],
    }
    assert "model_warmup is left out" in " ".join(site.publish("m", uri, config=config).notes)
    np.testing.assert_allclose(
        triton.infer("image", {"image": texts(*FILES[:2])})["scores"], scores[:2], atol=1e-4
    )
    answer = triton.infer("pixel-values", {"pixel_values": prepared[:2]})
    np.testing.assert_allclose(answer["scores"], scores[:2], atol=1e-4)
    with pytest.raises(InferenceError, match="the limit is 100000 "):
        triton.infer("m", {"image": texts(black_png(400, 400))})

    # A server that starts loads the model and its network in any order.
    with Triton(site.repository, tmp_path, "poll", only_numpy=True) as started:
        answer = started.infer("m", {"image": texts(FILES[0])})
    np.testing.assert_allclose(answer["scores"], scores[:1], atol=1e-4)
    # EXP
    import shutil

    shutil.copytree(site.repository, "/tmp/rimages/repo", dirs_exist_ok=True)
    # END

    site.publish("whole", uri, config={"maxBatchSize": 0}, precision="FP16")
    np.testing.assert_allclose(triton.infer("whole", {"image": texts(*FILES)})["scores"], scores, atol=2e-2)


@pytest.mark.parametrize("storage", ["site", "fed"])
def test_tests_and_evaluations_take_images(storage, request, checkpoint):
    pipeline, (source, labels, _) = request.getfixturevalue(storage), checkpoint
    if storage == "fed":
        pipeline.pod("a")
    uri = pipeline.upload("m", source | {"checks/first.jpg": FILES[0]})
    pipeline.bucket.put("second.png", FILES[1])
    tests = [
        {"name": "path", "image": "checks/first.jpg", "label": labels[0]},
        {"name": "uri", "image": pipeline.bucket.uri("second.png"), "label": labels[1]},
    ]
    # As Hugging Face's datasets saves images and their classes. The first row's class is wrong.
    classes = [(LABELS.index(label) + (row == 0)) % 3 for row, label in enumerate(labels[:10])]
    table = pd.DataFrame({"image": [{"bytes": each, "path": None} for each in FILES[:10]], "label": classes})
    pipeline.bucket.put("holdout.parquet", table.to_parquet())
    pipeline.bucket.put("other.parquet", table.rename(columns={"image": "photo"}).to_parquet())
    evaluation = {"target": "label", "require": [{"metric": "Accuracy", "min": 0.5}]}

    def apply(tests, data="holdout.parquet"):
        return pipeline.apply(
            "m", uri, tests=tests, evaluation=evaluation | {"data": pipeline.bucket.uri(data)}
        )

    assert "no column pixel_values or image" in message(apply(tests, "other.parquet"))
    status = apply(tests)
    assert (status.holds("Ready"), "It passed 2 test(s)" in " ".join(status.notes)) == (True, True)
    assert status.evaluation.metrics[0].value == pytest.approx(0.9)

    wrong = next(label for label in LABELS if label != labels[0])
    status = apply([tests[0] | {"label": wrong}])
    assert (reason(status), f"has {labels[0]!r}" in message(status)) == ("TestFailed", True)
    assert "Of images it has checks/first.jpg" in message(apply([*tests, tests[0] | {"image": "lost.jpg"}]))


def test_a_decoder_for_another_python_costs_only_a_model_that_had_one(site, triton, checkpoint, monkeypatch):
    def for_another_python(folder, cancel):
        add_pillow(folder, cancel)
        next((folder / "pillow").iterdir()).rename(folder / "pillow" / "3.0")

    source, _, scores = checkpoint
    uri = site.upload("m", source)
    monkeypatch.setattr(conversion_files, "add_pillow", for_another_python)
    assert (
        "It takes only pixel_values, because this version has no decoder" in site.publish("m", uri).notes[-1]
    )
    answer = triton.infer("m", {"pixel_values": pixels(classifier()[1], FILES[0])})
    np.testing.assert_allclose(answer["scores"], scores[:1], atol=1e-4)

    site.runtime = replace(site.runtime, python=LOCAL_PYTHON)
    with PackageIndex() as index:
        index.add_real(pin := f"pillow=={version('pillow')}")
        monkeypatch.setattr(site.runtime.executor, "package_index", index.url)
        site.publish("m", uri, requirements=[pin])
    status = site.apply("m", uri)  # which would take the decoder away again
    assert (reason(status), "no decoder of images" in message(status)) == ("TrialFailed", True)
    np.testing.assert_allclose(triton.infer("m", {"image": texts(FILES[0])})["scores"], scores[:1], atol=1e-4)


def test_a_model_with_an_unusual_processor_takes_pixels(site, triton, tmp_path):
    model = classifier()[0]
    processor = transformers.PerceiverImageProcessorPil(size={"height": 8, "width": 8})  # which crops first
    status = site.publish("m", site.upload("m", saved(tmp_path, model, processor)))
    assert (status.format, "It takes only pixel_values" in " ".join(status.notes)) == ("onnx", True)
    _, scores = answers_of(
        transformers.pipeline("image-classification", model, image_processor=processor), FILES[:1]
    )
    answer = triton.infer("m", {"pixel_values": pixels(processor, FILES[0])})
    np.testing.assert_allclose(answer["scores"], scores, atol=1e-4)
