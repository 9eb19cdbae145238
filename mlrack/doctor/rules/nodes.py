"""Find faults of Kubernetes itself: its nodes and cluster DNS."""

from collections.abc import Iterator

from mlrack.doctor.expectations import NODE_BREAKS
from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.layout import platform_namespaces, service_has_ready_endpoint
from mlrack.doctor.snapshot import ClusterSnapshot, qualified_name
from mlrack.doctor.troubled_pods import troubled_pods
from mlrack.kube.amounts import parse_resource_amounts, pod_requests
from mlrack.kube.nodes import (
    DRAIN,
    DRAINED,
    DRAINING,
    RETURNING,
    drain_state,
    node_labels_and_taints_allow,
)
from mlrack.kube.objects import Obj, condition, dig, is_condition_true, name_of, namespace_of

_DRAIN_STATES = {
    DRAINING: "The node is being drained, so it takes no new pods and counts towards no quota.",
    DRAINED: "The node is drained, so it takes no pods and counts towards no quota.",
    RETURNING: "The node's return from a drain has not finished, so it counts towards no quota.",
}


@rule("node-down", rank=200)
def find_unready_nodes(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for node in cluster.all("Node"):
        if not is_condition_true(node, "Ready") and not cluster.is_drained(name_of(node)):
            ready = condition(node, "Ready")
            yield Finding(
                qualified_name(node),
                "The node is not ready.",
                [f"{ready.get('reason', 'no status')}: {ready.get('message', '')}"],
                "Check that it runs, then its kubelet and its container runtime.",
                cluster.ssh_command(
                    name_of(node), "sudo", "journalctl", "-u", "kubelet", "-n", "50"
                ),
                breaks=["a node", *(name for breaks in NODE_BREAKS for name in breaks(node))],
                needs=[f"runtime on {name_of(node)}", f"pod network on {name_of(node)}"],
            )


@rule("node-drained", rank=205)
def find_drained_nodes(cluster: ClusterSnapshot) -> Iterator[Finding]:
    """Report drained nodes. A drain is a fault only if a pod of the platform needs the node."""
    for node in filter(drain_state, cluster.all("Node")):
        unplaced = (each.pod for each in troubled_pods(cluster) if each.unschedulable_message)
        waiting = [pod for pod in unplaced if _pod_would_fit_node(node, pod)]
        needed = [pod for pod in waiting if namespace_of(pod) in platform_namespaces(cluster)]
        cause = _DRAIN_STATES.get(drain_state(node), _DRAIN_STATES[DRAINED])
        yield Finding(
            qualified_name(node),
            cause + (" Pods of the platform have no other node." if needed else ""),
            [f"its annotation {DRAIN} is {drain_state(node)}"]
            + [f"{qualified_name(pod)} waits for a node" for pod in (needed or waiting)[:3]],
            "Return it to service once it is repaired.",
            cluster.mlrack_command("node", "return", name_of(node)),
            breaks=[f"scheduling {qualified_name(pod)}" for pod in needed or waiting],
            normal=not needed,
        )


def _pod_would_fit_node(node: Obj, pod: Obj) -> bool:
    """Return whether the node could run the pod if the node were empty.

    GPUs are not compared, because their number is unknown while a node is off.
    """
    room = parse_resource_amounts(dig(node, "status", "allocatable"))
    asked = pod_requests(pod["spec"])
    return node_labels_and_taints_allow(node, pod) and all(
        asked[name] <= room[name] for name in ("cpu", "memory")
    )


@rule("node-pressure", rank=210)
def find_nodes_under_pressure(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for node in cluster.all("Node"):
        for name, lack in (("DiskPressure", "disk space"), ("MemoryPressure", "memory")):
            if is_condition_true(node, name) and is_condition_true(node, "Ready"):
                yield Finding(
                    qualified_name(node),
                    f"The node is short of {lack}, so it evicts pods and takes no new ones.",
                    [f"{name}: {condition(node, name).get('message', '')}"],
                    "Free some of that on the node. Training images take 10 GB and more each.",
                    cluster.kubectl("describe", on=node),
                )


@rule("dns-down", rank=215)
def find_cluster_dns_outage(cluster: ClusterSnapshot) -> Iterator[Finding]:
    service = cluster.find("Service", "kube-dns", "kube-system")
    if service and not service_has_ready_endpoint(cluster, "kube-system", "kube-dns"):
        yield Finding(
            qualified_name(service),
            "Cluster DNS is down, so pods find neither each other nor the API server.",
            ["the Service has no ready endpoint"],
            "Bring CoreDNS back.",
            cluster.kubectl("-n", "kube-system", "describe", "pods", "-l", "k8s-app=kube-dns"),
            breaks=["cluster DNS"],
            needs=["the pod network"],
        )
