"""Where the files of a source go."""

import re
import subprocess

import pytest

from dev.backends import custom
from dev.staging import spec_with, tree_of
from tests.support import awkward
from tests.support.examining import MODULE_SOURCE, PYTHON_SOURCE, onnx_model, state_dict, traced, write
from triton_operator import ModelStorageInfo
from triton_operator.api.spec import Format
from triton_operator.errors import StallingError
from triton_operator.formats.folders import Folder
from triton_operator.formats.layout import arrange
from triton_operator.formats.registry import manager_for
from triton_operator.limits import Limits
from triton_operator.repository.digest import sha256_of

SCRIPT, WEIGHTS, ONNX = traced(awkward.Plain()), state_dict(awkward.Plain()), onnx_model()
LABELLED = 'output { name: "y" label_filename: "labels.txt" }'


def library(path):
    custom.build(path, 2)


def cut_script(path):
    SCRIPT(path)
    path.write_bytes(path.read_bytes()[:1000])


def library_without_hooks(path):
    subprocess.run(["cc", "-shared", "-xc", "-o", path, "-"], input=b"int unrelated;", check=True)


def arranged(folder, files, single=False, **spec):
    write(folder, files)
    return arrange(
        tree_of(folder / next(iter(files)) if single else folder), "m", spec_with(**spec), Limits()
    )


@pytest.mark.parametrize(
    ("name", "content", "spec", "kind", "target"),
    [
        ("sentiment v2.PTH", SCRIPT, {}, "torchscript", "model.pt"),
        ("latest", SCRIPT, {}, "torchscript", "model.pt"),
        ("latest", ONNX, {}, "onnx", "model.onnx"),
        ("misnamed.pt", ONNX, {}, "onnx", "model.onnx"),
        ("net.engine", b"opaque", {}, "tensorrt", "model.plan"),
        ("blob", b"opaque", {"format": "tensorrt"}, "tensorrt", "model.plan"),
        ("handler.py", PYTHON_SOURCE, {}, "python", "model.py"),
        ("a.pt", SCRIPT, {"config": {"defaultModelFilename": "b.pt"}}, "torchscript", "b.pt"),
        ("xgboost.json", "{}", {"config": {"backend": "fil"}}, "other", "xgboost.json"),
        ("v7", "{}", {"config": {"backend": "fil", "defaultModelFilename": "x.json"}}, "other", "x.json"),
    ],
)
def test_one_object_of_any_name_becomes_the_file_that_triton_looks_for(
    name, content, spec, kind, target, tmp_path
):
    layout = arranged(tmp_path, {name: content}, single=True, **spec)
    assert (layout.format, layout.versions[1].files, layout.numbered) == (kind, {target: name}, False)


def test_loose_files_go_into_the_version_except_what_triton_seeks_beside_it(tmp_path):
    beside = dict.fromkeys(["labels.txt", "configs/h100.pbtxt", "warmup/zeros"], "")
    inside = {"net.onnx": ONNX, "net.onnx.data": "", "1_Pooling/config.json": "", "7/shard": ""}
    layout = arranged(tmp_path, {"config.pbtxt": LABELLED, "model.onnx": ONNX, **beside, **inside})
    assert (layout.config, set(layout.shared.files)) == ("config.pbtxt", set(beside))
    assert set(layout.versions[1].files) == {"model.onnx", *inside}


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("net.onnx", {"config": {"defaultModelFilename": "net.onnx"}}),
        ("model.xml", {}),
        ("model.dali", {"config": {"backend": "dali"}}),
        ("trees.json", {"config": {"backend": "fil"}, "versioning": "Source"}),
    ],
)
def test_a_model_file_beside_the_versions_is_not_served_in_their_place(tmp_path, name, spec):
    layout = arranged(tmp_path, {"model.onnx": ONNX, f"3/{name}": ONNX}, **spec)
    assert (layout.versions, list(layout.shared.files)) == ({3: Folder({name: f"3/{name}"})}, ["model.onnx"])


def test_a_model_directory_keeps_its_shape(tmp_path):
    files = {
        "config.pbtxt": LABELLED,
        "labels.txt": "",
        "01/old": "",
        "3/net.pt": SCRIPT,
        "10/model.pt": SCRIPT,
    }
    layout = arranged(tmp_path, {**files, "2": None, "10/empty": None})
    assert (layout.numbered, set(layout.shared.files)) == (True, {"labels.txt", "01/old"})
    assert layout.versions == {
        3: Folder({"model.pt": "3/net.pt"}),
        10: Folder({"model.pt": "10/model.pt"}, ("empty",)),
    }


def test_python_cannot_write_its_cache_and_its_environment_stays_packed(tmp_path):
    config = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" } }'
    files = {
        "model.py": PYTHON_SOURCE,
        "lib/a.py": "",
        "lib/__pycache__/a.pyc": "",
        "data/b": "",
        "env.tar.gz": "",
    }
    layout = arranged(tmp_path, {**files, "config.pbtxt": config})
    assert list(layout.shared.files) == ["env.tar.gz"]
    assert set(layout.versions[1].files) == {"model.py", "lib/a.py", "data/b"}
    assert layout.versions[1].empty_files == ("__pycache__", "lib/__pycache__")
    assert "lib/__pycache__" not in layout.versions[1].folders


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"model.py": MODULE_SOURCE, "model.pt": WEIGHTS}, "pytorch"),
        ({"model.py": MODULE_SOURCE, "model.pt": SCRIPT}, "torchscript"),
        ({"model.py": PYTHON_SOURCE, "model.pt": WEIGHTS}, "python"),
        ({"model.py": PYTHON_SOURCE, "config.json": "", "model.safetensors": ""}, "python"),
        ({"export.py": "", "net.pt": SCRIPT, "README.md": ""}, "torchscript"),
        ({"config.json": "", "model.safetensors": "", "model.onnx": ONNX}, "onnx"),
        ({"1/model.onnx/model.onnx": ONNX}, "onnx"),
        ({"1/model.pt": SCRIPT, "1/model.onnx": ONNX}, "onnx"),
        ({"1/model.savedmodel/saved_model.pb": "?"}, "other"),
        ({"1/model.json": "", "config.pbtxt": 'backend: "vllm"'}, "other"),
    ],
)
def test_the_format_is_detected(files, kind, tmp_path):
    assert arranged(tmp_path, files).format == kind


