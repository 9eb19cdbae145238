"""Clusters that differ a little from the sandbox. The tests share one, and undo their changes."""

import pytest

from mlrack.deploy import catalog
from mlrack.facts import Gpu, HostFacts
from mlrack.kube.objects import dig, name_of, object_stub, of_kind
from mlrack.kube.pods import pods_of
from mlrack.pins import RELEASES
from mlrack.preflight import assumptions
from mlrack.settings.kubeflow import ISTIO
from mlrack.yamlfile import dump_documents
from tests.support.clusters import MIRROR, eventually
from tests.support.deploying import STANDINS, mlrack
from tests.support.staged_cluster import (
    EVERYWHERE,
    WORKERS,
    assert_rows,
    own,
    workload,
)
from tests.support.users import team

NFS = {"shared_storage": {"kind": "nfs", "server": "nas.example.com", "path": "/srv/ml"}}


@pytest.mark.parametrize("release", RELEASES)
def test_the_built_in_components_assume_nothing_that_a_plain_cluster_lacks(cluster, release):
    data = {"kubeflow_enabled": release == "2026.08", "monitoring_enabled": True, **NFS}
    names = [task.name for task in catalog.all_components()]
    stack = cluster.stack(*names, stack_release=release, teams=[team("vision")], **data)

    assert list(assumptions.check_cluster_assumptions(stack, names)) == []


APART = {
    "podAntiAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {
                "topologyKey": "kubernetes.io/hostname",
                "labelSelector": {"matchLabels": {"app": "db"}},
            }
        ]
    }
}
SSD, TAINTED = {"nodeSelector": {"disk": "ssd"}}, {"node_taints": ["lab=gpu:NoSchedule"]}
LABEL_TO_COME = {"nodeSelector": {"mlrack/flavor": "h100"}}


@pytest.mark.parametrize(
    ("fields", "data", "expected"),
    [
        (SSD, {}, ["error No node would take Deployment/default/db: cp-1, gpu-1, gpu-2 cannot"]),
        (SSD, {"node_labels": {"disk": "ssd"}}, []),
        ({**SSD, "replicas": 0}, {}, []),
        ({**SSD, "kind": "DaemonSet"}, {}, ["warning cannot meet disk=ssd"]),
        (LABEL_TO_COME, {}, ["warning cannot meet mlrack/flavor=h100"]),
        ({**LABEL_TO_COME, "kind": "DaemonSet"}, {}, []),
        ({}, TAINTED, ["error gpu-1, gpu-2 would need a toleration for lab"]),
        ({"tolerations": EVERYWHERE}, TAINTED, []),
        ({"container": {"resources": {"limits": {"memory": "1Ti"}}}}, {}, ["error the memory"]),
        ({"affinity": APART, "replicas": 3}, {}, ["error only gpu-1, gpu-2 would take one"]),
        ({"affinity": APART, "replicas": 2}, {}, []),
    ],
)
def test_pods_that_no_node_would_take_are_named(cluster, fields, data, expected):
    assert_rows(cluster.rows("nodes", own("db", workload("db", **fields)), **data), *expected)


def pipelines_on_amd64(cluster, **data):
    objects = cluster.stack("pipelines", **data).objects()
    selector = ("spec", "template", "spec", "nodeSelector", "kubernetes.io/arch")
    [argo] = of_kind(objects, "ConfigMap", "workflow-controller-configmap")
    steps = {"steps"} if "arch: amd64" in argo["data"].get("workflowDefaults", "") else set()
    return steps | {name_of(obj) for obj in objects if dig(obj, *selector) == "amd64"}


def test_pipelines_amd64_pods_keep_off_arm_nodes_or_are_refused(cluster):
    assert pipelines_on_amd64(cluster) == set()

    cluster.make_arm("gpu-1")
    assert pipelines_on_amd64(cluster) == {"metadata-grpc-deployment", "metadata-writer"}
    assert {"ml-pipeline", "steps"} < pipelines_on_amd64(cluster, stack_release="2026.03")

    cluster.make_arm("gpu-2")
    errors = cluster.errors("local_path", "pipelines")
    assert_rows(
        errors, *["error gpu-1, gpu-2 cannot meet kubernetes.io/arch=amd64 (found: arm64)"] * 2
    )
    patch = {"kind": "Deployment", "metadata": {"name": "metadata-writer"}}
    mine = {"containers": [{"name": "main", "image": "example.com/writer:arm"}]}
    patches = [{**patch, "spec": {"template": {"spec": mine}}}]
    assert pipelines_on_amd64(cluster, pipelines_patches=patches) == {"metadata-grpc-deployment"}


def system_config(name, **data):
    return {**object_stub("v1", "ConfigMap", name, "kube-system"), "data": data}


