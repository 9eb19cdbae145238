"""Build the Node objects that a kubelet would register."""

import ipaddress
import re
from datetime import UTC, datetime

from mlrack.kube.nodes import SIMULATED_GPUS
from mlrack.kube.objects import Obj
from mlrack.sandbox.hosts import machine_id
from mlrack.sandbox.state import Node
from mlrack.sources.tools import KUBERNETES_VERSION

#: Annotation: the node's GPU model. The simulator ignores a node that lacks `SIMULATED_GPUS`.
PRODUCT = "sandbox.mlrack/product"
KUBELET_PORT = 10250

_CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
_RUNTIME_VERSIONS = {"cri-o": "1.34.3", "containerd": "2.1.4"}
_FAMILIES = {
    "maxwell": r"GTX-9\d\d\b",
    "pascal": r"GTX-10\d\d|\bP\d+\b",
    "volta": r"V100",
    "ampere": r"\bA\d+\b|RTX-30",
    "blackwell": r"\bB\d00\b|RTX-50",
}


def gpu_architecture_of(product: str) -> str:
    return next((name for name, known in _FAMILIES.items() if re.search(known, product)), "hopper")


def now_timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def node_ip_address(name: str) -> str:
    return str(ipaddress.IPv4Address("127.128.0.0") + int(machine_id(name)[:6], 16) % (1 << 23))


def node_conditions(*, up: bool) -> list[Obj]:
    healthy = [
        ("MemoryPressure", "False", "KubeletHasSufficientMemory"),
        ("DiskPressure", "False", "KubeletHasNoDiskPressure"),
        ("PIDPressure", "False", "KubeletHasSufficientPID"),
        ("Ready", "True", "KubeletReady"),
    ]
    rows = healthy if up else [(kind, "Unknown", "NodeStatusUnknown") for kind, _, _ in healthy]
    times = {"lastHeartbeatTime": now_timestamp(), "lastTransitionTime": now_timestamp()}
    return [{"type": kind, "status": status, "reason": why, **times} for kind, status, why in rows]


def node_object(name: str, node: Node, *, is_only_node: bool = False) -> Obj:
    """Return the Node object for a simulated node.

    `is_only_node` means that there is no other node, so the control plane must accept pods too.
    """
    labels = {
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/hostname": name,
        "kubernetes.io/os": "linux",
        **({_CONTROL_PLANE: ""} if node.control_plane else {}),
    }
    tainted = node.control_plane and not is_only_node
    cores, gibibytes = (32, 256) if node.gpus else (8, 32)
    capacity = {"cpu": str(cores), "memory": f"{gibibytes << 20}Ki", "pods": "110"}
    capacity["ephemeral-storage"] = f"{900 << 20}Ki"
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": labels,
            "annotations": {
                SIMULATED_GPUS: str(node.gpus),
                PRODUCT: node.product if node.gpus else "",
            },
        },
        "spec": {"taints": [{"key": _CONTROL_PLANE, "effect": "NoSchedule"}] if tainted else []},
        "status": {
            "capacity": capacity,
            "allocatable": {**capacity, "memory": f"{(gibibytes << 20) - 102400}Ki"},
            "addresses": [
                {"type": "InternalIP", "address": node_ip_address(name)},
                {"type": "Hostname", "address": name},
            ],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
            "conditions": node_conditions(up=True),
            "nodeInfo": {
                "architecture": "amd64",
                "containerRuntimeVersion": f"{node.runtime}://{_RUNTIME_VERSIONS[node.runtime]}",
                "kernelVersion": "6.8.0-sandbox",
                "kubeletVersion": f"v{KUBERNETES_VERSION}",
                "machineID": machine_id(name),
                "operatingSystem": "linux",
                "osImage": "Ubuntu 24.04.3 LTS",
            },
        },
    }