def test_an_ensemble_has_one_empty_version(tmp_path):
    layout = arranged(tmp_path, {"config.pbtxt": 'platform: "ensemble"', "4/.gitkeep": ""})
    assert (layout.format, layout.versions) == ("ensemble", {4: Folder()})
    assert arrange(None, "m", spec_with(), Limits()).versions == {1: Folder()}


def test_a_library_is_named_by_its_digest_where_its_author_put_it(tmp_path):
    layout = arranged(tmp_path, {custom.LIBRARY: library, "1/weights": ""})
    name = f"libtriton_scale.{sha256_of(tmp_path / custom.LIBRARY)[:12]}.so"
    assert (layout.format, layout.shared.files) == ("custom", {name: custom.LIBRARY})
    alone = arranged(tmp_path / "alone", {"build-7": library}, single=True, config={"backend": "mine"})
    assert re.fullmatch(r"libtriton_mine\.[0-9a-f]{12}\.so", *alone.versions[1].files)


ALL = {"config.pbtxt": "version_policy { all {} }"}
REFUSALS = {
    "state-dict": ({"weights.pth": WEIGHTS}, "is a state dict .* torch.jit.trace"),
    "truncated": ({"model.pt": cut_script}, "truncated .* Upload it again"),
    "empty": ({"model.onnx": b""}, "is empty"),
    "lfs": ({"model.onnx": "version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
    "html": ({"model.pt": "<html>"}, "in no known format, not TorchScript"),
    "safetensors": ({"weights": b"\x10\0\0\0\0\0\0\0{}"}, "holds weights but no model"),
    "checkpoint": (
        {"config.json": "", "model.safetensors": "", "onnx/model.onnx": ONNX},
        "Hugging Face checkpoint.* point source.uri at onnx/model.onnx",
    ),
    "repository": (
        {"a/config.pbtxt": "", "a/1/model.pt": SCRIPT, "b/1/model.onnx": ONNX},
        r"repository \(a, b\)",
    ),
    "two-formats": ({"model.pt": SCRIPT, "model.onnx": ONNX}, "several formats"),
    "two-models": ({"a.onnx": ONNX, "b.onnx": ONNX}, "no model.onnx.* a.onnx, b.onnx"),
    "nothing": ({"README.md": "", "notes.txt": ""}, "No model was recognised"),
    "module-without-weights": ({"model.py": MODULE_SOURCE}, "upload its state dict"),
    "older-version-incomplete": (
        {"1/a": "", "1/b": "", "2/model.py": PYTHON_SOURCE} | ALL,
        "Version 1 .* no model.py",
    ),
    "config-folder": ({"1/model.pt": SCRIPT, "config/a.json": ""}, "ignore every change"),
    "config-file": ({"1/model.pt": SCRIPT, "conf": ""}, "ignore every change"),
    "huge-version": ({f"{'9' * 20}/model.pt": SCRIPT}, "above the highest"),
    "library-not-elf": ({custom.LIBRARY: "MZ"}, "is not an ELF file"),
    "library-without-execute": ({custom.LIBRARY: library_without_hooks}, "does not export"),
    "version-without-library": (
        {"1/a": "", f"2/{custom.LIBRARY}": library} | ALL,
        "Version 1 .* no libtriton_",
    ),
    **{
        name: ({"1/model.pt": SCRIPT, f"{name}/x": ""}, "for a version")
        for name in ("2.tmp", "2-old", "3.0", "+2")
    },
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_source_that_is_no_servable_model_is_refused_with_what_to_do(name, tmp_path):
    files, message = REFUSALS[name]
    with pytest.raises(StallingError, match=message) as caught:
        arranged(tmp_path, files)
    assert caught.value.reason == "InvalidArtifact"


@pytest.mark.parametrize("name", ["../model.pt", "/etc/model.pt", "a/../../b"])
def test_a_config_cannot_place_the_model_outside_its_version(name, tmp_path):
    with pytest.raises(StallingError, match="not a path inside"):
        arranged(tmp_path, {"a.pt": SCRIPT}, config={"defaultModelFilename": name})


@pytest.mark.parametrize("missing", ["config.pbtxt", "3/net.onnx", "3/net.data"])
def test_a_model_is_deployed_while_its_config_and_every_recorded_file_exist(missing, tmp_path):
    write(tmp_path / "m", {"config.pbtxt": "", "3/net.onnx": "", "3/net.data": ""})
    manager = manager_for(Format.ONNX, ModelStorageInfo(tmp_path, "m", 3), artifacts=["net.onnx", "net.data"])
    assert manager.is_model_deployed()
    (tmp_path / "m" / missing).unlink()
    assert not manager.is_model_deployed()
