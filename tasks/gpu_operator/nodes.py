"""The cluster's GPU nodes, each with all that the inventory, its host and its Node say."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from mlrack.errors import MlrackError, some
from mlrack.facts import HostFacts
from mlrack.kube.objects import Obj, annotations, condition, dig, is_true, labels, name_of
from mlrack.site import Machine, Site

from .devices import gpu_resources
from .keys import NFD_PREFIX, NOTE, NOTE_FORMAT, VENDOR_LABELS

NAMESPACE = "gpu-operator"
_RESTART_TIME = timedelta(minutes=2)


@dataclass(frozen=True)
class GpuNode:
    name: str
    #: Empty when rendering without a cluster.
    obj: Obj
    machine: Machine | None

    @property
    def facts(self) -> HostFacts | None:
        return self.machine.facts if self.machine else None

    @property
    def labels(self) -> dict[str, str]:
        return labels(self.obj)

    @property
    def up(self) -> bool:
        """Also while it is briefly not Ready, as when we or the toolkit restart its runtime."""
        ready = condition(self.obj, "Ready")
        if ready.get("reason") == "KubeletNotReady" and (since := ready.get("lastTransitionTime")):
            return abs(datetime.now(UTC) - datetime.fromisoformat(since)) < _RESTART_TIME
        return is_true(self.obj, "Ready")

    @property
    def runtime(self) -> tuple[str, str]:
        """Its name and version, such as ("containerd", "2.1.4-k3s1")."""
        if said := dig(self.obj, "status", "nodeInfo", "containerRuntimeVersion"):
            name, _, version = said.partition("://")
            return name, version
        return (self.facts.runtime or "", self.facts.runtime_version) if self.facts else ("", "")

    @property
    def flavour(self) -> str:
        kubelet = dig(self.obj, "status", "nodeInfo", "kubeletVersion", default="")
        for name in ("k3s", "rke2", "k0s"):
            if f"+{name}" in kubelet:
                return name
        if "microk8s.io/cluster" in self.labels:
            return "microk8s"
        return (self.facts.flavour or "") if self.facts else ""

    def noted(self, key: str) -> list[str]:
        """The "labels" or "groups" of our note on the node."""
        if (text := annotations(self.obj).get(NOTE)) is None:
            return []
        try:
            note = json.loads(text)
            if note["format"] == NOTE_FORMAT:
                return [str(entry) for entry in note[key]]
        except (ValueError, KeyError, TypeError):
            pass
        raise MlrackError(
            f"The annotation {NOTE} on node {self.name} is damaged, or from a newer mlrack.",
            f"Upgrade mlrack, or run `kubectl annotate node {self.name} {NOTE}-`.",
        )


def all_nodes(site: Site, nodes: list[Obj] | None = None) -> list[GpuNode]:
    nodes = site.nodes if nodes is None else nodes
    if not nodes:
        return [GpuNode(machine.name, {}, machine) for machine in site.machines]
    machines = {machine.node: machine for machine in site.machines}
    named = sorted((name_of(node), index) for index, node in enumerate(nodes))
    return [GpuNode(name, nodes[index], machines.get(name)) for name, index in named]


def gpu_nodes(site: Site, nodes: list[Obj] | None = None) -> list[GpuNode]:
    """The nodes on which the operator is to offer GPUs, whether or not it has found them yet."""
    return [node for node in all_nodes(site, nodes) if _has_gpu(node) and not _opted_out(node)]


def names_of(nodes: list[GpuNode]) -> str:
    return some(node.name for node in nodes)


def is_surveyed(node: GpuNode) -> bool:
    """Whether Node Feature Discovery has looked at the node."""
    return any(key.startswith(NFD_PREFIX) for key in node.labels)


def excuses(nodes: list[GpuNode], policy_spec: Obj) -> dict[str, str]:
    """Node -> why the run does not wait for its GPUs."""
    excused = {node.name: "it is down" for node in nodes if not node.up}
    without = [node for node in nodes if node.up and not gpu_resources(node.obj)]
    for node in without:
        if taint := _barring_taint(node, policy_spec):
            excused[node.name] = (
                f"the operator's pods do not tolerate its taint {taint} "
                "(see `daemonsets.tolerations` in gpu_operator_values)"
            )
    unread = {node.name for node in nodes if node.machine and not node.facts}
    # Such a host may lack just what this run would have given it. But some node must do.
    if {node.name for node in nodes} - unread - excused.keys():
        for node in without:
            if node.name in unread:
                excused.setdefault(node.name, "its host is unreachable or outside --limit")
    return excused


def _barring_taint(node: GpuNode, policy_spec: Obj) -> str:
    own = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    tolerations = dig(policy_spec, "daemonsets", "tolerations") or own
    for taint in dig(node.obj, "spec", "taints", default=[]):
        # Those of the node's own conditions pass, or are tolerated by every DaemonSet.
        if taint["effect"] == "PreferNoSchedule" or taint["key"].startswith("node.kubernetes.io/"):
            continue
        if not any(_tolerates(toleration, taint) for toleration in tolerations):
            return str(taint["key"])
    return ""


def _tolerates(toleration: Obj, taint: Obj) -> bool:
    any_value = toleration.get("operator") == "Exists"
    return all(toleration.get(key) in (None, "", taint[key]) for key in ("key", "effect")) and (
        any_value or toleration.get("value", "") == taint.get("value", "")
    )


def _has_gpu(node: GpuNode) -> bool:
    return bool(
        (node.machine and "gpu_nodes" in node.machine.groups)
        or any(node.labels.get(key) == "true" for key in VENDOR_LABELS)
        or node.labels.get("nvidia.com/gpu.present") == "true"
        or any("10de" in key for key in node.labels if key.startswith(f"{NFD_PREFIX}pci-03"))
        or gpu_resources(node.obj, "capacity")
        # The operator goes to every node that has one, whatever the inventory calls it.
        or (node.facts and node.facts.gpus)
    )


def _opted_out(node: GpuNode) -> bool:
    for_machines = node.labels.get("nvidia.com/gpu.workload.config", "").startswith("vm-")
    return for_machines or node.labels.get("nvidia.com/gpu.deploy.operands") == "false"
