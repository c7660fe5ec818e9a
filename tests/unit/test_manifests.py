import base64
import io
import json
from pathlib import Path

import pytest
import yaml

from triton_operator.api.documents import read_documents
from triton_operator.api.manifests import ManifestError, load_manifests
from triton_operator.api.secret import Secret

MODEL = """\
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: sentiment
  annotations: {note: "größe 😀 \\\\ud83d\\\\ude00"}
spec:
  source:
    uri: s3://models/sentiment/model.pt
"""
SECRET = """\
apiVersion: v1
kind: Secret
metadata: {name: minio}
"""
RESOURCE = yaml.safe_load(MODEL)
OTHER = RESOURCE | {"metadata": {"name": "other"}}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content):
        Path("m.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_manifests([Path("m.yaml")])

    return load


@pytest.fixture
def problems(load):
    def problems(content):
        with pytest.raises(ManifestError) as refusal:
            load(content)
        return str(refusal.value).splitlines()

    return problems


@pytest.mark.parametrize(
    "content",
    [
        MODEL.replace("\n", "\r\n").encode("utf-8-sig"),
        MODEL.replace("\n", "\r\n").encode("utf-16"),
        MODEL.replace("\n", "  \n").rstrip(),
        f"# note\n---\n---\n{MODEL}---\nkind: ConfigMap\n---\napiVersion: a.io/v1\nkind: Secret\n...\n",
        MODEL + "  version:\n  config: null\n  tests: ~\n",
        MODEL + "  <<: {suspend: true, retainVersions: 2.0}\n  suspend: no\n",
        MODEL.replace("metadata:", "metadata:\n  namespace: ''"),
        json.dumps(RESOURCE, indent="\t").encode("utf-8-sig"),
        json.dumps([RESOURCE]),
        yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [RESOURCE]}),
    ],
)
def test_every_way_of_saving_a_manifest_gives_the_same_model(load, content):
    (model,) = load(content).models
    assert [model] == load(MODEL).models
    assert model.metadata.owner == "default/sentiment"
    assert model.metadata.annotations == {"note": "größe 😀 \\ud83d\\ude00"}


def test_the_output_of_kubectl_get_is_accepted(load):
    stored = "metadata:\n  creationTimestamp: 2026-01-02T03:04:05Z\n  managedFields: [{manager: kubectl}]"
    (model,) = load(MODEL.replace("metadata:", stored) + "status: {version: 3}\n").models
    assert model.status.version == 3


def test_folders_and_standard_input_are_read(tmp_path, monkeypatch):
    (tmp_path / "a.yml").write_text(MODEL, encoding="utf-8")
    (tmp_path / "README.md").write_text("*not yaml")
    stream = "".join(json.dumps(OTHER | {"metadata": {"name": name}}) for name in "bc")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stream.encode())))
    models = load_manifests([tmp_path, Path("-")]).models
    assert [model.model_name for model in models] == ["sentiment", "b", "c"]


def test_a_missing_file_and_an_empty_folder_are_both_reported(tmp_path):
    with pytest.raises(ManifestError, match=r"gone.yaml: No such file.*\n.*this folder has no file"):
        load_manifests([tmp_path / "gone.yaml", tmp_path])


def test_scalars_are_read_as_kubectl_reads_them():
    text = b"[1e-4, 1e3, 2026-01-02, 1:30, 010, 08, 0x1F, 1_000, y, Off, =, '1', !!str 2, 1e999, {1: a, b: }]"
    expected = [
        1e-4,
        1000,
        "2026-01-02",
        "1:30",
        8,
        8,
        31,
        1000,
        True,
        False,
        "=",
        "1",
        "2",
        "1e999",
        {"1": "a"},
    ]
    assert repr(next(read_documents(text, "m.yaml")).value) == repr(expected)


@pytest.mark.parametrize("escaped", [True, False])
def test_text_in_json_is_read_exactly(escaped):
    text = "a\x7f\x85 \u2028 \ufeff😀\\ud83d/\t"
    content = json.dumps([text], ensure_ascii=escaped).encode()
    assert next(read_documents(content, "m.json")).value == [text]


