"""Read a Node's taints, local volumes, address and drain state."""

from collections.abc import Iterable

from mlrack.kube.objects import Obj, annotations, condition, dig, is_condition_true, labels, name_of
from mlrack.kube.selectors import selects_node

#: Annotation: the drain state, from `mlrack node drain` until the node is back in service.
DRAIN = "mlrack/drain"
DRAINING, DRAINED, RETURNING = "draining", "drained", "returning"
#: Annotation: the node's inventory name. It is set if the node is drained or has its own settings.
HOST = "mlrack/host"
#: Annotation: `mlrack node reboot` has begun the node's drain, and is to return the node too.
REBOOTING = "mlrack/rebooting"
#: Label: cluster.py has set up the node's host. The kubelet sets it when it registers.
KUBEADM = "mlrack/kubeadm"
#: Annotation on each of the sandbox's nodes: the number of GPUs that it simulates.
SIMULATED_GPUS = "sandbox.mlrack/gpus"

_RESERVED = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")


def is_simulated(node: Obj) -> bool:
    """Return whether the node is one of the sandbox's, which runs no containers."""
    return SIMULATED_GPUS in annotations(node)


def drain_state(node: Obj | None) -> str:
    """Return the node's drain state, or "" if the node is in service."""
    return annotations(node).get(DRAIN, "")


def taints(node: Obj) -> list[Obj]:
    return list(dig(node, "spec", "taints", default=[]))


def is_not_control_plane_tainted(node: Obj) -> bool:
    return not any(t["key"] in _RESERVED and t["effect"] == "NoSchedule" for t in taints(node))


def is_control_plane(node: Obj) -> bool:
    return any(key in labels(node) for key in _RESERVED) or not is_not_control_plane_tainted(node)


def is_made_by_mlrack(node: Obj) -> bool:
    return labels(node).get(KUBEADM) == "true"


def missing_pod_network_message(node: Obj) -> str:
    """Return the kubelet's report that the node has no pod network, or "" if it makes none."""
    message: str = condition(node, "Ready").get("message", "")
    return (
        message
        if "NetworkPluginNotReady" in message and not is_condition_true(node, "Ready")
        else ""
    )


def tolerates(tolerations: Iterable[Obj], taint: Obj) -> bool:
    return any(
        all(each.get(key) in (None, "", taint[key]) for key in ("key", "effect"))
        and (each.get("operator") == "Exists" or each.get("value", "") == taint.get("value", ""))
        for each in tolerations
    )


def blocking_taints(node_taints: Iterable[Obj]) -> list[Obj]:
    """Return the taints that keep pods off a node.

    The `node.kubernetes.io/` taints are left out, because they reflect temporary node conditions.
    """
    return [
        taint
        for taint in node_taints
        if taint["effect"] != "PreferNoSchedule"
        and not taint["key"].startswith("node.kubernetes.io/")
    ]


def node_labels_and_taints_allow(node: Obj, pod: Obj) -> bool:
    """Return whether the node's labels and taints allow the pod, ignoring outages and cordons."""
    spec: Obj = {**pod["spec"], "nodeName": None}
    tolerated = (
        tolerates(spec.get("tolerations", []), taint) for taint in blocking_taints(taints(node))
    )
    return all(tolerated) and selects_node(spec, labels(node), name_of(node))


def local_volumes(volumes: Iterable[Obj], node: Obj) -> list[Obj]:
    """Return the PersistentVolumes that only this node can reach."""
    names = {name_of(node), labels(node).get("kubernetes.io/hostname")}

    def pins_here(term: Obj) -> bool:
        rules = [*(term.get("matchExpressions") or []), *(term.get("matchFields") or [])]
        # Any key counts, since each CSI driver for local disks has its own topology key.
        return any(rule["operator"] == "In" and set(rule["values"]) <= names for rule in rules)

    def is_local(volume: Obj) -> bool:
        terms = dig(volume, "spec", "nodeAffinity", "required", "nodeSelectorTerms")
        return bool(terms) and all(map(pins_here, terms))

    return list(filter(is_local, volumes))


def any_ready_node_ip(nodes: Iterable[Obj]) -> str:
    """Return a ready node's InternalIP for reaching a NodePort, or the placeholder "NODE"."""
    ready = (node for node in nodes if is_condition_true(node, "Ready"))
    return next(filter(None, map(internal_ip, ready)), "NODE")


def internal_ip(node: Obj) -> str:
    """Return the node's first InternalIP, or "" if it has reported none."""
    addresses = dig(node, "status", "addresses", default=[])
    return next((each["address"] for each in addresses if each["type"] == "InternalIP"), "")
