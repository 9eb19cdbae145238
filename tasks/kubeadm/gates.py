"""Define what cluster.py waits for. These gates outlast a restart of the only API server."""

from collections.abc import Iterable

from mlrack.errors import MlrackError
from mlrack.kube.client import Client
from mlrack.kube.nodes import taints
from mlrack.kube.objects import Obj, annotations, condition, dig, is_condition_true, name_of
from mlrack.kube.pod_faults import crash_fault, image_pull_fault
from mlrack.kube.wait import LONG_PATIENCE, Fault, Gate, PendingReason

#: The static pods of a control plane.
STATIC_PODS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
#: Annotation on a static pod. A new value makes the kubelet start the pod again.
WRITTEN = "mlrack/written"
_NOT_READY = ("node.kubernetes.io/not-ready", "NoSchedule")


class NodesReadyGate(Gate):
    """A gate that holds when the nodes are Ready, or with `network` false, when they exist."""

    def __init__(self, names: Iterable[str], version: str = "", *, network: bool = True) -> None:
        """With `version`, each kubelet must have reported that version."""
        self.subject = "the nodes"
        self._names, self._version, self._network = list(names), version, network

    def check(self, client: Client) -> PendingReason | None:
        try:
            nodes = {name_of(node): node for node in client.list("v1", "Node")}
            pending = (self._why_not_ready(client, name, nodes.get(name)) for name in self._names)
            return next(filter(None, pending), None)
        except MlrackError as error:
            return PendingReason(error.cause)

    def _why_not_ready(self, client: Client, name: str, node: Obj | None) -> PendingReason | None:
        ready = condition(node, "Ready")
        reported = dig(node, "status", "nodeInfo", "kubeletVersion", default="")
        if ready.get("status", "Unknown") == "Unknown" or not reported.startswith(
            f"v{self._version}"
        ):
            reason = f"the kubelet of {name} has not reported"
            remedy = "See `journalctl -u kubelet` on that host."
            return PendingReason(
                reason, faults=[Fault(reason, reason, remedy, patience=LONG_PATIENCE)]
            )
        if not self._network:
            return None
        if node and is_condition_true(node, "Ready"):
            # The controller manager takes this taint off, which can take it a while.
            is_closed = _NOT_READY in ((taint["key"], taint["effect"]) for taint in taints(node))
            return PendingReason(f"{name} takes no pods yet") if is_closed else None
        pods = client.list("v1", "Pod", "kube-system", fields=f"spec.nodeName={name}")
        return PendingReason(
            f"{name} is not Ready: {ready.get('message')}", faults=_pod_faults(client, pods)
        )


class ControlPlaneReadyGate(Gate):
    """A gate that holds when a node's static pods are ready."""

    def __init__(self, node: str, manifest_annotation: str | None = None) -> None:
        """With `manifest_annotation`, only pods whose manifests have that annotation count."""
        self.subject = f"the control plane on {node}"
        self._node, self._written = node, manifest_annotation

    def check(self, client: Client) -> PendingReason | None:
        try:
            listed = client.list("v1", "Pod", "kube-system", labels="tier=control-plane")
            pods = {name_of(pod): pod for pod in listed}
            for name in STATIC_PODS:
                pod = pods.get(f"{name}-{self._node}")
                if not pod or self._written not in (None, annotations(pod).get(WRITTEN)):
                    return PendingReason(f"{name} has not started")
                if not is_condition_true(pod, "Ready"):
                    return PendingReason(f"{name} is not ready", faults=_pod_faults(client, [pod]))
        except MlrackError as error:
            reason, remedy = "no API server answers", "Look in /var/log/pods on that host."
            return PendingReason(
                error.cause, faults=[Fault(reason, reason, remedy, patience=LONG_PATIENCE)]
            )
        return None


def _pod_faults(client: Client, pods: list[Obj]) -> list[Fault]:
    found = (image_pull_fault(client, pod) or crash_fault(client, pod) for pod in pods)
    return [fault for fault in found if fault]
