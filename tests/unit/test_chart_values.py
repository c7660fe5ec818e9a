import dataclasses

import pytest
from pydantic.alias_generators import to_camel

from tests.support.chart import job_in, pod_templates, render
from triton_operator.limits import Limits

GPU = {"key": "nvidia.com/gpu", "operator": "Exists"}
ON_GPU_NODES = {"enabled": True, "nodeSelector": {"pool": "gpu"}, "tolerations": [GPU]}
WITH_GPU = {"enabled": True, "resources": {"limits": {"nvidia.com/gpu": 1, "memory": "8Gi"}}}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
MINE = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "mine"}}}
BESIDE_MINE = {"podAffinity": {REQUIRED: [MINE]}}


def operator_pod(manifests):
    return manifests["Deployment", "serving"]["spec"]["template"]["spec"]


def flags(values):
    return operator_pod(render(values))["containers"][0]["args"]


def test_the_trusted_keys_are_mounted_where_the_flag_says():
    pod = operator_pod(render({"tenants": {"trustedKeysSecretName": "model-keys"}}))
    (volume,) = (each for each in pod["volumes"] if each.get("secret", {}).get("secretName") == "model-keys")
    (mount,) = (each for each in pod["containers"][0]["volumeMounts"] if each["name"] == volume["name"])
    assert f"--trusted-keys={mount['mountPath']}" in pod["containers"][0]["args"]
    assert not any("trusted-keys" in flag for flag in flags({}))


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"watch": {"allNamespaces": True}, "sandbox": "off"}, "set sandbox=required"),
        ({"watch": {"namespaces": ["a", "b"]}, "sandbox": "off"}, "set sandbox=required"),
        ({"watch": {"namespaces": ["a"], "allNamespaces": True}}, "set one of them"),
        ({"triton": {"enabled": True, "existingService": "mine"}}, "set one of them"),
        ({"triton": {"enabled": True}, "affinity": BESIDE_MINE}, "operator pod has a required podAffinity"),
        ({"executor": "job", "job": {"affinity": BESIDE_MINE}}, "prepare pod has a required podAffinity"),
        ({"triton": {"enable": True}}, "'enable' not allowed"),
        ({"packages": {"secretName": "index"}}, "needs packages.index"),
        ({"packages": {"index": "https://me:secret@index.invalid"}}, "/packages/index"),
        ({"packages": {"tritonPython": 3.1}}, "/packages/tritonPython"),
        ({"limits": {"maxFiles": 0}}, "/limits/maxFiles"),
        ({"volume": {"repositorySubpath": "../elsewhere"}}, "/volume/repositorySubpath"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, complaint):
    with pytest.raises(ValueError, match=complaint):
        render(values)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, ["--namespace=ml", "--sandbox=required"]),
        ({"sandbox": "auto"}, ["--namespace=ml", "--sandbox=auto"]),
        (
            {"sandbox": "auto", "watch": {"namespaces": ["a", "b"]}},
            ["--namespace=a", "--namespace=b", "--sandbox=required"],
        ),
        ({"sandbox": "auto", "watch": {"allNamespaces": True}}, ["--sandbox=required"]),
    ],
)
def test_the_sandbox_is_required_unless_it_is_relaxed_for_a_single_namespace(values, expected):
    assert [flag for flag in flags(values) if flag.startswith(("--namespace", "--sandbox"))] == expected


@pytest.mark.parametrize(
    ("tenants", "expected"),
    [
        ({}, []),
        ({"sharedIdentity": True}, ["--shared-identity"]),
        ({"adoptAcrossNamespaces": False}, ["--no-adopt-across-namespaces"]),
    ],
)
def test_a_permission_for_tenants_is_passed_on_only_if_it_is_set(tenants, expected):
    rendered = flags({"watch": {"allNamespaces": True}, "tenants": tenants})
    assert [flag for flag in rendered if flag.endswith(("identity", "namespaces"))] == expected


def test_the_operator_is_told_of_every_secret_that_is_its_own():
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    values = {
        "s3": {"secretName": "s3"},
        "extraEnv": [token, {"name": "A", "value": "b"}],
        "triton": {"enabled": True, "storage": "Local"},
    }
    own = {flag.removeprefix("--own-secret=ml/") for flag in flags(values) if "--own-secret" in flag}
    assert own == {"s3", "hub", "serving-triton-key", "serving-feed-token"}


def test_every_limit_has_a_value_and_large_ones_keep_their_digits():
    names = [field.name for field in dataclasses.fields(Limits)]
    rendered = flags({"limits": {to_camel(name): 1 << 40 for name in names}})
    assert {f"--{name.replace('_', '-')}=1099511627776" for name in names} <= set(rendered)


def test_tenant_restrictions_become_flags_and_stay_text():
    endpoint = 'https://s3.example.com/"a": #b'
    tenants = {"sharedIdentity": False, "allowedBuckets": ["007", "b"], "allowedEndpoints": [endpoint]}
    expected = {"--allowed-bucket=007", "--allowed-bucket=b", f"--allowed-endpoint={endpoint}"}
    assert expected | {"--no-shared-identity"} <= set(flags({"tenants": tenants}))


