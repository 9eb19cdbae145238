"""Describe the cluster's GPU nodes from the inventory, the hosts' facts and the Node objects."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from mlrack.errors import short_list
from mlrack.facts import HostFacts
from mlrack.kube.nodes import RETURNING, blocking_taints, drain_state, taints, tolerates
from mlrack.kube.objects import Obj, condition, dig, is_condition_true, labels
from mlrack.operations.reboot import manual_reboot_advice
from mlrack.settings.queues import GPU
from mlrack.site import Site, SiteNode
from mlrack.tasks.common.gpus import gpu_resources, has_gpu
from mlrack.tasks.common.marks import read_json_annotation

from .keys import DEPLOY_DRIVER, NOTE

NAMESPACE = "gpu-operator"
#: Why a node's GPUs are not awaited while nouveau holds them.
AWAITS_REBOOT = "it needs a reboot to unload nouveau"
_RESTART_TIME = timedelta(minutes=2)


@dataclass(frozen=True)
class GpuNode(SiteNode):
    @property
    def facts(self) -> HostFacts | None:
        return self.machine.facts if self.machine else None

    @property
    def labels(self) -> dict[str, str]:
        return labels(self.obj)

    @property
    def is_up(self) -> bool:
        """Return whether the node is Ready, or has been not Ready only briefly.

        A node is briefly not Ready when mlrack or NVIDIA's container toolkit restarts its container
        runtime.
        """
        ready = condition(self.obj, "Ready")
        if ready.get("reason") == "KubeletNotReady" and (since := ready.get("lastTransitionTime")):
            return abs(datetime.now(UTC) - datetime.fromisoformat(since)) < _RESTART_TIME
        return is_condition_true(self.obj, "Ready")

    @property
    def awaits_reboot(self) -> bool:
        """Return whether nouveau holds the node's GPUs until someone else reboots the host."""
        machine, facts = self.machine, self.facts
        if not (machine and facts and facts.nouveau_loaded) or gpu_resources(self.obj):
            return False
        return bool(manual_reboot_advice(machine, facts))

    @property
    def container_runtime(self) -> tuple[str, str]:
        """Return the runtime's name and version, such as ("containerd", "2.1.4-k3s1")."""
        if said := dig(self.obj, "status", "nodeInfo", "containerRuntimeVersion"):
            name, _, version = said.partition("://")
            return name, version
        return (self.facts.runtime or "", self.facts.runtime_version) if self.facts else ("", "")

    @property
    def kubernetes_distribution(self) -> str:
        kubelet = dig(self.obj, "status", "nodeInfo", "kubeletVersion", default="")
        for name in ("k3s", "rke2", "k0s"):
            if f"+{name}" in kubelet:
                return name
        if "microk8s.io/cluster" in self.labels:
            return "microk8s"
        return (self.facts.flavour or "") if self.facts else ""

    def list_from_mlrack_annotation(self, key: str) -> list[str]:
        """Return the "labels" or "groups" list from mlrack's GPU annotation on the node."""
        return list(map(str, read_json_annotation(self.obj, NOTE, key).get(key, [])))


def all_nodes(site: Site, nodes: list[Obj] | None = None) -> list[GpuNode]:
    return [GpuNode(**vars(member)) for member in site.nodes_with_settings(nodes)]


def gpu_nodes(site: Site, nodes: list[Obj] | None = None) -> list[GpuNode]:
    """Return the nodes on which the GPU Operator is to offer GPUs, even if it sees none yet."""
    return [
        node
        for node in all_nodes(site, nodes)
        if has_gpu(node) and not has_operands_disabled(node.labels)
    ]


def names_of(nodes: list[GpuNode]) -> str:
    return short_list(node.name for node in nodes)


def allows_operator_driver(node: Obj) -> bool:
    """Return whether the node's labels allow the GPU Operator's driver to run there."""
    return labels(node).get(DEPLOY_DRIVER, "true") == "true"


def why_node_is_skipped(node: GpuNode) -> str:
    """Return why this run leaves the GPU node unchanged, or "" if it does not."""
    state = drain_state(node.obj)
    if state and (state != RETURNING or (node.machine and not node.facts)):
        return "it is drained"
    if not node.settings:
        return "it is not in the inventory"
    return "" if node.is_up else "it is down"


def reasons_not_to_wait(nodes: list[GpuNode], policy_spec: Obj) -> dict[str, str]:
    """Return, by node, why this run does not wait for the node's GPUs."""
    excused = {node.name: reason for node in nodes if (reason := why_node_is_skipped(node))}
    without = [node for node in nodes if node.name not in excused and not gpu_resources(node.obj)]
    for node in without:
        if reason := why_operator_pods_cannot_start(node, policy_spec):
            excused[node.name] = reason
    unread = {node.name for node in nodes if node.machine and not node.facts}
    # A host whose facts were not read may lack just what this run would have given it. It is
    # excused only if some other node is left to wait for.
    if {node.name for node in nodes} - unread - excused.keys():
        for node in without:
            if node.name in unread:
                excused.setdefault(node.name, "its host is unreachable or outside --limit")
    return excused


def why_operator_pods_cannot_start(node: GpuNode, policy_spec: Obj) -> str:
    """Return why no new GPU Operator pod would start on the node, or "" if one would."""
    own = [{"key": GPU, "operator": "Exists", "effect": "NoSchedule"}]
    tolerations = dig(policy_spec, "daemonsets", "tolerations") or own
    keys = (t["key"] for t in blocking_taints(taints(node.obj)) if not tolerates(tolerations, t))
    if key := next(keys, ""):
        return (
            f"the operator's pods do not tolerate its taint {key} "
            "(see `daemonsets.tolerations` in gpu_operator_values)"
        )
    return AWAITS_REBOOT if node.awaits_reboot else ""


def has_operands_disabled(node_labels: Mapping[str, str]) -> bool:
    for_machines = node_labels.get("nvidia.com/gpu.workload.config", "").startswith("vm-")
    return for_machines or node_labels.get("nvidia.com/gpu.deploy.operands") == "false"
