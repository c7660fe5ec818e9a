import shutil

import numpy as np
import pytest
import torch

from dev import pretrained
from dev.process import answers, wait_until
from dev.samples import ask, model_manifest, python_scaler, torchscript_scaler
from tests.support.models import contents, leftovers, message, snapshot, versions_on_disk

both_executors = pytest.mark.parametrize("executor", ["local", pytest.param("job", marks=pytest.mark.slow)])


def test_minilm_is_served_with_the_embeddings_that_torch_gives(site, start_triton):
    traced = pretrained.minilm_torchscript()
    site.bucket.put("minilm/model.pt", traced)
    triton = start_triton(site.repository)
    site.start(f"--triton-url={triton.url}")

    site.cluster.apply(model_manifest("minilm", site.bucket.uri("minilm/model.pt"), site.namespace))
    site.cluster.kubectl("wait", "tm/minilm", "-n", site.namespace, "--for=condition=Ready", "--timeout=180s")

    ids = np.random.default_rng(0).integers(1000, 20000, (3, 21))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    expected = torch.jit.load(traced)(*map(torch.from_numpy, inputs.values()))
    expected = list(expected.values()) if isinstance(expected, dict) else expected
    expected = [expected] if isinstance(expected, torch.Tensor) else expected
    answer = triton.infer("minilm", inputs)
    for output, tensor in zip(site.status("minilm").signature.outputs, expected, strict=True):
        np.testing.assert_allclose(answer[output.name], tensor.detach().numpy(), atol=1e-4)
    row = site.cluster.kubectl("get", "tm", "-n", site.namespace).stdout.splitlines()[1].split()
    assert row[:6] == ["minilm", "True", "Succeeded", "1", "torchscript", "true"]


@both_executors
def test_a_model_through_its_life(site, start_triton, executor):
    triton = start_triton(site.repository)
    site.start(f"--triton-url={triton.url}", executor=executor)
    model = site.repository / "m"
    uris = {factor: site.upload(f"v{factor}", python_scaler(factor)) for factor in (1, 2, 3)}

    for factor, retained in ((1, [1]), (2, [1, 2]), (3, [2, 3])):
        site.apply("m", uris[factor])
        assert site.ready("m", factor).versions == versions_on_disk(model) == retained
        assert [ask(triton, "m", number) for number in retained] == retained
        assert ask(triton, "m") == factor

    site.proxy.requests.clear()
    site.apply("m", uris[2], interval="1s")
    assert site.ready("m", 4).versions == [3, 4]
    assert ask(triton, "m") == 2
    assert site.proxy.downloads == []

    intact = contents(model)
    site.proxy.latency = 0.3  # so that the gap can be seen
    (model / "4" / "model.py").unlink()
    assert not site.until("m", lambda status: not status.holds("Deployed")).deployed
    site.proxy.latency = 0
    assert site.ready("m", 4).deployed
    assert contents(model) == intact

    site.apply("m", site.upload("broken", {"config.pbtxt": python_scaler(1)["config.pbtxt"], "x.txt": b""}))
    assert "model.py" in message(site.refused("m", "InvalidArtifact"))
    assert contents(model) == intact
    assert [reason for reason, _ in site.events("m")].count("RolledOut") == 5

    site.delete("m")
    assert not model.exists()
    assert leftovers(site.volume) == []
    assert not answers(f"{triton.url}/v2/models/m/ready")


def test_idle_passes_and_a_restart_download_write_and_touch_nothing(site):
    site.start()
    site.apply("m", site.scaler(2), interval="1s")
    site.ready("m")
    wait_until(lambda: site.events("m"))
    site.wait_for_passes(1)
    before = snapshot(site.volume / "repository"), snapshot(site.volume / ".triton-operator" / "records")
    writes = site.writes()
    assert writes
    site.proxy.requests.clear()

    site.wait_for_passes(2)
    site.operator.process.stop()
    assert site.operator.process.returncode == 0
    site.start()
    site.wait_for_passes(2)

    assert f"{site.namespace}/m" not in site.operator.process.output()
    assert site.proxy.requests
    assert site.proxy.downloads == []
    assert site.writes() == writes
    assert (
        snapshot(site.volume / "repository"),
        snapshot(site.volume / ".triton-operator" / "records"),
    ) == before


def test_a_resource_deleted_while_the_operator_was_down_is_cleaned_up(site):
    site.start()
    for name in ("gone", "kept"):
        site.apply(
            name, site.upload(name, python_scaler(1)), deletionPolicy="Retain" if name == "kept" else "Delete"
        )
        site.ready(name)
    site.operator.process.kill()
    site.delete("gone", wait=False)
    site.delete("kept", wait=False)
    assert (site.repository / "gone").is_dir()

    site.start()
    site.gone("gone")
    site.gone("kept")
    assert [path.name for path in site.repository.iterdir()] == ["kept"]


