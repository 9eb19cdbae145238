"""The operator's settings on a real control plane, with the hosts' facts chosen by each test."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from mlrack import pins
from mlrack.errors import MlrackError
from mlrack.kube.objects import annotations, labels, of_kind
from mlrack.settings.queues import GPU
from mlrack.stack.render import ComponentStack
from mlrack.tasks import gpu_operator
from mlrack.tasks.common import capacity
from mlrack.tasks.common.gpus import NFD_PREFIX, VENDOR_LABELS, gpu_resources
from mlrack.tasks.gpu_operator.gates import DaemonSetsUpdatedGate, GpusReadyGate
from mlrack.tasks.gpu_operator.keys import DEPLOY_DRIVER, DEPLOY_TOOLKIT, MIG_CONFIG, NOTE
from mlrack.tasks.gpu_operator.labels import GpuNodeLabelsStep, NfdLabelledNodesGate
from mlrack.tasks.gpu_operator.operands import PLUGIN
from mlrack.tasks.gpu_operator.setup import env_of_policy_section
from mlrack.tasks.gpu_operator.stamp import SetPolicyRevisionLabelStep
from mlrack.tasks.teams.promises import gpu_quota_overcommit_problems
from tests.support.clusters import eventually, mlrack_writes
from tests.support.deploying import STANDINS, converge
from tests.support.gpu_sites import (
    ALONE,
    BARE,
    EQUIPPED,
    REQUESTS_ONLY,
    WITH_DRIVER,
    converge_here,
    policy_of,
    problems_of,
    set_labels,
    set_ready,
    site_of,
    with_containerd,
)
from tests.support.users import team

HOSTS = {"gpu-1": BARE, "gpu-2": BARE}
MIG = "nvidia.com/mig-1g.10gb"


@pytest.fixture
def client(module_sandbox):
    """The operator with default settings, whatever the previous test left."""
    client = module_sandbox.client()
    module_sandbox.set_faults()
    for name in HOSTS:
        set_ready(client, name, True)
    converge_here(site_of(HOSTS, client))
    return client


@pytest.fixture
def create(client):
    made = []
    yield lambda obj: made.append(client.create(obj, manager="test"))
    for obj in made:
        client.delete(obj)


def offered(client):
    return {name: gpu_resources(client.get("v1", "Node", name), "capacity") for name in HOSTS}


def pods(client, app):
    found = client.list("v1", "Pod", "gpu-operator", labels=f"app={app}")
    return {pod["metadata"]["uid"]: pod["spec"].get("nodeName") for pod in found}


def errors(site):
    return [problem for problem in problems_of(site) if not problem.warning]


def nfd_worker(namespace, release):
    own = {
        "app.kubernetes.io/name": "node-feature-discovery",
        "app.kubernetes.io/instance": release,
    }
    container = {"name": "worker", "image": "r.example.com/nfd:v1", "command": ["nfd-worker"]}
    pod = {"nodeSelector": {"nowhere": "true"}, "containers": [container]}
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": f"{release}-worker", "namespace": namespace, "labels": own},
        "spec": {
            "selector": {"matchLabels": own},
            "template": {"metadata": {"labels": own}, "spec": pod},
        },
    }


def test_time_slicing_comes_changes_and_goes_with_its_setting(client):
    def share(replicas):
        sharing = [{"nodes": ["gpu-2"], "time_slicing": replicas}]
        return converge_here(site_of(HOSTS, client, gpu_sharing=sharing))

    share(4)
    assert offered(client) == {"gpu-1": {GPU: 4}, "gpu-2": {GPU: 16}}
    plugins = pods(client, "nvidia-device-plugin-daemonset")
    assert share(4) == []

    share(2)
    assert offered(client) == {"gpu-1": {GPU: 4}, "gpu-2": {GPU: 8}}
    kept = plugins.items() & pods(client, "nvidia-device-plugin-daemonset").items()
    assert [node for _, node in kept] == ["gpu-1"]

    converge_here(site_of(HOSTS, client))
    assert offered(client) == {"gpu-1": {GPU: 4}, "gpu-2": {GPU: 4}}
    assert NOTE not in annotations(client.get("v1", "Node", "gpu-2"))
    assert client.list("v1", "ConfigMap", "gpu-operator", labels="mlrack/component") == []


@pytest.mark.parametrize(
    ("strategy", "replicas", "resources"),
    [("single", 1, {GPU: 28}), ("mixed", 2, {MIG: 56})],
)
def test_mig_is_set_up_and_undone(client, strategy, replicas, resources):
    sharing = [{"nodes": ["gpu-1"], "mig": "all-1g.10gb", "time_slicing": replicas}]
    data = {"gpu_sharing": sharing, "gpu_mig_strategy": strategy}

    converge_here(site_of(HOSTS, client, **data))
    assert offered(client) == {"gpu-1": resources, "gpu-2": {GPU: 4}}
    assert converge_here(site_of(HOSTS, client, **data)) == []

    converge_here(site_of(HOSTS, client))
    assert offered(client) == {"gpu-1": {GPU: 4}, "gpu-2": {GPU: 4}}
    assert labels(client.get("v1", "Node", "gpu-1"))[MIG_CONFIG] == "all-disabled"


def test_a_layout_that_does_not_fit_ends_the_wait(client):
    site = site_of(HOSTS, client, gpu_sharing=[{"nodes": ["gpu-1"], "mig": "all-9g.1gb"}])

    with pytest.raises(MlrackError, match=r"Gave up .*gpu-1 could not apply the MIG layout"):
        converge_here(site)


def test_a_group_keeps_its_sharing_while_its_host_cannot_be_recognised(client):
    def site_with(**changed):
        site = site_of(HOSTS, client, gpu_sharing=[{"group": "lab", "time_slicing": 3}])
        site.machines[0] = replace(site.machines[0], groups={"gpu_nodes", "lab"}, **changed)
        return site

    converge_here(site_with())

    assert offered(client) == {"gpu-1": {GPU: 12}, "gpu-2": {GPU: 4}}
    assert converge_here(site_with(node=None, facts=None)) == []


def test_mixed_nodes_each_keep_their_own_driver_also_while_unreachable(client):
    linked = replace(EQUIPPED, operator_cdi_hook=True)
    converge_here(site_of({"gpu-1": BARE, "gpu-2": linked}, client))

    for app in ("nvidia-driver-daemonset", "nvidia-container-toolkit-daemonset"):
        eventually(lambda app=app: list(pods(client, app).values()) == ["gpu-1"])
    for hosts in ({"gpu-1": BARE, "gpu-2": None}, {"gpu-1": None, "gpu-2": linked}, {}):
        assert converge_here(site_of(hosts, client)) == []

    GpuNodeLabelsStep(site_of(HOSTS, client), remove=True).execute()
    left = labels(client.get("v1", "Node", "gpu-2"))
    assert "false" not in (left.get(DEPLOY_DRIVER), left.get(DEPLOY_TOOLKIT))


def test_an_opt_out_waits_until_feature_discovery_has_seen_the_node(client, module_sandbox):
    def verdict(facts):
        return NfdLabelledNodesGate(site_of({"gpu-1": BARE, "gpu-2": facts}, client)).check(client)

    with module_sandbox.paused():
        found = labels(client.get("v1", "Node", "gpu-2"))
        set_labels(client, "gpu-2", {key: None for key in found if key.startswith(NFD_PREFIX)})

        assert "not labelled gpu-2" in verdict(WITH_DRIVER).reason and verdict(BARE) is None
        assert verdict(replace(WITH_DRIVER, nouveau_loaded=True))
    eventually(lambda: verdict(WITH_DRIVER) is None)


def test_the_toolkit_keeps_its_settings_while_a_host_is_unreachable(client):
    odd = with_containerd(BARE, socket="/run/odd.sock", config_version=2, dumped_version=4)
    converge_here(site_of({"gpu-1": BARE, "gpu-2": odd}, client))

    spec = policy_of(site_of({"gpu-1": BARE, "gpu-2": None}, client))

    wanted = {"CONTAINERD_SOCKET": "/run/odd.sock", "RUNTIME_CONFIG_SOURCE": "file"}
    assert env_of_policy_section(spec, "toolkit") == wanted | REQUESTS_ONLY


def test_rke2_is_known_by_its_nodes_alone(client):
    site = site_of({}, client)
    for node in site.nodes:
        node["status"]["nodeInfo"]["kubeletVersion"] = "v1.34.3+rke2r1"

    env = env_of_policy_section(policy_of(site), "toolkit")

    assert env == {"CONTAINERD_SOCKET": "/run/k3s/containerd/containerd.sock", **REQUESTS_ONLY}


def test_a_node_that_is_down_holds_up_no_other(client):
    set_ready(client, "gpu-1", False)
    site = site_of(HOSTS, client, gpu_sharing=[{"time_slicing": 2}])

    converge_here(site)

    assert offered(client)["gpu-2"] == {GPU: 8}
    assert "Not waiting for the GPUs of gpu-1: it is down." in site.warnings


def test_a_node_whose_runtime_restarts_is_waited_for(client, module_sandbox):
    def verdict(seconds):
        since = (datetime.now(UTC) - timedelta(seconds=seconds)).isoformat(timespec="seconds")
        down = {"type": "Ready", "status": "False", "reason": "KubeletNotReady"}
        status = {"conditions": [{**down, "lastTransitionTime": since}]}
        client.patch(client.get("v1", "Node", "gpu-1"), {"status": status}, subresource="status")
        return GpusReadyGate(site_of(HOSTS, client), "cluster-policy").check(client)

    with module_sandbox.paused():
        assert "gpu-1 is not Ready" in verdict(1).reason
        assert verdict(600) is None


def test_ready_without_gpus_is_not_ready(client, module_sandbox):
    def verdict(hosts):
        return GpusReadyGate(site_of(hosts, client), "cluster-policy").check(client)

    with module_sandbox.paused():
        none = {"status": {"allocatable": {GPU: "0"}}}
        client.patch(client.get("v1", "Node", "gpu-2"), none, subresource="status")

        assert "gpu-2 has no allocatable nvidia.com/gpu" in verdict(HOSTS).reason
        assert verdict({"gpu-1": None, "gpu-2": None})
        assert verdict({"gpu-1": BARE, "gpu-2": None}) is None


def test_a_node_that_the_operator_is_tainted_off_is_not_waited_for(client, module_sandbox):
    site = site_of(HOSTS, client)
    gate, node = GpusReadyGate(site, "cluster-policy"), client.get("v1", "Node", "gpu-2")

    def taint(*keys):
        taints = [{"key": key, "value": "a", "effect": "NoSchedule"} for key in keys]
        client.patch(node, {"spec": {"taints": taints}})
        return gate.check(client)

    with module_sandbox.paused():
        client.patch(node, {"status": {"allocatable": {GPU: "0"}}}, subresource="status")
        tolerated, barred, _ = taint(GPU), taint("example.com/reserved"), taint()

    assert (bool(tolerated), barred) == (True, None)
    assert "do not tolerate its taint example.com/reserved" in site.warnings[0]


def test_nodes_that_await_a_reboot_are_not_waited_for_and_their_gpus_count(client, module_sandbox):
    hosts = dict.fromkeys(HOSTS, replace(BARE, nouveau_loaded=True, boot_id="first"))

    def outcome(gpus=8, **data):
        site = site_of(hosts, client, teams=[team("vision", gpus)], **data)
        site.set_persistent_note(capacity.NOTE, None)
        pending = GpusReadyGate(site, "cluster-policy").check(client)
        return bool(pending), bool(gpu_quota_overcommit_problems(site))

    with module_sandbox.paused():
        for name in HOSTS:
            none = {"status": {"allocatable": {GPU: "0"}, "capacity": {GPU: "0"}}}
            client.patch(client.get("v1", "Node", name), none, subresource="status")

        assert outcome() == (False, False)
        assert outcome(gpus=9) == (False, True)
        assert outcome(allow_reboot=True) == (True, True)


def test_the_gates_do_not_trust_a_ready_from_before_any_change(client, module_sandbox):
    site = site_of(HOSTS, client)
    gates, before = (
        (DaemonSetsUpdatedGate(site), GpusReadyGate(site, "cluster-policy")),
        pods(client, PLUGIN),
    )
    policy = client.get("nvidia.com/v1", "ClusterPolicy", "cluster-policy")

    with module_sandbox.paused():
        client.patch(policy, {"spec": {"migManager": {"version": "v2"}}})
        assert SetPolicyRevisionLabelStep(site).plan()
        SetPolicyRevisionLabelStep(site).execute()

        assert all("updated" in gate.check(client).reason for gate in gates)
    site.waiter.wait(gates)
    assert pods(client, PLUGIN) == before and not SetPolicyRevisionLabelStep(site).plan()


def test_a_label_that_promises_a_missing_driver_is_reported(client):
    set_labels(client, "gpu-1", {DEPLOY_DRIVER: "pre-installed"})
    found = errors(site_of(HOSTS, client))
    set_labels(client, "gpu-1", {DEPLOY_DRIVER: None})

    assert [problem.subject for problem in found] == ["gpu-1"]
    assert f"kubectl label node gpu-1 {DEPLOY_DRIVER}-" in found[0].remedy


@pytest.mark.parametrize(
    ("namespace", "release", "bundled"),
    [
        ("default", "nfd", False),
        ("gpu-operator", "nfd", False),
        ("default", "gpu-operator-17", True),
    ],
)
def test_a_foreign_feature_discovery_is_reused(
    client, create, upstream, namespace, release, bundled
):
    create(nfd_worker(namespace, release))

    objects = ComponentStack(
        site_of(HOSTS, client, gpu_operator_source=None, mirror=upstream), [gpu_operator.install]
    ).objects()

    names = [obj["metadata"]["name"] for obj in objects]
    assert any("node-feature" in name or "nfd" in name for name in names) == bundled
    assert "cluster-policy" in names


def test_a_foreign_feature_discovery_must_give_the_vendor_label(client, create, module_sandbox):
    create(nfd_worker("default", "nfd"))
    assert errors(site_of(HOSTS, client)) == []

    with module_sandbox.paused():
        other = "feature.node.kubernetes.io/pci-10de_2330.present"
        set_labels(client, "gpu-2", {VENDOR_LABELS[0]: None, other: "true"})
        (problem,) = errors(site_of(HOSTS, client))

    assert problem.subject == "gpu-2"
    assert "deviceLabelFields" in problem.remedy


def test_the_adjusted_policy_fits_the_schema_of_every_pinned_version(sandbox, upstream):
    client = sandbox.client()
    odd = with_containerd(WITH_DRIVER, socket="/run/odd.sock", config_version=2)
    data = {"gpu_operator_source": None, "mirror": upstream, "gpu_mode": "hook"}
    data["gpu_sharing"] = [{"time_slicing": 2, "mig": "all-1g.10gb"}]

    for version in pins.pinned_versions("gpu-operator"):
        site = site_of({"gpu-2": odd}, gpu_operator_version=version, **data)
        objects = ComponentStack(site, [gpu_operator.install]).objects()
        client.apply(*of_kind(objects, "CustomResourceDefinition", "clusterpolicies.nvidia.com"))
        (policy,) = of_kind(objects, "ClusterPolicy")

        def stored(policy=policy):
            with suppress(MlrackError):  # The new schema takes a moment to be served.
                return client.apply(policy, dry_run=True)["spec"]

        spec = eventually(stored)
        for part in ("cdi", "mig", "devicePlugin", "toolkit"):
            assert policy["spec"][part].items() <= spec[part].items()


@pytest.mark.slow
def test_a_cluster_without_gpus_fails_at_once(new_sandbox):
    client = new_sandbox(gpu_nodes=0).client()

    with pytest.raises(MlrackError, match=r"Gave up .*No node of this cluster has an NVIDIA GPU"):
        converge_here(site_of({}, client))

    assert "gpu_operator_enabled = False" in errors(site_of({}, client))[0].remedy


@pytest.mark.slow
def test_the_quota_follows_the_sharing_of_an_inventory_group(sandbox):
    data = {**ALONE, "kueue_enabled": True, "kueue_source": STANDINS["kueue_source"]}
    data["gpu_sharing"] = [
        {"nodes": ["gpu-1"], "mig": "all-1g.10gb"},
        {"group": "gpu_nodes", "time_slicing": 4},
    ]

    first = converge(sandbox, gpu_mig_strategy="mixed", **data)
    writes = mlrack_writes(sandbox)

    queue = sandbox.client().get("kueue.x-k8s.io/", "ClusterQueue", "gpu-clusterqueue")
    resources = queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
    quota = {resource["name"]: str(resource["nominalQuota"]) for resource in resources}
    assert {GPU: "16", MIG: "28"}.items() <= quota.items()
    assert "GPU check on gpu-1: scheduled, not executed" in first.output
    assert converge(sandbox, gpu_mig_strategy="mixed", **data).changed == []
    assert mlrack_writes(sandbox) == writes
