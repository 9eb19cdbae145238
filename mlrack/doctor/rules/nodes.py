"""Faults of Kubernetes itself."""

from collections.abc import Iterator

from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.layout import is_served
from mlrack.doctor.snapshot import ClusterSnapshot, subject
from mlrack.kube.objects import Obj, condition, is_true, labels, name_of
from mlrack.tasks.gpu_operator.devices import gpu_resources


@rule("node-down")
def node_down(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for node in cluster.all("Node"):
        if not is_true(node, "Ready") and not cluster.is_drained(name_of(node)):
            ready = condition(node, "Ready")
            yield Finding(
                subject(node),
                "The node is not ready.",
                [f"{ready.get('reason', 'no status')}: {ready.get('message', '')}"],
                "Check that it runs, then its kubelet and its container runtime.",
                cluster.ssh(name_of(node), "sudo", "journalctl", "-u", "kubelet", "-n", "50"),
                breaks=["a node", *(["GPUs"] if _lost_gpus(node) else [])],
                needs=[f"runtime on {name_of(node)}"],
            )


def _lost_gpus(node: Obj) -> bool:
    return labels(node).get("nvidia.com/gpu.present") == "true" and not gpu_resources(node)


@rule("node-pressure")
def node_pressure(cluster: ClusterSnapshot) -> Iterator[Finding]:
    for node in cluster.all("Node"):
        for name, lack in (("DiskPressure", "disk space"), ("MemoryPressure", "memory")):
            if is_true(node, name) and is_true(node, "Ready"):
                yield Finding(
                    subject(node),
                    f"The node is short of {lack}, so it evicts pods and takes no new ones.",
                    [f"{name}: {condition(node, name).get('message', '')}"],
                    "Free some. Training images take 10 GB and more each.",
                    cluster.kubectl("describe", on=node),
                )


@rule("dns-down")
def dns_down(cluster: ClusterSnapshot) -> Iterator[Finding]:
    service = cluster.find("Service", "kube-dns", "kube-system")
    if service and not is_served(cluster, "kube-system", "kube-dns"):
        yield Finding(
            subject(service),
            "Cluster DNS is down, so pods find neither each other nor the API server.",
            ["the Service has no ready endpoint"],
            "Bring CoreDNS back.",
            cluster.kubectl("-n", "kube-system", "describe", "pods", "-l", "k8s-app=kube-dns"),
            breaks=["cluster DNS"],
        )
