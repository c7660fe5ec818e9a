import json

import numpy as np
import pytest
import yaml

from dev import ROOT
from dev.process import wait_until
from dev.samples import FAIL_ON_LOAD, ask, expecting, python_scaler, torchscript_scaler
from dev.triton import InferenceError
from tests.support.models import UNTRIED, message, trials, versions_on_disk, waits_for
from tests.support.replicas import kill_processes_of

pytestmark = pytest.mark.slow


def list_endpoint(site, name, server, ready=True):
    """An IPv4 slice may not hold a loopback address, but an FQDN slice takes it for a name."""
    site.cluster.apply(
        {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": name,
                "namespace": site.namespace,
                "labels": {"kubernetes.io/service-name": "triton"},
            },
            "addressType": "FQDN",
            "ports": [{"name": "grpc", "port": server.grpc_port}, {"name": "http", "port": server.port}],
            "endpoints": [{"addresses": ["127.0.0.1"], "conditions": {"ready": ready}}],
        }
    )


def test_replicas_are_followed_as_they_join_restart_and_leave(site, start_triton):
    # Started on an empty repository, so that only the operator can have loaded anything.
    first, second = start_triton(site.repository), start_triton(site.repository)
    second.process.command.remove("--load-model=*")
    site.start(f"--triton-service={site.namespace}/triton")
    site.apply("m", site.upload("m", python_scaler(2)))
    assert not site.refused("m", "LoadPending").deployed
    ports = [{"name": "http", "port": 80, "targetPort": first.port}]
    site.cluster.apply(
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "triton", "namespace": site.namespace},
            "spec": {"ports": ports},
        }
    )

    def served_by(loaded, total):
        return site.until(
            "m", lambda status: (status.servers.loaded, status.servers.total) == (loaded, total)
        )

    list_endpoint(site, "first", first)
    assert site.ready("m").url == f"http://triton.{site.namespace}.svc:80/v2/models/m/infer"
    list_endpoint(site, "second", second, ready=False)
    assert served_by(2, 2).servers.waiting == 1
    roll = site.volume / ".triton-operator/probe/replicas.json"
    assert list(json.loads(roll.read_text())["serving"].values()) == [first.url]
    list_endpoint(site, "second", second)
    site.until("m", lambda status: not status.servers.waiting)
    assert [ask(first, "m"), ask(second, "m")] == [2, 2]

    second.stop()
    assert not served_by(1, 2).holds("Loaded")
    second.start()
    served_by(2, 2)
    assert ask(second, "m") == 2

    first.stop()
    site.cluster.kubectl("delete", "endpointslice", "first", "-n", site.namespace)
    assert served_by(1, 1).holds("Ready")

    loads = second.log().count("successfully loaded 'm'")
    assert kill_processes_of(second, "m") == 1
    with pytest.raises(InferenceError, match="is not healthy"):
        ask(second, "m")
    wait_until(lambda: "ProcessDied" in dict(site.events("m")))
    wait_until(lambda: second.log().count("successfully loaded 'm'") > loads)
    assert ask(second, "m") == 2

    site.apply("m", site.bucket.uri("m/"), suspend=True)
    site.ready("m")
    second.unload("m")
    assert site.refused("m", "NotServed").servers.loaded == 0
    second.load("m")
    site.ready("m")


def test_a_rollout_that_a_restart_interrupts_is_finished_or_undone(site, start_triton, tmp_path):
    triton = start_triton(site.repository)
    site.start(f"--triton-url={triton.url}")
    site.apply("m", site.upload("v1", python_scaler(1)))
    site.ready("m")

    def interrupted(factor, ending):
        gate = tmp_path / f"gate-{factor}"
        wait = f"import os, time\n        while not os.path.exists({str(gate)!r}): time.sleep(0.05)\n        {ending}"
        site.apply("m", site.upload(f"v{factor}", python_scaler(factor, on_load=wait)), **UNTRIED)
        wait_until(lambda: f"loading: m:{factor}" in triton.log())
        site.operator.process.kill()
        site.start(f"--triton-url={triton.url}")
        gate.touch()

    interrupted(2, "pass")
    site.ready("m", 2)
    interrupted(3, FAIL_ON_LOAD)
    assert "these weights are no good" in message(site.refused("m", "LoadFailed"), "Stalled")
    assert (ask(triton, "m"), versions_on_disk(site.repository / "m")) == (2, [1, 2])
    assert "RolledBack" in dict(site.events("m"))
    assert site.operator.metric("triton_operator_rollbacks_total") == 1


