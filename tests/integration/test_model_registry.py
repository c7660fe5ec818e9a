"""models:/ against a real MLflow server."""

import json
import logging
import subprocess
import uuid
from dataclasses import replace

import numpy as np
import pytest

from dev.proxy import Fault, Proxy
from dev.running import COMMAND
from dev.samples import ask, expecting, model_manifest, offset, python_scaler, upload
from dev.stores.mlflow import READER, Mlflow
from dev.stores.web import WebServer
from tests.support.models import UNTRIED, contents, message, reason, versions_on_disk, waits_for
from tests.support.signing import OTHER, RELEASE, VERIFY, trust
from tests.support.sources import noise, refused
from tests.support.stores import Shelf
from triton_operator.errors import Reason
from triton_operator.limits import MIB
from triton_operator.sources.access import AccessPolicy
from triton_operator.sources.fetch import downloaded_bytes

FILES = {"1/a b+&é.bin": b"a", "1/empty": b"", "1/1/1": b"deep", "notes.txt": b"n"}


class Model(Shelf):
    """A registered model, which the operator reaches through a proxy that records requests and can break them."""

    def __init__(self, server, proxy, folder):
        self.name = f"fraud & é@{uuid.uuid4().hex[:8]}"
        secret = server.secret() | {"MLFLOW_TRACKING_URI": proxy.endpoint}
        wrong = secret | {"MLFLOW_TRACKING_TOKEN": "wr0ng"}
        super().__init__(
            f"models:/{self.name}@champion", self.log, secret, wrong, proxy, server, None, folder
        )
        with server.client() as client:
            client.create_registered_model(self.name)

    def log(self, files):
        return self.server.register(self.name, files)

    def register(self, location, **options):
        with self.server.client() as client:
            self.point_at(client.create_model_version(self.name, location, **options).version)

    def point_at(self, version):
        with self.server.client() as client:
            client.set_registered_model_alias(self.name, "champion", version)

    def stored_at(self, location):
        """Has the registry name a location that this release of MLflow would not accept, as earlier ones did."""
        answer = Fault(200, json.dumps({"artifact_uri": location}).encode())
        self.proxy.inject(answer, when=lambda request: "get-download-uri" in request.path)


@pytest.fixture
def model(mlflow_server, tmp_path):
    with Proxy(mlflow_server.endpoint) as proxy:
        yield Model(mlflow_server, proxy, tmp_path)


@pytest.fixture(params=["proxy", "bucket"])
def put(request, model, pipeline):
    """Registers files as the champion, behind the artifact proxy or in a bucket. Gives the pipeline the Secret."""
    if request.param == "proxy":
        pipeline.credentials = model.secret
        return model.log
    pipeline.credentials |= model.secret
    return lambda files: model.register(pipeline.upload(uuid.uuid4().hex, files).rstrip("/"))


def history(status):
    return [(each.result, each.source.revision) for each in reversed(status.history)]


def test_moving_the_alias_rolls_out_and_moving_it_back_rolls_back(pipeline, model, put, start_triton):
    triton = start_triton(pipeline.repository)
    pipeline.settle = 3600
    pipeline.serve_with(triton)
    put(python_scaler(2))
    first = pipeline.publish("m", model.uri)
    assert (first.source_revision, ask(triton, "m")) == ("1", 2)
    before = downloaded_bytes()
    assert (pipeline.again("m"), downloaded_bytes()) == (first, before)

    put(python_scaler(3))  # its files have the same names and sizes
    second = pipeline.again("m")
    assert (second.source_revision, second.version, ask(triton, "m")) == ("2", 2, 3)

    model.point_at(1)
    before = downloaded_bytes()
    back = pipeline.again("m")
    assert (reason(back), back.source_revision, back.versions, ask(triton, "m")) == ("Succeeded", "1", [1], 2)
    assert history(back) == [("Published", "1"), ("Published", "2"), ("Restored", "1")]
    assert (pipeline.again("m"), downloaded_bytes()) == (back, before)


