"""Install the pod network, and wait until the nodes and the cluster's DNS work with it."""

from collections.abc import Iterable, Iterator

from mlrack.component import Step
from mlrack.errors import Problem
from mlrack.kube.changes import Change
from mlrack.kube.gates import WorkloadReadyGate
from mlrack.kube.nodes import drain_state, taints
from mlrack.kube.objects import (
    Obj,
    Ref,
    creation_timestamp,
    is_condition_true,
    is_deleted,
    labels,
    name_of,
)
from mlrack.kube.wait import Gate
from mlrack.stack import order
from mlrack.stack.pruning import PruneStep
from mlrack.stack.steps import WaitStep
from mlrack.tasks.common.edits import ObjectEdit, ObjectEditsStep, merge_patch_edit

from .cluster_host import ClusterHost
from .cluster_run import ClusterRun
from .gates import NodesReadyGate
from .phases import PlannedWork, call_as_commands

CONTROL_PLANE = "node-role.kubernetes.io/control-plane"
_NO_LOAD_BALANCER = "node.kubernetes.io/exclude-from-external-load-balancers"


def other_network_problems(run: ClusterRun) -> Iterator[Problem]:
    """Yield a problem if a component would be installed over a pod network of the site's own."""
    ready = next((node for node in run.site.nodes if is_condition_true(node, "Ready")), None)
    for component in (part.component for part in run.stack.selected_components if ready):
        if ready and not run.site.record.has_workloads(component.name):
            yield Problem(
                component.name,
                f"{name_of(ready)} is Ready without {component.title}, so the cluster has another "
                "pod network.",
                f"Set `{component.enabling_setting} = False`, "
                "or first remove the other from every node.",
            )


def plan_network(run: ClusterRun) -> Iterator[PlannedWork]:
    """Yield the changes that install the pod network, which starts while the other hosts join."""
    if run.site.has_cluster and run.cluster_operations_host:
        yield from _steps_as_planned_changes(
            [*order.namespace_and_crd_steps(run.stack), *order.first_apply_steps(run.stack)]
        )
    elif run.kubeadm_init_host:
        for part in run.stack.selected_components:
            objects = f"{len(part.objects())} objects"
            yield PlannedWork([Change("create", objects)], heading=part.component.name)


def plan_readiness(run: ClusterRun) -> Iterator[PlannedWork]:
    if not run.site.has_cluster:
        return
    site, has_network = run.site, bool(run.stack.selected_components)
    nodes = [
        n for n in run.active_nodes if n.facts.is_member and not drain_state(site.node(n.name))
    ]
    for node in (node for node in nodes if not site.node(node.name)):
        restart = call_as_commands(node.run, "restart the kubelet", "systemctl restart kubelet")
        yield PlannedWork(
            [Change("create", f"Node/{node.name}", note="register it again")], restart
        )
    ready = NodesReadyGate((node.name for node in nodes), network=has_network)
    yield from _steps_as_planned_changes([WaitStep(site, "cluster", "", lambda: [ready])])
    # Kubernetes changes the taints of a node that has just become Ready, so a patch may conflict.
    roles = ObjectEditsStep(site, "cluster", "The nodes' roles", lambda _: _role_edits(run, nodes))
    yield from _steps_as_planned_changes([roles])
    # The run has failed already, and a pod of a host that is down takes five minutes to move.
    if run.cluster_operations_host and not run.state.failed_hosts:
        yield from _plan_dns_pod_spread(run)
        rest = [step for _, steps in order.remaining_steps(run.stack) for step in steps]
        yield from _steps_as_planned_changes(
            [*rest, WaitStep(site, "cluster", "", lambda: _dns_gates(run)), PruneStep(run.stack)]
        )


def _steps_as_planned_changes(steps: Iterable[Step]) -> Iterator[PlannedWork]:
    return (
        PlannedWork(step.plan(), call_as_commands(step.execute), step.component, step.writes)
        for step in steps
    )


def _plan_dns_pod_spread(run: ClusterRun) -> Iterator[PlannedWork]:
    """Yield the deletion of one DNS pod, if all are on one node of a redundant cluster.

    They start on the first node that is Ready, whose loss would stop DNS for five minutes. A site
    that wants it that way stays converged: one is moved only by a run that has changed something,
    or if a node has joined since they started, as it has after a run that was killed.
    """
    if not run.control_planes[1:]:
        return
    listed = run.site.live.list("v1", "Pod", "kube-system", labels="k8s-app=kube-dns")
    pods = [pod for pod in listed if pod["spec"].get("nodeName") and not is_deleted(pod)]
    if not pods[1:] or len({pod["spec"]["nodeName"] for pod in pods}) > 1:
        return
    if run.cluster_lock.held or _last_creation(pods) < _last_creation(run.site.nodes):
        pod = min(pods, key=lambda pod: is_condition_true(pod, "Ready"))
        change = Change("restart", str(Ref.of(pod)), note="on another node")
        yield PlannedWork([change], call_as_commands(run.site.cluster.delete, pod))


def _last_creation(objects: Iterable[Obj]) -> str:
    return max(map(creation_timestamp, objects))


def _dns_gates(run: ClusterRun) -> list[Gate]:
    dns = run.site.live.get("apps/v1", "Deployment", "coredns", "kube-system")
    return [WorkloadReadyGate(dns)] if dns and run.stack.selected_components else []


def _role_edits(run: ClusterRun, nodes: Iterable[ClusterHost]) -> Iterator[ObjectEdit]:
    for node in nodes:
        if (obj := run.site.node(node.name)) and (patch := _role_patch(run, node, obj)):
            yield merge_patch_edit(run.site, obj, patch, "its role")


def _role_patch(run: ClusterRun, node: ClusterHost, obj: Obj) -> Obj | None:
    """Return the patch for a control plane Node's role label and taint, or None.

    A taint is added only with the label, to a Node that has registered again. So a control plane
    that took jobs while it was alone goes on taking them.
    """
    others = [taint for taint in taints(obj) if taint["key"] != CONTROL_PLANE]
    if node.is_control_plane and CONTROL_PLANE not in labels(obj):
        own = [{"key": CONTROL_PLANE, "effect": "NoSchedule"}] if run.is_tainted(node) else []
        return {"metadata": {"labels": {CONTROL_PLANE: ""}}, "spec": {"taints": [*others, *own]}}
    takes_jobs = node.is_control_plane and not run.is_tainted(node)
    if takes_jobs and (others != taints(obj) or _NO_LOAD_BALANCER in labels(obj)):
        return {"metadata": {"labels": {_NO_LOAD_BALANCER: None}}, "spec": {"taints": others}}
    return None