KUBEADM = system_config(
    "kubeadm-config", ClusterConfiguration="networking:\n  dnsDomain: lab.internal\n"
)


def corefile(zones):
    return system_config(
        "coredns", Corefile=f".:53 {{\n  kubernetes {zones} in-addr.arpa {{\n  }}\n}}"
    )


@pytest.mark.parametrize(
    ("configs", "domain"),
    [
        ([KUBEADM], "lab.internal"),
        ([corefile("k8s.example.org.")], "k8s.example.org"),
        ([KUBEADM, corefile("lab.internal cluster.local")], "cluster.local"),
    ],
)
def test_pipelines_is_given_the_clusters_domain(cluster, configs, domain):
    for config in configs:
        cluster.create(config)
    objects = cluster.stack("pipelines").objects()

    [api] = of_kind(objects, "Deployment", "ml-pipeline")
    [config] = of_kind(objects, "ConfigMap", "pipeline-install-config")
    assert {"name": "CLUSTER_DOMAIN", "value": domain} in api["spec"]["template"]["spec"][
        "containers"
    ][0]["env"]
    assert config["data"].get("CLUSTER_DOMAIN", ".svc.cluster.local") == f".svc.{domain}"


def test_what_cannot_be_given_the_domain_is_named(cluster):
    cluster.create(KUBEADM)
    built_in = "error domain is lab.internal, and {} has cluster.local built in"

    older = cluster.errors("local_path", "pipelines", stack_release="2026.03")
    assert_rows(older, built_in.format("Pipelines 2.15.0"))
    assert_rows(cluster.errors(ISTIO, kubeflow_enabled=True), built_in.format("Kubeflow"))
    unclear = workload("wiki", container={"args": ["--suffix", "cluster.local"]})
    assert_rows(cluster.rows(own("wiki", unclear)), "warning is left in Deployment/default/wiki")


def set_kubelet_version(cluster, suffix):
    usual = dig(cluster.client.get("v1", "Node", "cp-1"), "status", "nodeInfo", "kubeletVersion")
    new, old = ({"status": {"nodeInfo": {"kubeletVersion": v}}} for v in (usual + suffix, usual))
    cluster.patch_nodes(["cp-1", *WORKERS], new, old, subresource="status")


def test_on_k0s_the_nfs_driver_and_dcgm_get_the_kubelets_folder(cluster):
    set_kubelet_version(cluster, "+k0s")
    hosts = {name: HostFacts(gpus=(Gpu("0", 0x2330),)) for name in WORKERS}

    driver = str(cluster.stack("shared_storage", **NFS).objects())
    assert "/var/lib/kubelet" not in driver and "/var/lib/k0s/kubelet/plugins_registry" in driver
    policy = cluster.spec("gpu_operator", "ClusterPolicy", None, hosts=hosts)
    assert policy["hostPaths"]["kubeletRootDir"] == "/var/lib/k0s/kubelet"
    older = cluster.rows("gpu_operator", hosts=hosts, stack_release="2026.03")
    assert any("metrics will name no pod" in row for row in older)


def test_a_kubelets_folder_outlasts_its_hosts_absence_and_must_agree(cluster):
    hosts = {name: HostFacts(kubelet_folder="/data/k") for name in WORKERS}
    site = cluster.stack("shared_storage", hosts=hosts, **NFS).site
    site.save_record(site.record)
    cluster.remove_afterwards(object_stub("v1", "ConfigMap", "mlrack-record", "kube-system"))

    unreachable = cluster.spec(
        "shared_storage", "DaemonSet", None, hosts=dict.fromkeys(WORKERS), **NFS
    )
    assert "/data/k/pods" in str(unreachable)
    hosts["gpu-2"] = HostFacts(kubelet_folder="/var/lib/kubelet")
    errors = cluster.errors("shared_storage", hosts=hosts, **NFS)
    assert_rows(errors, *["error differs: /data/k on gpu-1; /var/lib/kubelet on gpu-2"] * 2)


def istio_agent(cluster, **options):
    return cluster.spec(ISTIO, "DaemonSet", "istio-cni-node", kubeflow_enabled=True, **options)


def test_istios_agent_takes_k3ss_folders_only_with_its_flannel(cluster):
    set_kubelet_version(cluster, "+k3s1")
    assert "/var/lib/rancher/k3s/data/cni" in str(istio_agent(cluster))

    calico = workload(
        "calico", "DaemonSet", volumes=[{"name": "a", "hostPath": {"path": "/etc/cni/net.d"}}]
    )
    cluster.create(calico)
    assert "rancher" not in str(istio_agent(cluster))
    for arguments, own_flannel in (
        ('["server"]', True),
        ('["server","--flannel-backend","none"]', False),
    ):
        new, old = (
            {"metadata": {"annotations": {"k3s.io/node-args": a}}} for a in (arguments, None)
        )
        cluster.patch_nodes(["cp-1"], new, old)
        assert ("rancher" in str(istio_agent(cluster))) == own_flannel