@pytest.mark.slow
def test_a_signed_version_is_published_and_no_alias_leads_to_an_untrusted_one(pipeline, model, put):
    trust(pipeline, release=RELEASE, old=OTHER)
    put(OTHER.sign(python_scaler(1)))
    pipeline.publish("m", model.uri, source=VERIFY)
    put(files := RELEASE.sign(python_scaler(2)))
    assert pipeline.again("m").signed_by.key == "release.pub"
    put(files | python_scaler(3))
    assert "Altered: model.py." in message(pipeline.again("m"))

    trust(pipeline, release=RELEASE)
    model.point_at(1)
    back = pipeline.again("m")
    assert (reason(back), back.version) == ("SignatureInvalid", 2)


@pytest.mark.slow
def test_tests_never_hold_up_a_move_back_but_do_hold_up_a_move_forward(pipeline, model, start_triton):
    triton = start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    pipeline.credentials = model.secret
    model.log(python_scaler(2))
    pipeline.publish("m", model.uri)
    model.log(python_scaler(3))
    pipeline.publish("m", model.uri, tests=expecting(3))

    model.point_at(1)
    back = pipeline.again("m")
    assert (back.source_revision, ask(triton, "m"), reason(back)) == ("1", 2, "TestFailed")
    pipeline.publish("m", model.uri, tests=expecting(2))

    model.point_at(2)
    forward = pipeline.again("m")
    assert (forward.source_revision, ask(triton, "m"), reason(forward)) == ("1", 2, "TestFailed")


@pytest.mark.slow
def test_neither_an_evaluation_nor_an_approval_holds_up_a_move_back(pipeline, model, start_triton):
    pipeline.serve_with(triton := start_triton(pipeline.repository))
    pipeline.credentials |= model.secret
    pipeline.bucket.put("a.jsonl", b'{"x": [1, 1, 1], "y": [3, 3, 3]}')
    data = {"data": pipeline.bucket.uri("a.jsonl"), "target": "y"}
    spec = {"approval": "Manual", "evaluation": data | {"require": [{"metric": "MAE", "max": 0}]}}
    for factor in (2, 3):
        model.log(python_scaler(factor))
        pipeline.publish("m", model.uri)
    pipeline.publish("m", model.uri, **spec)
    model.point_at(1)
    back = pipeline.again("m")
    assert (reason(back), back.candidate, ask(triton, "m")) == ("Succeeded", None, 2)
    assert pipeline.again("m").evaluation.metrics[0].value == 1
    model.point_at(2)
    assert (pipeline.again("m").holds("AwaitingApproval"), ask(triton, "m")) == (True, 2)


def test_a_move_back_keeps_later_edits_of_the_config_and_pulls_files_that_were_lost(pipeline, model):
    pipeline.credentials = model.secret
    model.log(python_scaler(2))
    pipeline.publish("m", model.uri, version=1)
    model.log(python_scaler(3))
    pipeline.publish("m", model.uri, version=1, config=offset(5))
    for kept in (pipeline.root / ".triton-operator/originals/m").iterdir():
        kept.unlink()
    model.point_at(1)
    assert reason(pipeline.again("m")) == "Succeeded"
    served = contents(pipeline.repository / "m")
    assert (served["1/model.py"], b"offset" in served["config.pbtxt"]) == (python_scaler(2)["model.py"], True)


def test_a_rollback_that_has_begun_goes_on_through_an_outage(pipeline, model, start_triton, tmp_path):
    triton, gate = start_triton(pipeline.repository), tmp_path / "gate"
    gate.touch()
    pipeline.credentials = model.secret
    pipeline.serve_with(triton)
    model.log(python_scaler(2, on_load=waits_for(gate)))
    pipeline.publish("m", model.uri, version=1, **UNTRIED)
    model.log(python_scaler(3))
    assert reason(pipeline.again("m")) == "Succeeded"

    gate.unlink()
    pipeline.load_timeout = 1
    pipeline.restart()
    model.point_at(1)
    assert reason(pipeline.again("m")) == "LoadPending"
    model.proxy.inject(Fault(503))
    gate.touch()
    pipeline.until("m", lambda status: status.source_revision == "1")
    assert ask(triton, "m") == 2


