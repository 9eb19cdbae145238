"""Cordon and drain a node through the eviction API, so that disruption budgets are respected."""

from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from mlrack.errors import MlrackError
from mlrack.kube.api.transport import ApiError, ApiServerUnreachable
from mlrack.kube.client import Client
from mlrack.kube.objects import (
    Obj,
    Ref,
    annotations,
    condition,
    dig,
    is_condition_true,
    is_deleted,
)
from mlrack.kube.pod_roles import controller_of, is_service_pod
from mlrack.kube.pods import has_ended
from mlrack.kube.wait import Gate, PendingReason, Waiter

#: Annotation on a node that mlrack cordoned, and so must uncordon. Its value is a format version.
CORDONED = "mlrack/cordoned"
# Kubernetes itself gives up on the pods of a node that has not been Ready for this long.
_DOWN_AFTER = timedelta(minutes=5)


def is_cordoned_by_mlrack(node: Obj | None) -> bool:
    return CORDONED in annotations(node)


def drain(waiter: Waiter, name: str, *, disrupt_jobs: bool) -> None:
    """Empty the node for a reboot. If the drain fails, remove the cordon that mlrack set."""
    client = waiter.client
    _require_evictable_pods(client, name, disrupt_jobs)  # Refuse before cordoning, if possible.
    node = client.get("v1", "Node", name)
    if node and not dig(node, "spec", "unschedulable"):
        _set_cordon(client, node, True)
    try:
        # The pods are listed once, as kubectl does, because a pod that tolerates the cordon would
        # be replaced on this node forever.
        waiter.wait([PodsEvictedGate(name, _require_evictable_pods(client, name, disrupt_jobs))])
    except MlrackError:
        uncordon(client, name)
        raise


def uncordon(client: Client, name: str) -> None:
    """Uncordon the node if mlrack cordoned it. Anyone else's cordon stays."""
    if (node := client.get("v1", "Node", name)) and is_cordoned_by_mlrack(node):
        _set_cordon(client, node, False)


def _set_cordon(client: Client, node: Obj, cordon: bool) -> None:
    # One patch sets both, so a killed run cannot leave a cordon without mlrack's annotation.
    metadata = {"annotations": {CORDONED: "1" if cordon else None}}
    client.patch(node, {"metadata": metadata, "spec": {"unschedulable": cordon or None}})


def _is_daemon_set_pod(pod: Obj) -> bool:
    return bool((controller := controller_of(pod)) and controller.kind == "DaemonSet")


def pods_to_evict(client: Client, name: str) -> list[Obj]:
    """Return the pods that a drain takes off the node."""
    return [
        pod
        for pod in client.list("v1", "Pod", fields=f"spec.nodeName={name}")
        if not _is_daemon_set_pod(pod)
        and "kubernetes.io/config.mirror" not in annotations(pod)
        and not has_ended(pod)
    ]


def _require_evictable_pods(client: Client, name: str, disrupt_jobs: bool) -> list[Obj]:
    pods = pods_to_evict(client, name)
    if lost := [pod for pod in pods if not controller_of(pod)]:
        raise MlrackError(
            f"Draining {name} would lose {Ref.of(lost[0])}, which nothing would start again.",
            "Let it finish or delete it, then run again.",
        )
    if not disrupt_jobs and (jobs := [pod for pod in pods if not is_service_pod(client, pod)]):
        raise MlrackError(
            f"Draining {name} would end {Ref.of(jobs[0])}, which belongs to a running job.",
            "Let it finish and run again, or end it by running with `--data disrupt_jobs=true`.",
        )
    return pods


class PodsEvictedGate(Gate):
    """A gate that evicts the pods, and holds once they have stopped.

    Unlike other gates, this one writes: an eviction that a disruption budget refuses must be
    requested again.
    """

    def __init__(self, name: str, pods: list[Obj]) -> None:
        self.subject = f"Node/{name}"
        self._name, self._uids = name, {pod["metadata"]["uid"] for pod in pods}

    def check(self, client: Client) -> PendingReason | None:
        pods = [
            pod for pod in pods_to_evict(client, self._name) if pod["metadata"]["uid"] in self._uids
        ]
        staying = [pod for pod in pods if not is_deleted(pod)]
        if refusals := [refusal for pod in staying if (refusal := evict(client, pod))]:
            return PendingReason(refusals[0])
        node = client.get("v1", "Node", self._name) if pods else None
        if node and (stopping := [pod for pod in pods if _may_still_run(pod, node)]):
            return PendingReason(f"{Ref.of(stopping[0])} is still stopping")
        return None


def _may_still_run(pod: Obj, node: Obj) -> bool:
    """Return whether the pod may still be running on the node.

    A node that is down never confirms that a pod has ended. There the pod counts as stopped once
    its grace period is over, or once the node has been down for `_DOWN_AFTER`.
    """
    if is_condition_true(node, "Ready") or not is_deleted(pod):
        return True
    deadline = datetime.fromisoformat(pod["metadata"]["deletionTimestamp"])
    if since := condition(node, "Ready").get("lastTransitionTime"):
        deadline = min(deadline, datetime.fromisoformat(since) + _DOWN_AFTER)
    return datetime.now(UTC) < deadline


def evict(client: Client, pod: Obj, *, dry_run: bool = False) -> str:
    """Request the pod's eviction. Return why it is refused for now, or "" if it is not refused."""
    ref = Ref.of(pod)
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": ref.name},
        # The UID is needed because a StatefulSet gives the replacement pod the same name.
        "deleteOptions": {"preconditions": {"uid": pod["metadata"]["uid"]}},
    }
    path = f"/api/v1/namespaces/{quote(ref.namespace)}/pods/{quote(ref.name)}/eviction"
    try:
        query = {"dryRun": "All"} if dry_run else None
        client.transport.request("POST", path, eviction, query=query, retry_seconds=0)
    except ApiServerUnreachable as error:  # The API server's address may have just moved.
        return f"{ref}: {error.cause}"
    except ApiError as error:
        if error.is_transient:
            return f"{ref}: {error.message}"
        if error.status not in (404, 409):
            raise
    return ""


class NodeReadyAfterBootGate(Gate):
    """A gate that holds when the node is Ready and its kubelet reports the boot `boot_id`.

    Until the kubelet reports that boot, the Ready condition is left over from the previous boot.
    """

    def __init__(self, name: str, boot_id: str) -> None:
        self.subject = f"Node/{name}"
        self._name, self._boot_id = name, boot_id

    def check(self, client: Client) -> PendingReason | None:
        try:
            node = client.get("v1", "Node", self._name)
        except MlrackError as error:
            # The only API server may be on that very host, and starts long after its sshd.
            return PendingReason(error.cause)
        reported = dig(node, "status", "nodeInfo", "bootID")
        if reported and self._boot_id and reported != self._boot_id:
            return PendingReason("its kubelet has not reported since the reboot")
        return None if is_condition_true(node, "Ready") else PendingReason("it is not Ready")
