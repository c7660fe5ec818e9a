import json

import pytest

from dev.samples import model_manifest
from tests.support.revisions import revision
from triton_operator.api.spec import Spec
from triton_operator.modelconfig import from_spec
from triton_operator.repository.spec_match import was_made_for

URI = "s3://models/m.pt"


def complaint(cluster, manifest):
    result = cluster.kubectl("apply", "-f", "-", stdin=json.dumps(manifest), check=False)
    assert result.returncode
    return result.stderr


@pytest.mark.parametrize(
    ("uri", "spec", "words"),
    [
        (None, {}, "source is required"),
        ("ftp://models/m.pt", {}, "spec.source.uri"),
        (URI, {"source": {"digest": "sha256:" + "a" * 64}}, "as in status.sourceDigest"),
        (URI, {"interval": "10ms"}, "at least 1s"),
        (URI, {"interval": "5 minutes"}, "spec.interval"),
        (URI, {"version": 0}, "spec.version"),
        (URI, {"modelName": "../m"}, "spec.modelName"),
        (URI, {"config": {"maxBatchSise": 8}}, "spec.config.maxBatchSise"),
        (URI, {"skipChecks": ["Everything"]}, "Determinism"),
        (URI, {"prompts": {"": "query: "}}, "each prompt needs a name"),
    ],
)
def test_the_api_server_rejects_a_wrong_spec(cluster, uri, spec, words):
    assert words in complaint(cluster, model_manifest("m", uri, **spec))


@pytest.mark.parametrize(
    ("uri", "words"),
    [
        ("s3:/models/m.pt", "must be of one of the forms s3://BUCKET/KEY, hf://"),
        ("hf://gpt2", "hf://ORG/NAME"),
        ("./model.pt", "a local path, which only sync and render take"),
        ("file:///etc", "a local path, which only sync and render take"),
    ],
)
def test_a_wrong_uri_gets_one_short_sentence(cluster, uri, words):
    said = complaint(cluster, model_manifest("m", uri))
    assert (words in said, said.count("\n"), len(said) < 350) == (True, 1, True), said


@pytest.mark.parametrize("pasted", ["blake3:" + "a" * 64, "A" * 64 + "\n"])
def test_a_digest_is_accepted_as_it_is_pasted(cluster, namespace, pasted):
    cluster.apply(model_manifest("m", URI, namespace, source={"digest": pasted}))
    stored = Spec.model_validate(cluster.get("tm", "m", "-n", namespace)["spec"])
    assert stored.source.digest == "blake3:" + "a" * 64


def test_every_form_of_uri_is_accepted(cluster, namespace):
    uris = [
        "hf://a/b@v1/c",
        "https://h/a?b='c'",
        "oci://r:5000/a/b:1",
        "gs://b/k",
        "as://a/c/k",
        "s3://b/a\nb",
    ]
    uris += ["models:/a b@champion", "models:/a/3"]
    cluster.apply(*(model_manifest(f"m{at}", uri, namespace) for at, uri in enumerate(uris)))
    stored = [Spec.model_validate(each["spec"]) for each in cluster.get("tm", "-n", namespace)["items"]]
    assert [each.source.uri for each in stored] == uris


@pytest.mark.parametrize(
    ("written", "in_test", "in_config"),
    [("FP32", "FP32", "TYPE_FP32"), ("BYTES", "BYTES", "TYPE_STRING"), ("STRING", "STRING", "TYPE_STRING")],
)
@pytest.mark.parametrize("prefix", ["", "TYPE_"])
def test_a_data_type_has_the_same_spellings_in_a_test_and_in_the_config(
    cluster, namespace, prefix, written, in_test, in_config
):
    tensor = {"name": "x", "dataType": prefix + written}
    empty = [tensor | {"shape": [0], "data": []}]
    tests = [{"name": "t", "inputs": empty, "outputs": empty}]
    cluster.apply(model_manifest("m", URI, namespace, tests=tests, config={"input": [tensor]}))
    spec = Spec.model_validate(cluster.get("tm", "m", "-n", namespace)["spec"])
    assert spec.tests[0].inputs[0].data_type == in_test
    assert f"data_type: {in_config}" in str(from_spec(spec.config))


def test_a_tests_row_keeps_its_types_and_its_label_may_be_an_integer(cluster, namespace):
    tests = [
        {"name": "class", "row": {"paid at": 1.5, "country": "BR", "is_new": True}, "label": 1},
        {"name": "value", "row": {"features": [1, 2.5]}, "value": 3},
    ]
    cluster.apply(model_manifest("rows", URI, namespace, tests=tests))
    stored = json.loads(cluster.kubectl("get", "tm", "rows", "-n", namespace, "-o", "json").stdout)
    assert stored["spec"]["tests"] == tests
    no_answer = model_manifest("m", URI, tests=[{"name": "t", "row": {"a": 1}}])
    assert "what it is to get" in complaint(cluster, no_answer)


def test_prompts_are_stored_as_they_were_typed(cluster, namespace):
    prompts = {"query": "query: ", "long.Name": 'Find\n"é" '}
    cluster.apply(model_manifest("m", URI, namespace, prompts=prompts))
    assert cluster.get("tm", "m", "-n", namespace)["spec"]["prompts"] == prompts


def test_the_model_name_cannot_be_changed_added_or_removed(cluster, namespace):
    cluster.apply(
        model_manifest("named", URI, namespace, modelName="a"), model_manifest("plain", URI, namespace)
    )
    for name, spec in (("named", {"modelName": "b"}), ("named", {}), ("plain", {"modelName": "a"})):
        assert "immutable" in complaint(cluster, model_manifest(name, URI, namespace, **spec))


def test_a_new_resource_is_not_mistaken_for_a_ready_one(cluster, namespace):
    cluster.apply(model_manifest("m", URI, namespace))
    assert cluster.get("tm", "m", "-n", namespace)["status"] == {"observedGeneration": -1}


# The digests are those that commit 48255ed, whose CRD had no default for versioning, recorded for these specs.
@pytest.mark.parametrize(
    ("spec", "recorded"),
    [
        ({}, "de268336a813ac5bc223b6f4412a592614c47c55d19c6b2f38c2307bc30809b1"),
        ({"versioning": "Auto"}, "144b836a88b92c4891a90c7fdd31eefd15a7ddeb070d12a8bb0c2919f01f802a"),
        ({"versioning": "Source"}, "25064abff9cda1b5bcc2a9c948dcf24463e5544a54d36bac364ac2f84c633eab"),
    ],
    ids=["unset", "Auto", "Source"],
)
def test_a_spec_is_stored_as_it_was_written_and_matches_what_the_release_recorded(
    cluster, namespace, spec, recorded
):
    cluster.apply(model_manifest("m", None, namespace) | {"spec": {"source": {"uri": URI}} | spec})
    stored = cluster.get("tm", "m", "-n", namespace)["spec"]
    assert stored == {"source": {"uri": URI}} | spec

    published = revision({1: "a"}, spec_digest=recorded)
    other = {"Auto": "Source", "Source": "Auto"}[stored.get("versioning", "Auto")]
    assert was_made_for(published, Spec.model_validate(stored))
    assert not was_made_for(published, Spec.model_validate(stored | {"versioning": other}))


def test_kubectl_explains_the_fields(cluster):
    assert "Never percent-decoded" in " ".join(
        cluster.kubectl("explain", "tm.spec.source.uri").stdout.split()
    )
    assert "The default is 5m." in " ".join(cluster.kubectl("explain", "tm.spec.interval").stdout.split())
