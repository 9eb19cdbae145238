"""Upgrade Kubernetes: a snapshot of etcd, each control plane, and then each node that is idle."""

import shlex
import time
from collections.abc import Iterator

from mlrack.errors import MlrackError
from mlrack.kube.changes import Change
from mlrack.kube.objects import Obj
from mlrack.operations.drain import drain, evict, is_cordoned_by_mlrack, pods_to_evict, uncordon
from mlrack.operations.etcd_snapshot import save_snapshot
from mlrack.pins import version_numbers
from mlrack.site import SiteNode
from mlrack.stack.guard import change_held_for_jobs
from mlrack.stack.upgrade import UpgradeHeldForNonJobReason

from .cluster_host import ClusterHost
from .cluster_run import ClusterRun
from .control_plane import require_etcd_quorum_without
from .gates import ControlPlaneReadyGate, NodesReadyGate
from .layout import RUNTIME_SERVICES, STATE
from .phases import PlannedWork, call_as_commands
from .programs import install_arguments, programs_to_install, programs_upgraded_with_node

# A disruption budget refuses for a while after a drain, until the pods that moved are ready.
_BUDGET_SECONDS = 90
# Arguments: the version, the inputs of two receipts, and the arguments of `kubeadm upgrade`.
_UPGRADE_CONTROL_PLANE = """
    version=$1 control_plane=$2 kubelet=$3
    shift 3
    manifests() { cat /etc/kubernetes/manifests/* | cksum; }
    [ -e $state/upgrading ] || before=$(manifests)
    note upgrading $version
    if ! (kubeadm upgrade "$@"); then
        # An upgrade that has changed nothing can still be called off.
        [ "${before-}" != "$(manifests)" ] || rm $state/upgrading
        exit 1
    fi
    note control-plane-version $version
    control_plane_receipt $control_plane
    kubelet_receipt $kubelet
    rm $state/upgrading
"""
# The version is noted first, so that the next run completes a node that has lost its power.
_UPGRADE_NODE = """
    note version "$1"
    systemctl stop kubelet || exit
    {install}
    systemctl restart "$2" || exit
    kubelet_files "$3" "$4"
    systemctl start kubelet && wait_for_kubelet || exit
    rm -f $state/restart-kubelet "$state/restart-$2"
"""


def outdated_control_planes(run: ClusterRun) -> list[ClusterHost]:
    """Return the control planes to upgrade. One whose upgrade has begun comes first."""
    due = (n for n in run.control_planes if n.facts.control_plane_version != run.version)
    begun = [node for node in run.control_planes if node.facts.state_file_text("upgrading")]
    return [*begun, *(node for node in due if node not in begun)]


def plan_control_plane_upgrades(run: ClusterRun) -> Iterator[PlannedWork]:
    due = outdated_control_planes(run)
    if due and run.version not in run.running_versions:
        path = f"{STATE}/snapshots/before-{run.version}.db"
        change = Change("create", f"{due[0].host.name}:{path}", note="a snapshot of etcd")
        yield PlannedWork([change], call_as_commands(_take_etcd_snapshot, run, due[0], path))
    for node in due:
        note = f"{node.facts.control_plane_version} to {run.version}"
        change = Change("change", f"the control plane on {node.name}", note=note)
        yield PlannedWork([change], call_as_commands(_upgrade_control_plane, run, node))


def plan_node_upgrades(run: ClusterRun) -> Iterator[PlannedWork]:
    budget_deadline = 0.0
    for node in (node for node in run.active_nodes if node.facts.is_member):
        subject, move = f"Node/{node.name}", f"{node.facts.version} to {run.version}"
        if run.kubelet_version(node) == run.version:
            if is_cordoned_by_mlrack(run.site.node(node.name)):
                yield PlannedWork(
                    [Change("change", subject, note="uncordon it")],
                    call_as_commands(_uncordon_when_ready, run, node),
                )
        elif version_numbers(run.kubelet_version(node)) > version_numbers(run.version):
            run.site.warn(
                f"{node.name} runs {node.facts.version}, ahead of the control plane, and is not "
                f'downgraded. Set kubernetes_version = "{node.facts.version}", and run again.'
            )
        elif work := _jobs_on_node(run, node):
            yield PlannedWork([change_held_for_jobs(subject, f"its upgrade from {move}", work)])
        elif refusal := _eviction_refusal(run, node, budget_deadline):
            remedy = "Give that workload another replica or delete its pod, then run again."
            note = f"its upgrade from {move} waits for {refusal} {remedy}"
            yield PlannedWork([UpgradeHeldForNonJobReason("held", subject, note=note)])
        else:
            change = Change("restart", subject, note=f"drain it, and upgrade it from {move}")
            yield PlannedWork([change], call_as_commands(_upgrade_node, run, node))
            if run.kubelet_version(node) == run.version:  # The work was done, not only planned.
                budget_deadline = time.monotonic() + _BUDGET_SECONDS


