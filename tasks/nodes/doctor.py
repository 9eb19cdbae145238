"""Report the faults that `mlrack verify` has last found in the network between the nodes."""

from collections.abc import Iterator

from mlrack.doctor.finding import Finding, rule
from mlrack.doctor.snapshot import ClusterSnapshot
from mlrack.tasks.common.pod_network import CONNECTIONS, NAMES, PACKETS, RESULTS, last_fault

_CAUSES_AND_REMEDIES = {
    CONNECTIONS: (
        "Pods on some nodes could not reach each other.",
        "Look for a firewall between those hosts, and at the network plugin's pods on them.",
    ),
    PACKETS: (
        "Full-size packets were lost between some nodes.",
        "Give the hosts and their switches the same MTU, and the pod network one that fits in it.",
    ),
    NAMES: (
        "Pods on some nodes could not look up a Service's name.",
        "Look at CoreDNS, and at kube-proxy on those nodes.",
    ),
}


@rule("pod-network-faulty", rank=390)
def check_last_network_results(cluster: ClusterSnapshot) -> Iterator[Finding]:
    results = cluster.get(RESULTS.kind, RESULTS.name, RESULTS.namespace)
    for check, (cause, remedy) in _CAUSES_AND_REMEDIES.items():
        if fault := last_fault(results, check):
            yield Finding(
                "the pod network",
                cause,
                [fault],
                f"{remedy} This finding stays until the check passes.",
                cluster.mlrack_command("verify", "--check=network"),
            )
