import json

import pytest

from dev.samples import model_manifest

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
        (URI, {"interval": "10ms"}, "at least 1s"),
        (URI, {"interval": "5 minutes"}, "spec.interval"),
        (URI, {"version": 0}, "spec.version"),
        (URI, {"modelName": "../m"}, "spec.modelName"),
        (URI, {"config": {"maxBatchSise": 8}}, "spec.config.maxBatchSise"),
        (URI, {"skipChecks": ["Everything"]}, "Determinism"),
    ],
)
def test_the_api_server_rejects_a_wrong_spec(cluster, uri, spec, words):
    assert words in complaint(cluster, model_manifest("m", uri, **spec))


def test_the_model_name_cannot_be_changed_added_or_removed(cluster, namespace):
    cluster.apply(
        model_manifest("named", URI, namespace, modelName="a"), model_manifest("plain", URI, namespace)
    )
    for name, spec in (("named", {"modelName": "b"}), ("named", {}), ("plain", {"modelName": "a"})):
        assert "immutable" in complaint(cluster, model_manifest(name, URI, namespace, **spec))


def test_a_new_resource_is_not_mistaken_for_a_ready_one(cluster, namespace):
    cluster.apply(model_manifest("m", URI, namespace))
    assert cluster.get("tm", "m", "-n", namespace)["status"] == {"observedGeneration": -1}


def test_kubectl_explains_the_fields(cluster):
    assert "Never percent-decoded" in " ".join(
        cluster.kubectl("explain", "tm.spec.source.uri").stdout.split()
    )
