"""Seeded random drift over all components, on upstream's manifests, with every cache warm."""

import json
import random
import re

import pytest

from mlrack.kube.names import COMPONENT, WEBHOOK_CONFIGURATIONS, WORKLOADS
from mlrack.kube.objects import Ref, labels, name_of
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import converge, kubectl, mlrack, plan
from tests.support.sampling import sampled

KINDS = {
    "v1": ["ConfigMap", "Secret", "Service", "ServiceAccount"],
    "apps/v1": ["DaemonSet", "Deployment", "StatefulSet"],
    "rbac.authorization.k8s.io/v1": ["ClusterRole", "ClusterRoleBinding", "Role", "RoleBinding"],
    "admissionregistration.k8s.io/v1": [
        *sorted(WEBHOOK_CONFIGURATIONS),
        "ValidatingAdmissionPolicyBinding",
    ],
    "apiextensions.k8s.io/v1": ["CustomResourceDefinition"],
    "apiregistration.k8s.io/v1": ["APIService"],
    "networking.k8s.io/v1": ["NetworkPolicy"],
    "scheduling.k8s.io/v1": ["PriorityClass"],
    "storage.k8s.io/v1": ["StorageClass"],
    "nvidia.com/v1": ["ClusterPolicy"],
    "kueue.x-k8s.io/v1beta2": ["ClusterQueue", "LocalQueue", "ResourceFlavor"],
    "scheduling.volcano.sh/v1beta1": ["Queue"],
    "trainer.kubeflow.org/v1alpha1": ["ClusterTrainingRuntime"],
    "cert-manager.io/v1": ["Certificate", "ClusterIssuer", "Issuer"],
    "kubeflow.org/v1": ["Profile"],
    "kubeflow.org/v1alpha1": ["PodDefault"],
    "networking.istio.io/v1": ["DestinationRule", "Gateway", "Sidecar", "VirtualService"],
    "security.istio.io/v1": ["AuthorizationPolicy", "RequestAuthentication"],
}
CONTAINER = "/spec/template/spec/containers/0"
MARK = "drifted"


def ours(client):
    found = [
        obj
        for api in KINDS
        for kind in KINDS[api]
        for obj in client.list(api, kind, labels=COMPONENT)
    ]
    return {Ref.of(obj): obj for obj in found}


def edits(obj):
    """What a person might do to it, as JSON patches. None deletes it."""

    def put(path, value):
        return [{"op": "add", "path": path, "value": value}]

    kind = obj["kind"]
    found = [put(f"/metadata/labels/{MARK}", "yes")]
    found.append([{"op": "remove", "path": "/metadata/labels/mlrack~1component"}])
    # Deleting these takes other objects along, or loses generated keys on purpose.
    if kind not in ("CustomResourceDefinition", "ResourceFlavor", "Secret"):
        found.append(None)
    if kind in WORKLOADS:
        found.append(put(f"{CONTAINER}/image", f"example.com/{MARK}:1"))
        found.append(put(f"{CONTAINER}/workingDir", f"/{MARK}"))
        found.append(put("/spec/template/spec/nodeSelector", {MARK: "yes"}))
    if kind == "Deployment":
        found += [put("/spec/replicas", 0), put("/spec/replicas", 3)]
    if kind == "ConfigMap" and obj.get("data"):
        found += [put(f"/data/{min(obj['data'])}", MARK), put(f"/data/{MARK}", "yes")]
    if kind in ("Role", "ClusterRole") and obj.get("rules") and "aggregationRule" not in obj:
        found += [put("/rules/0/verbs/-", MARK), [{"op": "remove", "path": "/rules/0"}]]
    if kind.endswith("RoleBinding"):
        found.append(put("/subjects/-", {"kind": "User", "name": MARK}))
    if kind == "Service" and obj["spec"].get("selector"):
        found.append(put(f"/spec/selector/{MARK}", "yes"))
        found += [put("/spec/type", "NodePort")] if obj["spec"]["clusterIP"] != "None" else []
    if kind in WEBHOOK_CONFIGURATIONS:
        # istiod puts its own policy back.
        is_lax = obj["webhooks"][0]["failurePolicy"] == "Ignore" or "istio" in name_of(obj)
        found.append(
            put("/webhooks/0/timeoutSeconds", 7)
            if is_lax
            else put("/webhooks/0/failurePolicy", "Ignore")
        )
    if kind == "ClusterQueue":
        found.append(put("/spec/resourceGroups/0/flavors/0/resources/0/nominalQuota", "1"))
        found.append(put("/spec/cohortName", MARK))
    if kind == "Queue":
        found.append(put("/spec/weight", 7))
    if kind == "AuthorizationPolicy":
        found.append(put("/spec/rules", [{}, {}]))
    if kind == "Gateway":
        found.append(put("/spec/servers/0/port/protocol", "TCP"))
    if kind == "Profile":
        found = [None, put("/spec/owner/name", MARK)]  # A label that is added to one stays.
    if kind == "ClusterPolicy":
        found.append(put("/spec/devicePlugin/enabled", False))
    return found