def test_a_trial_that_a_restart_or_an_edit_interrupts_is_finished_or_cleared_away(
    site, start_triton, tmp_path
):
    triton = start_triton(site.repository)
    site.start(f"--triton-url={triton.address}")

    def begin(factor):
        gate = tmp_path / f"gate-{factor}"
        wait = waits_for(gate)
        site.apply("m", uri := site.upload(f"v{factor}", python_scaler(factor, on_load=wait)))
        wait_until(lambda: triton.log().count("loading: .trial-m") == factor)
        return gate, uri

    gate, first = begin(1)
    site.operator.process.kill()
    site.start(f"--triton-url={triton.address}")
    gate.touch()
    site.ready("m")

    gate, _ = begin(2)
    site.apply("m", first)
    assert (site.ready("m").versions, len(trials(site.repository))) == ([1], 1)
    gate.touch()
    wait_until(lambda: not trials(site.repository))
    assert (ask(triton, "m"), [row["name"] for row in triton.index()]) == (1, ["m"])


def test_the_example_ensemble_applied_in_reverse_order_answers_rightly(site, start_triton):
    triton = start_triton(site.repository)
    site.start(f"--triton-url={triton.url}")
    site.cluster.apply(site.secret("minio"))
    site.bucket.put("scaler/model.pt", torchscript_scaler(2))
    site.upload("normalize", {path.name: path for path in (ROOT / "examples/models/normalize").glob("*.*")})
    text = (ROOT / "examples/ensemble.yaml").read_text().replace("s3://models/", site.bucket.uri())
    ensemble, *members = yaml.safe_load_all(text)

    site.cluster.kubectl("apply", "-n", site.namespace, "-f", "-", stdin=yaml.safe_dump(ensemble))
    site.refused("pipeline", "DependencyNotReady")
    site.cluster.kubectl("apply", "-n", site.namespace, "-f", "-", stdin=yaml.safe_dump_all(members))
    site.ready("pipeline")
    pixels = np.array([[0, 51, 255], [1, 2, 3]], np.uint8)
    np.testing.assert_allclose(
        triton.infer("pipeline", {"pixels": pixels})["scores"], pixels / 255 * 2, atol=1e-6
    )

    site.delete("score", wait=False)
    assert "pipeline" in message(site.refused("score", "DependencyNotReady"))
    site.delete("pipeline")
    site.gone("score")


def test_suspending_in_the_middle_of_a_failing_rollout_leaves_the_old_version_served(
    site, start_triton, tmp_path
):
    triton = start_triton(site.repository)
    site.start(f"--triton-url={triton.url}")
    site.apply("m", site.upload("v1", python_scaler(1)))
    site.ready("m")
    gate = tmp_path / "gate"
    wait = waits_for(gate)
    wrong = site.upload("v5", python_scaler(5, on_load=wait))
    site.apply("m", wrong, tests=expecting(1), **UNTRIED)
    wait_until(lambda: "loading: m:2" in triton.log())
    site.apply("m", wrong, tests=expecting(1), suspend=True, **UNTRIED)
    gate.touch()
    site.until("m", lambda status: True)
    assert (ask(triton, "m"), versions_on_disk(site.repository / "m")) == (1, [1])

    triton.stop()
    site.apply("m", untested := site.upload("v2", python_scaler(2)), **UNTRIED)
    site.refused("m", "LoadPending")
    site.apply("m", untested, suspend=True, **UNTRIED)
    site.refused("m", "Suspended")
    assert versions_on_disk(site.repository / "m") == [1]
