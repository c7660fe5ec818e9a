"""What ArgoCD would see: health, and differences from Git."""

import lupa.lua51
import pytest

from dev import ROOT
from dev.process import wait_until
from dev.proxy import Fault
from dev.samples import python_scaler

pytestmark = pytest.mark.slow

EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))


def health(resource):
    lua = lupa.lua51.LuaRuntime()
    assert lua.eval("_VERSION") == "Lua 5.1"
    lua.execute("getmetatable('').__index = nil; string, math, io, os = nil")
    lua.globals().obj = lua.table_from(resource, recursive=True)
    result = lua.execute((ROOT / "deploy/argocd/health.lua").read_text())
    return result["status"], result["message"]


def test_health_follows_a_model_through_its_life(site):
    def now():
        return health(site.get("m"))

    unseen = ("Progressing", "Waiting for the operator to see this generation")
    uri = site.upload("m", python_scaler(2) | {"weights.bin": bytes(1 << 20)})
    site.apply("m", uri)
    assert now() == unseen

    site.proxy.inject(Fault(stall_after=1 << 19))
    site.start("--settle-time=0s")
    pulling = site.until("m", lambda status: status.progress).condition("Reconciling")
    assert now()[0] == "Progressing"
    assert now()[1].startswith(f"{pulling.reason}: ")

    site.proxy.clear()
    assert (ready := site.ready("m").condition("Ready")).message
    assert now() == ("Healthy", ready.message)

    site.apply("m", uri, suspend=True)
    site.until("m", lambda status: True)
    assert now()[0] == "Suspended"

    site.apply("m", site.bucket.uri("missing.pt"))
    stalled = site.refused("m", "SourceNotFound").condition("Stalled")
    assert now() == ("Degraded", f"SourceNotFound: {stalled.message}")

    site.operator.process.stop()
    site.apply("m", uri)
    assert site.status("m").holds("Stalled")  # of the previous generation
    assert now() == unseen

    site.start("--settle-time=0s")
    site.ready("m")
    site.proxy.stop()
    site.apply("never-pulled", uri)
    site.annotate("m", "triton-operator.dev/requestedAt", "now")
    outage = site.until("m", lambda status: not status.holds("SourceAvailable")).condition("SourceAvailable")
    assert now() == ("Healthy", f"Serving, but not updating. SourceUnreachable: {outage.message}")

    site.refused("never-pulled", "SourceUnreachable")
    assert health(site.get("never-pulled"))[0] == "Progressing"

    newer = site.get("m")
    newer["status"]["conditions"].append({"type": "FromANewerRelease", "status": "False"})
    assert health(newer)[0] == "Healthy"


def test_examples_pass_a_dry_run_and_do_not_drift_after_a_reconcile(site):
    def kubectl(*arguments):
        files = [f"--filename={example}" for example in EXAMPLES]
        return site.cluster.kubectl(*arguments, "-n", site.namespace, *files).stdout

    def reconciled():
        models = site.cluster.get("tm", "-n", site.namespace)["items"]
        return (
            all(m["status"]["observedGeneration"] == m["metadata"]["generation"] for m in models) and models
        )

    assert EXAMPLES
    kubectl("apply", "--dry-run=server", "--validate=strict")
    kubectl("apply")
    # The examples name hosts that do not exist here, so the operator must refuse them unasked.
    site.start(f"--allowed-endpoint={site.proxy.endpoint}")
    assert all(model["metadata"]["finalizers"] for model in wait_until(reconciled, what="every example"))
    assert kubectl("diff") == ""