def can_join(pod, other):
    """As the scheduler decides it: one pod must match every term. A pod that can join itself may go first."""
    terms = pod["spec"]["affinity"]["podAffinity"][REQUIRED]
    assert {term["topologyKey"] for term in terms} == {"kubernetes.io/hostname"}
    return all(
        term["labelSelector"]["matchLabels"].items() <= other["metadata"]["labels"].items() for term in terms
    )


def test_on_read_write_once_triton_picks_the_node_and_the_others_can_follow():
    values = {"triton": ON_GPU_NODES, "executor": "job", "nodeSelector": {"zone": "a"}}
    operator, triton, job = pods = pod_templates(render(values))

    assert can_join(triton, triton)
    assert not can_join(operator, operator)
    assert can_join(operator, triton)
    assert can_join(triton, operator)
    assert can_join(job, operator)
    for pod in pods:
        assert pod["spec"]["nodeSelector"] == {"pool": "gpu", "zone": "a"}
        assert pod["spec"]["tolerations"] == [GPU]


@pytest.mark.parametrize("triton", [{}, {"enabled": True, "replicas": 0}])
def test_the_operator_does_not_wait_for_a_triton_that_has_no_pods(triton):
    operator = render({"triton": triton})["Deployment", "serving"]["spec"]["template"]
    assert can_join(operator, operator)


def test_the_operator_and_its_jobs_can_join_a_triton_of_ones_own():
    manifests = render({"affinity": BESIDE_MINE, "tolerations": [GPU], "executor": "job"})
    operator, job = (
        manifests["Deployment", "serving"]["spec"]["template"],
        job_in(manifests)["spec"]["template"],
    )

    assert can_join(operator, {"metadata": {"labels": {"app": "mine"}}})
    assert can_join(job, operator)
    assert job["spec"]["tolerations"] == [GPU]


def test_pods_that_share_tritons_node_tolerate_the_taint_of_its_gpu():
    for pod in pod_templates(render({"triton": WITH_GPU, "executor": "job"})):
        assert pod["spec"]["tolerations"] == [GPU | {"effect": "NoSchedule"}]


@pytest.mark.parametrize(
    ("values", "stops_first"),
    [
        ({"triton": WITH_GPU}, True),
        ({"triton": WITH_GPU | {"strategy": {"type": "RollingUpdate"}}}, False),
        ({"triton": WITH_GPU, "volume": {"accessMode": "ReadWriteMany"}}, False),
        ({"triton": {"enabled": True}}, False),
    ],
)
def test_a_triton_tied_to_one_node_frees_its_gpu_for_its_successor(values, stops_first):
    strategy = render(values)["Deployment", "serving-triton"]["spec"].get("strategy", {})
    assert strategy.get("rollingUpdate") == ({"maxSurge": 0, "maxUnavailable": 1} if stops_first else None)


def test_tritons_rollout_is_not_failed_while_it_may_still_start():
    deployment = render({"triton": {"enabled": True}})["Deployment", "serving-triton"]["spec"]
    probe = deployment["template"]["spec"]["containers"][0]["startupProbe"]
    assert deployment["progressDeadlineSeconds"] > probe["periodSeconds"] * probe["failureThreshold"]


def test_jobs_lack_the_label_by_which_argocd_would_prune_them():
    assert "app.kubernetes.io/instance" not in job_in(render({"executor": "job"}))["metadata"]["labels"]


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


def test_the_credentials_of_the_package_index_reach_only_the_operators_pod():
    packages = {"index": "https://index.invalid/simple", "secretName": "index-login", "tritonPython": "3.10"}
    manifests = render({"packages": packages, "executor": "job", "triton": {"enabled": True}})
    (container,) = operator_pod(manifests)["containers"]
    expected = {
        "--package-index=https://index.invalid/simple",
        "--triton-python=3.10",
        "--own-secret=ml/index-login",
    }
    assert expected <= set(container["args"])
    sources = {each["name"]: each.get("valueFrom") for each in container["env"]}
    for key in ("PACKAGE_INDEX_USERNAME", "PACKAGE_INDEX_PASSWORD"):
        assert sources[f"TRITON_OPERATOR_{key}"] == {"secretKeyRef": {"name": "index-login", "key": key}}
    assert ["index-login" in str(each) for each in pod_templates(manifests)] == [True, False, False]


def test_the_ca_is_a_file_wherever_pip_runs():
    values = {"s3": {"ca": {"configMapName": "company"}}, "executor": "job", "triton": {"enabled": True}}
    operator, triton, job = (each["spec"] for each in pod_templates(render(values)))
    for pod in (operator, job):
        mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
        (volume,) = (each for each in pod["volumes"] if each["name"] == mounts["/etc/triton-operator/ca"])
        assert volume["configMap"] == {"name": "company", "items": [{"key": "ca.crt", "path": "ca.crt"}]}
    assert "company" not in str(triton)
