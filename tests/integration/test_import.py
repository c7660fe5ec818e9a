import pytest
from typer.testing import CliRunner

from triton_operator.api.manifests import load_manifests
from triton_operator.cli.main import app


@pytest.fixture
def run(minio, tmp_path):
    def invoke(*arguments, **variables):
        result = CliRunner().invoke(
            app, ["import", *arguments], env=minio.environment() | variables, catch_exceptions=False
        )
        (tmp_path / "out.yaml").write_text(result.stdout)
        return result, {model.model_name: model for model in load_manifests([tmp_path / "out.yaml"]).models}

    return invoke


def test_each_model_gets_a_valid_manifest_under_its_triton_name(run, bucket, minio):
    names = ["resnet-50", "ResNet_50", "resnet_50", "_", "y", "1e3", "007", "a..b"]
    for name in names:
        bucket.put(f"repo/{name}/1/model.pt", b"x")
    for key in ("repo/ensemble/config.pbtxt", "repo/docs/a.md", "repo/README.md", "repo-old/z/1/model.pt"):
        bucket.put(key, b"x")
    result, models = run(bucket.uri("repo"), "--endpoint", minio.endpoint, "-n", "ml", "--secret", "s3")
    assert result.exit_code == 0
    assert models.keys() == {*names, "ensemble"}
    assert (models["resnet-50"].metadata.name, models["resnet-50"].spec.model_name) == ("resnet-50", None)
    assert models["a..b"].metadata.name == "a-b"
    for name, model in models.items():
        source = model.spec.source
        assert (source.uri, source.endpoint) == (bucket.uri(f"repo/{name}/"), minio.endpoint)
        assert (model.metadata.namespace, source.secret_ref.name) == ("ml", "s3")
    assert "'docs'" in result.stderr


def test_the_uri_that_triton_takes_supplies_the_endpoint(run, bucket, minio):
    bucket.put("m/1/model.pt", b"x")
    _, models = run(f"s3://{minio.endpoint}/{bucket.name}", AWS_ENDPOINT_URL="http://127.0.0.1:1")
    assert (models["m"].spec.source.uri, models["m"].spec.source.endpoint) == (
        bucket.uri("m/"),
        minio.endpoint,
    )


def test_a_models_own_folder_gives_that_model(run, bucket):
    bucket.put("repo/m/1/model.pt", b"x")
    _, models = run(bucket.uri("repo/m"))
    assert {name: model.spec.source.uri for name, model in models.items()} == {"m": bucket.uri("repo/m/")}


def test_a_name_that_cannot_be_served_fails_after_the_others_are_printed(run, bucket):
    bucket.put("my model/1/model.pt", b"x")
    bucket.put("good/1/model.pt", b"x")
    result, models = run(bucket.uri())
    assert (result.exit_code, list(models)) == (1, ["good"])
    assert "'my model'" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["s3://{}/empty"], "--model-repository"),
        (["/models"], "s3://BUCKET/PREFIX"),
        (["s3://{}", "--secret", "My Secret"], "--secret"),
        (["s3://{}", "-n", "ML"], "--namespace"),
    ],
)
def test_bad_input_prints_the_fix_and_no_manifest(run, bucket, arguments, words):
    result, _ = run(*(argument.format(bucket.name) for argument in arguments))
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr
