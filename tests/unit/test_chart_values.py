import dataclasses

import pytest
import yaml
from pydantic.alias_generators import to_camel

from tests.support.chart import render
from triton_operator.limits import Limits

GPU = {"key": "nvidia.com/gpu", "operator": "Exists"}
ON_GPU_NODES = {"enabled": True, "nodeSelector": {"pool": "gpu"}, "tolerations": [GPU]}


def pod_templates(manifests):
    job = yaml.safe_load(manifests["ConfigMap", "serving-job"]["data"]["job.yaml"])
    owners = manifests["Deployment", "serving"], manifests["Deployment", "serving-triton"], job
    return [owner["spec"]["template"] for owner in owners]


def operator_pod(manifests):
    return manifests["Deployment", "serving"]["spec"]["template"]["spec"]


def flags(values):
    return operator_pod(render(values))["containers"][0]["args"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"watch": {"allNamespaces": True}, "sandbox": "off"}, "set sandbox=required"),
        ({"watch": {"namespaces": ["a", "b"]}, "sandbox": "off"}, "set sandbox=required"),
        ({"watch": {"namespaces": ["a"], "allNamespaces": True}}, "set one of them"),
        ({"triton": {"enabled": True, "existingService": "mine"}}, "set one of them"),
        ({"triton": {"enable": True}}, "'enable' not allowed"),
        ({"limits": {"maxFiles": 0}}, "/limits/maxFiles"),
        ({"volume": {"repositorySubpath": "../elsewhere"}}, "/volume/repositorySubpath"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, complaint):
    with pytest.raises(ValueError, match=complaint):
        render(values)


@pytest.mark.parametrize(
    ("watch", "expected"),
    [
        ({}, ["--namespace=ml", "--sandbox=auto"]),
        ({"namespaces": ["a", "b"]}, ["--namespace=a", "--namespace=b", "--sandbox=required"]),
        ({"allNamespaces": True}, ["--sandbox=required"]),
    ],
)
def test_watching_several_namespaces_requires_the_sandbox(watch, expected):
    assert [f for f in flags({"watch": watch}) if f.startswith(("--namespace", "--sandbox"))] == expected


def test_every_limit_has_a_value_and_large_ones_keep_their_digits():
    names = [field.name for field in dataclasses.fields(Limits)]
    rendered = flags({"limits": {to_camel(name): 1 << 40 for name in names}})
    assert {f"--{name.replace('_', '-')}=1099511627776" for name in names} <= set(rendered)


def test_tenant_restrictions_become_flags_and_stay_text():
    endpoint = 'https://s3.example.com/"a": #b'
    tenants = {"sharedIdentity": False, "allowedBuckets": ["007", "b"], "allowedEndpoints": [endpoint]}
    expected = {"--allowed-bucket=007", "--allowed-bucket=b", f"--allowed-endpoint={endpoint}"}
    assert expected | {"--no-shared-identity"} <= set(flags({"tenants": tenants}))


def test_read_write_once_keeps_every_pod_on_one_node_that_suits_triton():
    own = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "minio"}}}
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    values = {"triton": ON_GPU_NODES, "executor": "job", "affinity": {"podAffinity": {required: [own]}}}
    pods = pod_templates(render(values))

    assert pods[0]["spec"]["affinity"]["podAffinity"][required][0] == own
    for pod in pods:
        together = pod["spec"]["affinity"]["podAffinity"][required][-1]
        assert together["topologyKey"] == "kubernetes.io/hostname"
        for other in pods:
            assert together["labelSelector"]["matchLabels"].items() <= other["metadata"]["labels"].items()
        assert (pod["spec"]["nodeSelector"], pod["spec"]["tolerations"]) == ({"pool": "gpu"}, [GPU])


def test_read_write_many_places_each_pod_by_its_own_values():
    values = {"triton": ON_GPU_NODES, "executor": "job", "volume": {"accessMode": "ReadWriteMany"}}
    placement = {"affinity", "nodeSelector", "tolerations"}
    placed = [placement & pod["spec"].keys() for pod in pod_templates(render(values))]
    assert placed == [set(), {"nodeSelector", "tolerations"}, set()]


def test_roots_are_read_only_and_only_the_operator_has_a_token():
    pods = [pod["spec"] for pod in pod_templates(render({"triton": {"enabled": True}, "executor": "job"}))]
    assert [pod.get("automountServiceAccountToken", True) for pod in pods] == [True, False, False]
    for pod in pods:
        for container in pod["containers"] + pod.get("initContainers", []):
            assert container["securityContext"]["readOnlyRootFilesystem"]


def test_an_existing_claim_and_service_are_used_in_place_of_the_charts_own():
    manifests = render({"volume": {"existingClaim": "mine"}, "triton": {"existingService": "gpu/triton"}})
    pod = operator_pod(manifests)

    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "mine"}
    assert "--triton-service=gpu/triton" in pod["containers"][0]["args"]
    assert manifests["Role", "triton-model-operator:ml:serving:triton"]["metadata"]["namespace"] == "gpu"
    assert not {("PersistentVolumeClaim", "serving-models"), ("Deployment", "serving-triton")} & set(
        manifests
    )


def test_the_service_monitor_selects_the_operators_and_tritons_metrics():
    manifests = render({"triton": {"enabled": True}, "serviceMonitor": {"enabled": True}})
    monitor = manifests["ServiceMonitor", "serving"]["spec"]
    for name in ("serving-metrics", "serving-triton"):
        service = manifests["Service", name]
        assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
        assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]