def declared(obj):
    """Without what differs between two equal installs: addresses, certificates, counters."""
    text = str({key: value for key, value in obj.items() if key not in ("metadata", "status")})
    text = re.sub(
        r"'(caBundle|clusterIP|mlrack/config)': '[^']*'(, )?|'clusterIPs': \[.*?\]", "", text
    )
    # The stamp on the ClusterPolicy holds a generation, which every repair raises.
    text = re.sub(r"(?<='gpu-operator)\.\d+\.", ".", text)
    return labels(obj), "" if obj["kind"] == "Secret" else text


DRAWS = [*(("upstream", seed) for seed in range(1, 5)), ("kubeflow", 1), ("kubeflow", 2)]


@pytest.mark.parametrize(("site", "seed"), sampled(DRAWS, in_ci=[("upstream", 1)]))
def test_100_random_drifts_are_found_and_one_run_repairs_them(request, site, seed):
    sandbox, chance = request.getfixturevalue(f"deployed_{site}"), random.Random(seed)
    client = sandbox.client()
    assert plan(sandbox) == []
    before = ours(client)
    # RBAC is most of the objects, so each kind gets its turn.
    by_kind = {
        kind: sorted(ref for ref in before if ref.kind == kind)
        for api in KINDS
        for kind in KINDS[api]
    }
    chosen = []
    while len(chosen) < 100:
        for refs in filter(None, by_kind.values()):
            chosen.append(refs.pop(chance.randrange(len(refs))))
    # Custom resources first, while their webhooks are still up.
    chosen = sorted(
        chosen[:100], key=lambda ref: "." not in ref.group or ref.group.endswith(".k8s.io")
    )
    # And so does each component, however few its objects.
    spared = {labels(before[ref])[COMPONENT]: ref for refs in by_kind.values() for ref in refs}
    drawn = {labels(before[ref])[COMPONENT] for ref in chosen}
    chosen[:0] = [ref for component, ref in spared.items() if component not in drawn]
    for ref in chosen:
        edit = chance.choice(edits(before[ref]))
        if edit is None:
            client.delete(before[ref])
        else:
            client.patch(before[ref], edit, manager="kubectl-edit")

    found = {change["subject"] for change in plan(sandbox)}
    assert {str(ref) for ref in chosen} - found == set()

    converge(sandbox)
    after = ours(client)
    assert after.keys() == before.keys()
    assert [str(ref) for ref in before if declared(before[ref]) != declared(after[ref])] == []
    writes = mlrack_writes(sandbox)
    assert converge(sandbox).changed == []
    assert mlrack_writes(sandbox) == writes


@pytest.mark.slow
def test_a_widened_webhook_whose_controller_is_down_is_mended_first(deployed):
    kubectl(
        deployed,
        "-n",
        "kueue-system",
        "scale",
        "deploy",
        "kueue-controller-manager",
        "--replicas=0",
    )
    client = deployed.client()
    api, kind = "admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration"
    widened = client.get(api, kind, "kueue-mutating-webhook-configuration")
    rule = {
        "apiGroups": ["apps"],
        "apiVersions": ["v1"],
        "operations": ["*"],
        "resources": ["deployments"],
    }
    for webhook in widened["webhooks"]:
        webhook.update(objectSelector={}, namespaceSelector={}, rules=[rule])
    client.update(widened, manager="kubectl-edit")
    eventually(lambda: not client.list("v1", "Pod", "kueue-system"))
    converge(deployed)
    assert plan(deployed) == []


@pytest.mark.slow
def test_deleted_certificates_and_a_deleted_namespace_come_back_in_one_run(deployed):
    kubectl(deployed, "-n", "volcano-system", "delete", "secret", "volcano-admission-secret")
    kubectl(deployed, "-n", "kubeflow-system", "delete", "secret", "kubeflow-trainer-webhook-cert")
    kubectl(deployed, "delete", "namespace", "kueue-system", "--wait=false")
    assert "Job/volcano-system/volcano-admission-init" in {c["subject"] for c in plan(deployed)}
    converge(deployed)
    assert plan(deployed) == []


@pytest.mark.slow
def test_bad_certificates_and_an_immutable_config_are_named_and_mended_in_one_run(deployed):
    garbage = '{"data": {"tls.crt": "Z2FyYmFnZQ==", "tls.key": "Z2FyYmFnZQ=="}}'
    secrets = ["volcano-system/volcano-admission-secret", "kueue-system/kueue-webhook-server-cert"]
    for namespace, name in (secret.split("/") for secret in secrets):
        kubectl(deployed, "-n", namespace, "patch", "secret", name, "-p", garbage)
    config = ("-n", "kueue-system", "patch", "configmap", "kueue-manager-config")
    kubectl(deployed, *config, "-p", '{"immutable": true}')
    notes = " ".join(change["note"] for change in plan(deployed))
    for secret in secrets:
        assert f"Secret/{secret} is unusable: tls.crt holds no certificate" in notes
    converge(deployed)
    after = json.loads(mlrack(deployed, "plan", "inventory", "--json").stdout)
    assert (after["changes"], [w for w in after["warnings"] if "has added" in w]) == ([], [])