def test_istios_agent_gets_its_selinux_type_unless_it_works_without(cluster):
    hosts = {"gpu-1": HostFacts(selinux="enforcing")}
    assert "spc_t" in str(istio_agent(cluster))

    older = workload("istio-cni-node", "DaemonSet")
    older["metadata"]["namespace"] = "kube-system"
    cluster.run(older)
    assert "spc_t" not in str(istio_agent(cluster, hosts=hosts))
    with cluster.sandbox.paused():
        cluster.client.delete(pods_of(cluster.client, older)[0], gracePeriodSeconds=0)
        eventually(lambda: cluster.client.reread(older)["status"].get("numberUnavailable"), 20)
        assert "spc_t" in str(istio_agent(cluster, hosts=hosts))


def test_a_second_node_feature_discovery_is_refused_with_both_names(cluster):
    worker = workload("network-nfd-worker", "DaemonSet", image="node-feature-discovery")

    errors = cluster.errors("gpu_operator", own("network", worker))

    assert_rows(errors, "error gpu_operator and network: Both bring node-feature-discovery")
    harmless = "DaemonSet/default/network-nfd-worker"
    assert_rows(cluster.errors("gpu_operator", own("network", worker), harmless_workloads=harmless))


def test_an_entry_of_charts_is_checked_like_any_component(cluster, tmp_path):
    worker = workload("nfd-worker", "DaemonSet", image="node-feature-discovery")
    (file := tmp_path / "all.yaml").write_text(dump_documents([worker, workload("db", **SSD)]))
    charts = [{"name": "network", "namespace": "default", "files": [str(file)]}]

    done = mlrack(
        cluster.sandbox,
        "plan",
        "inventory",
        mirror=MIRROR,
        charts=charts,
        only="network,gpu_operator",
    )

    said = " ".join(done.output.split())
    assert done.returncode == 1 and "Both bring node-feature-discovery" in said, said
    assert "No node would take Deployment/default/db" in said


def test_doctor_does_not_promise_to_remove_a_components_own_feature_discovery(cluster):
    for name in ("one", "two"):
        worker = workload(name, "DaemonSet", container={"command": ["nfd-worker"]})
        worker["metadata"]["labels"] = {"mlrack/component": name}
        cluster.create(worker)

    said = " ".join(mlrack(cluster.sandbox, "doctor", "inventory", **STANDINS).output.split())

    assert "Leave it out of one of these components" in said and "A deploy removes" not in said


def test_two_components_may_not_bring_one_object_or_one_controller(cluster):
    config, space = (
        object_stub("v1", "ConfigMap", "a", "default"),
        object_stub("v1", "Namespace", "shared"),
    )

    both = cluster.rows(*(own(name, dict(config), dict(space)) for name in ("one", "two")))
    assert_rows(both, "error one and two: Both bring ConfigMap/default/a, and")
    second = own("batch", workload("batch", image="kueue"))
    assert_rows(
        cluster.errors("kueue", second, **STANDINS), "error kueue and batch: Both bring kueue"
    )


@pytest.mark.parametrize(
    ("gpu", "devices", "expected"),
    [
        (
            {"a6000": 1},
            (0x2230, 0x20B2),
            ["error give: a100, pg509-210, rtx-a6000. Did you mean 'rtx-a6000'"],
        ),
        ({"a6000": 0}, (0x2230, 0x2230), ["error flavor a6000: A quota names it"]),
        ({"rtx-a6000": 1, "h100": 1}, (0x2230, 0x2330), []),
        ({"rtx-a6000": 2}, (0x2230, 0x2330), ["error promised 2 GPUs of the flavor 'rtx-a6000'"]),
        ({"x9000": 1}, (0x2230, 0x3FFF), []),
    ],
)
def test_a_quota_for_a_model_that_no_host_has_is_refused(cluster, gpu, devices, expected):
    hosts = {name: HostFacts(gpus=(Gpu("0", d),)) for name, d in zip(WORKERS, devices, strict=True)}
    data = {**STANDINS, "flavors_by_model": True, "teams": [team("vision", gpu)]}
    stack = cluster.stack("kueue", "teams", hosts=hosts, **data)

    found = dict.fromkeys(
        row for part in stack.parts for check in part.checks for row in check() or ()
    )

    assert_rows([f"error {row}" for row in found if not row.warning], *expected)