def _take_etcd_snapshot(run: ClusterRun, node: ClusterHost, path: str) -> None:
    _require_all_control_planes(run)
    node.run("make a folder for the snapshot", 'mkdir -p -m 700 "${1%/*}"', path)
    save_snapshot(node.host, path)


def _require_all_control_planes(run: ClusterRun) -> None:
    if failed := [node.host.name for node in run.control_planes if node not in run.active_nodes]:
        raise MlrackError(
            f"The upgrade does not go on, since the run has failed on {', '.join(failed)}.",
            "Fix that, and run again.",
        )


def _upgrade_control_plane(run: ClusterRun, node: ClusterHost) -> None:
    _require_all_control_planes(run)
    version, waiter = run.version, run.site.waiter
    others = [other.name for other in run.control_planes if other is not node]
    waiter.wait([NodesReadyGate([node.name, *others]), *map(ControlPlaneReadyGate, others)])
    require_etcd_quorum_without(node)
    is_first = all(other.facts.control_plane_version != version for other in run.control_planes)
    # That check runs a Job, which must end within 15 s, and so fails on a busy cluster.
    apply = ["apply", f"v{version}", "--yes", "--ignore-preflight-errors=CreateJob"]
    inputs = (node.facts.receipt(name).inputs for name in ("control-plane", "kubelet-config"))
    arguments = (version, *inputs, *(apply if is_first else ["node"]))
    node.run("upgrade the control plane", _UPGRADE_CONTROL_PLANE, *arguments)
    run.refresh_facts(node)
    waiter.wait([ControlPlaneReadyGate(node.name)])


def _jobs_on_node(run: ClusterRun, node: ClusterHost) -> list[Obj]:
    """Return the jobs on the node that delay its upgrade."""
    from mlrack.tasks.nodes.service import (
        jobs_blocking_drain,  # Imported here because it is slow to import.
    )

    obj = run.site.node(node.name)
    return (
        jobs_blocking_drain(run.site, SiteNode(node.name, obj, None, node.settings)) if obj else []
    )


def _upgrade_node(run: ClusterRun, node: ClusterHost) -> None:
    # A new minor version of the kubelet or of cri-o restarts the static pods, and so etcd.
    if node.is_control_plane:
        require_etcd_quorum_without(node)
    if _needs_drain(run) and (jobs := _drain_unless_busy(run, node)):
        run.add_planned_changes(
            "cluster", [change_held_for_jobs(f"Node/{node.name}", "its upgrade", jobs)]
        )
        return
    config, service = (
        run.config(node, run.version),
        RUNTIME_SERVICES[node.settings.container_runtime],
    )
    install = "\n".join(
        shlex.join(["install_program", *install_arguments(program, service)])
        for program in programs_to_install(node, programs_upgraded_with_node(node), run.version)
    )
    arguments = (run.version, service, config.for_kubelet(), config.kubelet_inputs_digest)
    node.run("upgrade the node", _UPGRADE_NODE.replace("{install}", install), *arguments)
    run.refresh_facts(node)
    _uncordon_when_ready(run, node)


def _drain_unless_busy(run: ClusterRun, node: ClusterHost) -> list[Obj]:
    """Drain the node, or return the jobs that have started on it since the plan was made."""
    run.expire_cached_state()
    if jobs := _jobs_on_node(run, node):
        return jobs
    try:
        drain(run.site.waiter, node.name, disrupt_jobs=run.settings.disrupt_jobs)
    except MlrackError:  # The drain refuses a job that arrives just before its cordon.
        run.expire_cached_state()
        if not (jobs := _jobs_on_node(run, node)):
            raise
    return jobs


def _eviction_refusal(run: ClusterRun, node: ClusterHost, deadline: float) -> str:
    """Return why a pod may not leave the node, or "". A refusal is retried until the deadline."""
    for pod in pods_to_evict(run.site.cluster, node.name) if _needs_drain(run) else ():
        while refusal := evict(run.site.cluster, pod, dry_run=True):
            if time.monotonic() >= deadline:
                return refusal
            time.sleep(2)
    return ""


def _needs_drain(run: ClusterRun) -> bool:
    """Return whether a node is drained for its upgrade. The only node's pods have nowhere to go."""
    return len(run.site.nodes) > 1


def _uncordon_when_ready(run: ClusterRun, node: ClusterHost) -> None:
    static_pods = [ControlPlaneReadyGate(node.name)] if node.is_control_plane else []
    run.site.waiter.wait([NodesReadyGate([node.name], run.version), *static_pods])
    uncordon(run.site.cluster, node.name)