def test_the_status_gives_a_new_version_even_if_its_files_are_the_same(pipeline, model, put):
    put(python_scaler(2))
    pipeline.publish("m", model.uri)
    put(python_scaler(2))
    status = pipeline.again("m")
    assert (status.source_revision, versions_on_disk(pipeline.repository / "m")) == ("2", [1])
    assert pipeline.publish("m", f"models:/{model.name}/1").source_revision == "1"


def test_each_failure_has_its_reason_and_the_served_version_stays(pipeline, model, caplog):
    pipeline.credentials = model.secret
    model.log(python_scaler(2))
    pipeline.publish("m", model.uri)
    served, told = contents(pipeline.repository), []
    caplog.set_level(logging.DEBUG, "triton_operator")

    def fails(uri, expected, words, secret=model.secret):
        pipeline.credentials = secret
        status = pipeline.apply("m", uri)
        told.append(status.to_json())
        assert (reason(status, "SourceAvailable"), status.source_revision) == (expected, "1")
        assert words in message(status, "SourceAvailable")
        assert contents(pipeline.repository) == served

    fails("models:/absent@champion", "SourceNotFound", "has no model absent")
    fails(f"models:/{model.name}@absent", "SourceNotFound", "no alias absent")
    fails(f"models:/{model.name}/7", "SourceNotFound", "no version 7")
    fails(model.uri, "AccessDenied", "to Secret s3 (401)", model.wrong_secret)
    fails(model.uri, "AccessDenied", "MLFLOW_TRACKING_TOKEN", {"MLFLOW_TRACKING_URI": model.proxy.endpoint})
    model.proxy.inject(Fault(request_headers={"host": "mlflow.mlflow.svc"}))
    fails(model.uri, "AccessDenied", "--allowed-hosts")
    for fault in (Fault(503), Fault(200, b"<html>Sign in</html>"), Fault(200, b"[1]"), Fault(200, b"{}")):
        model.proxy.inject(fault)
        fails(model.uri, "SourceUnreachable", model.proxy.endpoint)
    assert reason(pipeline.again("m")) == "Succeeded"
    assert model.server.token not in json.dumps(told) + caplog.text


def test_the_proxy_gives_every_file_after_a_broken_connection_and_takes_globs_and_a_password(model):
    files = FILES | {"weights.bin": noise(9 * MIB)}
    model.log(files)
    model.proxy.inject(
        Fault(reset_after=MIB), times=1, when=lambda request: request.path.endswith("weights.bin")
    )
    assert model.pull() == files
    assert not any("range" in request.headers for request in model.proxy.requests)

    model.secret = {
        "MLFLOW_TRACKING_USERNAME": READER,
        "MLFLOW_TRACKING_PASSWORD": f"{model.server.password}\n",
    }
    assert model.pull(include=["*.txt"], endpoint=f"{model.proxy.endpoint}/") == {"notes.txt": b"n"}
    with refused(Reason.INVALID_CONFIG, "MLFLOW_TRACKING_URI"):
        model.pull()