def test_each_mistake_is_named_leaves_the_model_alone_and_heals(site, tmp_path):
    site.start()
    site.apply("m", site.scaler(1))
    site.ready("m", 1)

    def refused_then_healed(version, reason, advice, fix):
        before = snapshot(site.repository)
        status = site.refused("m", reason)
        assert advice in message(status)
        assert (status.holds("Stalled"), status.deployed, status.version) == (True, True, version - 1)
        assert snapshot(site.repository) == before
        fix()
        assert not site.ready("m", version).holds("Stalled")

    site.apply("m", site.bucket.uri("late.pt"), interval="1s")
    refused_then_healed(2, "SourceNotFound", "late.pt", lambda: site.scaler(2, "late.pt"))

    site.apply("m", site.scaler(3), interval="1s", source={"secretRef": {"name": "later"}})
    refused_then_healed(3, "SecretNotFound", "Create it", lambda: site.cluster.apply(site.secret("later")))

    site.cluster.apply(site.secret("wrong", AWS_SECRET_ACCESS_KEY="not-the-password"))
    site.apply("m", site.scaler(4), interval="1s", source={"secretRef": {"name": "wrong"}})
    refused_then_healed(4, "AccessDenied", "Secret wrong", lambda: site.cluster.apply(site.secret("wrong")))

    torch.save(torch.nn.Linear(3, 3).state_dict(), tmp_path / "weights.pt")
    site.bucket.put("weights.pt", tmp_path / "weights.pt")
    site.apply("m", site.bucket.uri("weights.pt"), interval="1s")
    refused_then_healed(5, "InvalidArtifact", "torch.jit", lambda: site.scaler(5, "weights.pt"))

    site.bucket.put("cut.pt", torchscript_scaler(6)[:-300])
    site.apply("m", site.bucket.uri("cut.pt"), interval="1s")
    refused_then_healed(6, "InvalidArtifact", "again", lambda: site.scaler(6, "cut.pt"))

    assert [reason for reason, _ in site.events("m")].count("SourceNotFound") == 1


def test_a_second_claim_waits_and_takes_over_without_an_unload(site):
    site.start()
    uri = site.upload("m", python_scaler(1))
    site.apply("first", uri, modelName="m")
    site.ready("first")
    before = snapshot(site.repository)

    for name in ("second", "third"):
        site.apply(name, uri, modelName="m")
        assert f"{site.namespace}/first" in message(site.refused(name, "NameConflict"))
    site.delete("third")
    site.delete("first")

    site.ready("second", 1)
    assert snapshot(site.repository) == before


def test_suspension_holds_edits_and_the_annotation_rehashes(site):
    site.start()
    site.apply("m", site.upload("v1", python_scaler(1)))
    site.ready("m")
    second = site.upload("v2", python_scaler(2))
    site.apply("m", second, suspend=True)
    held = site.until("m", lambda status: True)
    assert (held.version, held.condition("Ready").observed_generation) == (1, 1)
    site.apply("m", second)
    site.ready("m", 2)

    # Only a full hash sees damage that keeps the size and the mtime.
    file = site.repository / "m" / "2" / "model.py"
    intact, twin = file.read_bytes(), shutil.copy2(file, site.folder / "twin")
    file.write_bytes(intact.replace(b"x * 2", b"x * 9"))
    shutil.copystat(twin, file)
    site.annotate("m", "reconcile.fluxcd.io/requestedAt", "now")
    site.until("m", lambda status: status.last_handled_reconcile_at == "now" and status.holds("Ready"))
    assert file.read_bytes() == intact

    site.apply("m", second, suspend=True)
    site.until("m", lambda status: True)
    unfinalized = '{"metadata": {"finalizers": null}}'  # as `kubectl replace` leaves it
    site.cluster.kubectl("patch", "tm", "m", "-n", site.namespace, "--type=merge", "-p", unfinalized)
    wait_until(lambda: site.get("m")["metadata"].get("finalizers"))
    site.delete("m")
    assert not (site.repository / "m").exists()


def test_a_spec_that_only_the_operator_can_fault_is_reported_and_can_be_deleted(site):
    site.start()
    uri = site.upload("m", python_scaler(1))
    site.apply("r", uri, modelName="m")
    site.ready("r")
    site.apply(
        "r", uri, modelName="m", exampleInputs=[{"name": "x", "dataType": "FP32", "shape": [3], "data": [1]}]
    )
    status = site.refused("r", "InvalidConfig")
    assert "spec.exampleInputs.0" in message(status)
    assert status.deployed
    site.delete("r")
    assert not (site.repository / "m").exists()
