"""A component never takes a host port that a pod or a program of the host uses."""

import pytest

from mlrack.facts import HostFacts, Port
from mlrack.kube.objects import object_stub, of_kind
from mlrack.kube.pods import pods_of
from mlrack.stack.order import all_steps
from tests.support.lab import is_running
from tests.support.staged_cluster import (
    WORKERS,
    assert_rows,
    own,
    workload,
)


def exporter_port(cluster, **options):
    objects = cluster.stack("monitoring", monitoring_enabled=True, **options).objects()
    [exporter], [policy] = (
        of_kind(objects, k, "node-exporter") for k in ("DaemonSet", "NetworkPolicy")
    )
    main, proxy = exporter["spec"]["template"]["spec"]["containers"]
    port = proxy["ports"][0]["hostPort"]
    assert f"--secure-listen-address=[$(IP)]:{port}" in proxy["args"]
    assert f"--upstream=http://127.0.0.1:{port + 1}/" in proxy["args"]
    assert f"--web.listen-address=127.0.0.1:{port + 1}" in main["args"]
    assert policy["spec"]["ingress"][0]["ports"][0]["port"] == port
    return port, exporter


@pytest.fixture(scope="module")
def monitoring_namespace(module_sandbox):
    client = module_sandbox.client()
    client.create(object_stub("v1", "Namespace", "monitoring"))
    client.create(object_stub("v1", "ServiceAccount", "node-exporter", "monitoring"))


def test_the_clusters_own_node_exporter_keeps_running(cluster, monitoring_namespace):
    theirs = cluster.run(workload("exporter", "DaemonSet", 9100, hostNetwork=True))
    pods = pods_of(cluster.client, theirs)

    cluster.run(exporter_port(cluster)[1])

    assert len(pods) == 2 and all(is_running(cluster.client, pod) for pod in pods)


def test_our_node_exporter_avoids_the_hosts_programs(cluster):
    hosts = {"gpu-1": HostFacts(listening=(Port(9100), Port(19101)))}
    assert exporter_port(cluster, hosts=hosts)[0] == 19102


def test_an_installed_exporter_moves_only_when_its_port_is_wanted(cluster, monitoring_namespace):
    older = workload("node-exporter", "DaemonSet", 9100)
    older["metadata"]["namespace"] = "monitoring"
    cluster.run(older)
    its_own_socket = {"gpu-1": HostFacts(listening=(Port(9100, address="192.0.2.1"),))}
    assert exporter_port(cluster, hosts=its_own_socket)[0] == 9100

    cluster.create(workload("evicted", "DaemonSet", 9100))
    assert exporter_port(cluster)[0] == 19100


ON_GPU_1 = {"nodeSelector": {"kubernetes.io/hostname": "gpu-1"}}


def test_a_host_port_that_a_pod_holds_is_refused_where_no_node_is_left(cluster):
    cluster.run(workload("theirs", port=80, **ON_GPU_1))
    taken = "error host port 80/TCP, which Deployment/default/theirs uses on gpu-1."

    assert_rows(cluster.rows(own("web", workload("web", "DaemonSet", 80))), taken)
    assert_rows(cluster.rows(own("web", workload("web", port=80, replicas=2))), taken)
    assert_rows(cluster.rows(own("web", workload("web", port=80))))
    udp = {"ports": [{"containerPort": 80, "hostPort": 80, "protocol": "UDP"}]}
    assert_rows(cluster.rows(own("web", workload("web", "DaemonSet", container=udp))))


def test_a_host_port_is_checked_against_the_hosts_and_the_other_components(cluster):
    web = own(
        "web",
        workload(
            "web", "DaemonSet", hostNetwork=True, container={"ports": [{"containerPort": 80}]}
        ),
    )
    hosts = {"gpu-2": HostFacts(listening=(Port(80),)), "cp-1": HostFacts(listening=(Port(80),))}

    assert_rows(cluster.rows(web, hosts=hosts), "error a program on the host uses on gpu-2.")
    wiki = own("wiki", workload("wiki", port=80))
    assert_rows(cluster.rows(web, wiki), "error which DaemonSet/default/web uses on gpu-1, gpu-2.")


def test_an_installed_workload_is_not_refused_for_its_own_port(cluster):
    web = own("web", made := workload("web", "DaemonSet", 80))
    for step in all_steps(cluster.stack(web)):
        step.execute()
    cluster.remove_afterwards(made)
    cluster.remove_afterwards(object_stub("v1", "ConfigMap", "mlrack-record", "kube-system"))
    cluster.wait(made)
    hosts = {name: HostFacts(listening=(Port(80),)) for name in WORKERS}

    changed = own("web", workload("web", "DaemonSet", 80, image="newer"))
    assert_rows(cluster.rows(changed, hosts=hosts))
    cluster.create(workload("late", "DaemonSet", 80))
    assert_rows(cluster.rows(web, hosts=hosts), "warning DaemonSet/default/late uses")