def test_a_version_may_be_a_runs_folder_or_file_or_logged_model_or_a_copy(model, tmp_path):
    for name in ("run", "logged"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model").write_text(name)
    with model.server.client() as client:
        run = client.create_run("0").info
        client.log_artifacts(run.run_id, tmp_path / "run", "old/model")
        logged = client.create_logged_model("0", "new", run.run_id).model_id
        client.log_model_artifacts(logged, tmp_path / "logged")
        client.create_logged_model("0", "new", client.create_run("0").info.run_id)

    for location, expected in (
        (f"runs:/{run.run_id}/old/model", b"run"),
        (f"runs:/{run.run_id}/old/model/model", b"run"),
        (f"{run.artifact_uri}/old/model", b"run"),
        (f"runs:/{run.run_id}/new", b"logged"),
        (f"models:/{model.name}/4", b"logged"),
    ):
        model.register(location, run_id=run.run_id)
        assert model.pull() == {"model": expected}, location
    model.register(f"runs:/{run.run_id}/absent", run_id=run.run_id)
    with refused(Reason.SOURCE_NOT_FOUND, "is version 6"):
        model.pull()


def test_a_bucket_is_read_under_the_tenants_restrictions_and_gets_no_token(model, minio, bucket, proxy):
    model.register(upload(bucket, "m", FILES))
    registry, keys = dict(model.secret), minio.environment()
    keys["MLFLOW_S3_ENDPOINT_URL"] = proxy.endpoint
    del keys["AWS_ENDPOINT_URL"]
    model.secret |= keys
    endpoints, names = (model.proxy.endpoint, proxy.endpoint), ("models:/fraud*", bucket.name)

    for policy in (AccessPolicy(allowed_endpoints=endpoints[1:]), AccessPolicy(allowed_buckets=names[1:])):
        with refused(Reason.ACCESS_DENIED, "is not allowed"):
            model.pull(policy=policy)
    assert not model.proxy.requests
    for policy in (AccessPolicy(allowed_endpoints=endpoints[:1]), AccessPolicy(allowed_buckets=names[:1])):
        with refused(Reason.ACCESS_DENIED, f"is version 1, at s3://{bucket.name}/m/", "is not allowed"):
            model.pull(policy=policy)
    assert not proxy.requests
    assert model.pull(policy=AccessPolicy(allowed_endpoints=endpoints, allowed_buckets=names)) == FILES
    assert model.server.token not in str(proxy.requests) + str(model.listing()[1].login)
    assert minio.access_key not in str(model.proxy.requests)

    model.secret = registry
    (model.folder / "own").mkdir()
    for name, value in minio.environment().items():
        (model.folder / "own" / name).write_text(value)
    lending = AccessPolicy(secret_dir=model.folder / "own")
    assert model.pull(policy=lending) == FILES
    with refused(Reason.ACCESS_DENIED, "not shared"):
        model.pull(policy=replace(lending, shared_identity=False))


def test_the_operators_token_is_lent_only_for_its_own_registry(model, monkeypatch):
    model.log(FILES)
    for name, value in model.secret.items():
        monkeypatch.setenv(name, value)
    model.secret = None
    assert model.pull() == FILES
    with refused(Reason.ACCESS_DENIED, "anonymous"):
        model.pull(policy=AccessPolicy(shared_identity=False))
    with refused(Reason.ACCESS_DENIED, "anonymous"):
        model.pull(endpoint=model.server.endpoint)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    with refused(Reason.ACCESS_DENIED, "anonymous"):
        model.pull(endpoint=model.proxy.endpoint)


def test_the_token_follows_neither_a_redirect_nor_a_location_to_another_server(model):
    model.log({"a": b"a"})
    with WebServer() as other:
        other.files["/a"] = b"b"
        moved = Fault(307, reply_headers={"location": f"{other.endpoint}/a"})
        model.proxy.inject(moved, when=lambda request: request.path.endswith("/a"))
        assert model.pull() == {"a": b"b"}
        for location in (
            f"{other.endpoint}/api/2.0/mlflow-artifacts/artifacts/0",
            f"{other.endpoint}/0".replace("http", "mlflow-artifacts"),
        ):
            model.stored_at(location)
            with refused(Reason.SOURCE_NOT_FOUND, other.endpoint):
                model.pull()
            with refused(Reason.ACCESS_DENIED, "--allowed-endpoint"):
                model.pull(policy=AccessPolicy(allowed_endpoints=(model.proxy.endpoint,)))
    assert [request.headers["authorization"] for request in other.requests] == [None] * 3


def test_only_a_location_in_a_bucket_or_the_proxy_is_read(model, tmp_path):
    model.log({"a": b"a"})
    for location, words in (
        (str(tmp_path), "only the server can see"),
        (tmp_path.as_uri(), "only the server can see"),
        ("ftp://user:password@127.0.0.1/m", "starts with ftp:, "),
        ("mlflow-artifacts:/0/../../m", ".. segment"),
    ):
        model.stored_at(location)
        with refused(Reason.INVALID_ARTIFACT, words):
            model.pull()
    for location, bucket in (
        ("gs://models/m", "models"),
        ("wasbs://models@account.blob.core.windows.net/m", "account/models"),
        ("abfss://models@account.dfs.core.windows.net/m", "account/models"),
    ):
        model.stored_at(location)
        with refused(Reason.ACCESS_DENIED, f"The bucket {bucket} is not allowed"):
            model.pull(policy=AccessPolicy(allowed_buckets=("models:/*",)))


@pytest.mark.slow
def test_a_server_that_only_signs_urls_is_read_at_those_without_the_token(minio, bucket, proxy, tmp_path):
    env = minio.environment() | {
        "AWS_ENDPOINT_URL": proxy.endpoint,
        "MLFLOW_ARTIFACTS_PRESIGNED_ONLY": "true",
    }
    with Mlflow(tmp_path / "mlflow", bucket.uri("a"), env) as server, Proxy(server.endpoint) as front:
        model = Model(server, front, tmp_path)
        with server.client() as client:
            run = client.create_run("0").info
        upload(bucket, run.artifact_uri.replace("mlflow-artifacts:", "a"), FILES)
        model.register(run.artifact_uri, run_id=run.run_id)
        assert model.pull() == FILES
        with refused(Reason.ACCESS_DENIED, f"{proxy.endpoint} is not allowed"):
            model.pull(policy=AccessPolicy(allowed_endpoints=(front.endpoint,)))
    signed = [request for request in proxy.requests if "Signature=" in request.path]
    assert [request.headers.get("authorization") for request in signed] == [None] * 3


@pytest.mark.parametrize("flavour", ["onnx", "pytorch"])
def test_a_model_that_mlflow_logged_answers_as_mlflow_does(pipeline, model, flavour):
    import mlflow
    import onnx
    import onnxruntime
    import torch

    rows = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    graph = '<ir_version: 8, opset_import: ["" : 17]> g (float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }'
    net = torch.nn.Linear(3, 2).eval() if flavour == "pytorch" else onnx.parser.parse_model(graph)
    with model.server.client(), mlflow.start_run():
        logged = getattr(mlflow, flavour).log_model(
            net, name="m", input_example=rows[:2], pip_requirements=[], registered_model_name=model.name
        )
        expected = mlflow.pyfunc.load_model(logged.model_uri).predict(rows)
    pipeline.credentials = model.secret
    (tensor,) = pipeline.publish("m", f"models:/{model.name}/1").signature.inputs
    session = onnxruntime.InferenceSession(pipeline.repository / "m/1/model.onnx")
    expected = expected["y"] if flavour == "onnx" else expected
    np.testing.assert_allclose(session.run(None, {tensor.name: rows})[0], expected, atol=1e-5)


def test_a_test_file_may_lie_in_a_bucket_beside_the_registry(pipeline, model, start_triton, tmp_path):
    pipeline.serve_with(start_triton(pipeline.repository))
    pipeline.credentials |= model.secret
    model.log(python_scaler(2))
    ones = np.ones((1, 3), np.float32)
    spec = {
        "source": {"endpoint": model.proxy.endpoint},
        "tests": [{"name": "t", "file": pipeline.bucket.uri("t.npz")}],
    }
    for factor, expected in ((3, "TestFailed"), (2, "Succeeded")):
        np.savez(tmp_path / "t.npz", x=ones, output=ones * factor)
        pipeline.bucket.put("t.npz", tmp_path / "t.npz")
        assert reason(pipeline.apply("m", model.uri, **spec)) == expected


def test_sync_and_render_take_the_registry_from_the_users_variables(model, tmp_path, monkeypatch):
    model.log(python_scaler(2))
    for name, value in model.secret.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "m.yaml").write_text(json.dumps(model_manifest("m", model.uri, source={"secretRef": None})))
    rendered = subprocess.check_output([COMMAND, "render", "-f", tmp_path / "m.yaml"])
    subprocess.check_call([COMMAND, "sync", "-f", tmp_path / "m.yaml", "--volume", tmp_path / "volume"])
    assert contents(tmp_path / "volume/repository/m")["config.pbtxt"] == rendered
    assert (tmp_path / "volume/repository/m/1/model.py").read_bytes() == python_scaler(2)["model.py"]