def test_a_secret_is_decoded_and_string_data_wins(load):
    encoded = base64.b64encode(b"pass\xc3\xa9").decode()
    manifests = load(f"{SECRET}data: {{a: {encoded}, b: {encoded}}}\nstringData: {{b: hunter2}}")
    assert manifests.secrets == {("default", "minio"): Secret("minio", {"a": "passé", "b": "hunter2"}, {})}
    assert "hunter2" not in repr(manifests)


@pytest.mark.parametrize(
    "body",
    [
        "data: {a: hunter2!}",
        "data: hunter2",
        "stringData: {a: [hunter2]}",
        "stringData: {a: *hunter2}",
        "stringData: {a: !!int hunter2}",
        "stringData: {a: 'hunter2}",
    ],
)
def test_a_broken_secret_is_refused_without_its_values(problems, body):
    (problem,) = problems(SECRET + body)
    assert problem.startswith("m.yaml:4: ")
    assert "hunter2" not in problem


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))
MISTAKES = {
    "api version": (MODEL.replace("v1alpha1", "v1"), "1: apiVersion: must be triton-operator.dev/v1alpha1"),
    "no api version": (MODEL.partition("\n")[2], "1: apiVersion: must be"),
    "kind": (MODEL.replace("TritonModel", "Triton"), "2: kind: must be TritonModel"),
    "no kind": (MODEL.replace("kind: TritonModel", ""), "1: kind: is required"),
    "unknown field": (MODEL + "  model_name: a", "9: spec.model_name: unknown field"),
    "quoted number": (MODEL + "  version: '3'", "9: spec.version: should be a valid integer"),
    "missing field": (MODEL.replace("uri:", "region:"), "7: spec.source.uri: is required"),
    "bare y": (MODEL + "  modelName: y", "9: spec.modelName: must be text; put it in quotes"),
    "accent": (MODEL.replace("name: sentiment", "name: café"), "4: metadata.name: must be lower-case ASCII"),
    "scheme": (
        MODEL.replace("s3:", "ftp:"),
        "8: spec.source.uri: must be of one of the forms s3://BUCKET/KEY",
    ),
    "no-break space": (
        MODEL.replace("kind: ", "kind:\u00a0"),
        "3: could not find expected ':' while scanning a simple key at line 2",
    ),
    "config": (
        MODEL + "  config:\n    input:\n    - name: x\n      dims: [a]",
        "12: spec.config.input[0].dims[0]: expected a whole number",
    ),
    "item of a list": (
        f"kind: List\nitems:\n- {json.dumps(OTHER)}\n- {json.dumps(OTHER | {'spec': {}})}",
        "4: spec: source is required",
    ),
    "second JSON object": (f"{json.dumps(RESOURCE)}\n\n{json.dumps(OTHER | {'a': 1})}", "3: a: unknown"),
    "duplicate": (f"{MODEL}---\n{MODEL}", "13: metadata.name: TritonModel default/sentiment is already"),
    "missing separator": (MODEL + MODEL, "9: this key is given twice"),
    "tab": (MODEL + "\tversion: 1", "9: found a tab"),
    "template": (MODEL + "  version: {{ version }}", "9: a key must be text"),
    "infinity": (MODEL + "  version: .inf", "9: JSON has no such number"),
    "encoding": (MODEL.encode("cp1252", errors="ignore"), "5: this is not UTF-8"),
    "pasted escape": (MODEL + "# \x1b[0m", "9: the control character U+001B"),
    "prose": ("hello", "1: expected a resource"),
    "deep": ("- " * 50_000, "1: this nests too deeply"),
    "recursive alias": ("&a [*a]", "1: aliases expand"),
}


@pytest.mark.parametrize(("content", "expected"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_refused_with_its_line_and_field(problems, content, expected):
    (problem,) = problems(content)
    assert problem.startswith(f"m.yaml:{expected}")


def test_aliases_cannot_expand_without_bound(problems):
    assert "aliases expand to too many values" in problems(BOMB)[0]


def test_every_problem_is_reported(problems):
    found = problems(f"{MODEL}  version: 0\n  config: {{a: 1}}\n---\n{SECRET}data: {{a: 1}}\n---\n[")
    assert [problem.split(":")[1] for problem in found] == ["9", "10", "15", "18"]
